package gateway

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

const nextKey = "the-next-key-0123456789"

// withKeyFile runs a test with the path of the file that has testKey.
func withKeyFile(t *testing.T, consul http.HandlerFunc, test func(r *rig, path string)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, consul)
		test(r, r.team.KeyFile)
	})
}

// holdsForAMinute begins a stream at once, and answers a blocking query after a minute.
func holdsForAMinute(w http.ResponseWriter, req *http.Request) {
	if strings.HasSuffix(req.URL.Path, "/stream") {
		_ = http.NewResponseController(w).Flush()
	} else if !blocks(req.URL.Query()) {
		return
	}
	select {
	case <-time.After(time.Minute):
		_, _ = w.Write([]byte("news"))
	case <-req.Context().Done():
	}
}

func TestOnlyTheKeysNowInTheFileCount(t *testing.T) {
	for _, content := range []string{"", "removed", "#" + testKey, "# " + testKey, nextKey, "short\n" + testKey} {
		withKeyFile(t, nil, func(r *rig, path string) {
			writeKeys(r.t, path, content)
			if content == "removed" {
				_ = os.Remove(path)
			}
			if answer := r.get("/v1/kv/a"); answer.status != http.StatusForbidden || len(r.take()) > 0 {
				r.t.Errorf("after %q the key got %v", content, answer)
			}
			if faults := r.KeyFaults(); len(faults) != 1 {
				r.t.Errorf("after %q the faults are %v", content, faults)
			}
			other := r.ask(r.t.Context(), http.MethodGet, "/v1/kv/a", http.Header{tokenHeader: {"a-token"}}, "")
			if other.header.Get(OutcomeHeader) != string(passed) {
				r.t.Errorf("after %q a caller with a token of its own got %v", content, other)
			}
			writeKeys(r.t, path, nextKey+"\n"+testKey)
			if answer := r.get("/v1/kv/a"); answer.header.Get(OutcomeHeader) != string(lent) {
				r.t.Errorf("after %q the key was put back, and got %v", content, answer)
			}
		})
	}
}

func TestARewriteInPlaceCostsCallersNothing(t *testing.T) {
	for _, halfway := range []string{"", nextKey + "\n", nextKey + "\nkey-01"} {
		withKeyFile(t, holdsForAMinute, func(r *rig, path string) {
			query := inBackground(func() reply { return r.get("/v1/kv/a?index=7") })
			synctest.Wait()
			r.take()

			writeKeys(r.t, path, halfway)
			write := inBackground(func() reply { return r.get("/v1/kv/a") })
			<-time.After(rewriteTakes / 2)
			if len(r.take()) > 0 {
				r.t.Errorf("with %q in the file, the key was lent the token", halfway)
			}
			writeKeys(r.t, path, nextKey+"\n"+testKey)

			if write, query := <-write, <-query; write.status != http.StatusOK || query.body != "news" {
				r.t.Errorf("with %q the callers got %v and %v", halfway, write, query)
			}
		})
	}
}

func TestAWithdrawnKeysQueriesAndStreamsEnd(t *testing.T) {
	withKeyFile(t, holdsForAMinute, func(r *rig, path string) {
		began := time.Now()
		query := inBackground(func() reply { return r.get("/v1/kv/a?index=7") })
		stream := inBackground(func() reply { return r.get("/v1/agent/metrics/stream") })
		synctest.Wait()

		writeKeys(r.t, path, nextKey)

		if query, stream := <-query, <-stream; query.status != http.StatusForbidden || stream.body != "" {
			r.t.Errorf("got %v and %v", query, stream)
		}
		if took := time.Since(began); took > rewriteTakes+2*reviewEvery {
			r.t.Errorf("they ended after %s", took)
		}
		synctest.Wait()
		if taken := r.budget.blocking.taken.Load(); taken != 1 {
			r.t.Errorf("Consul still counts the query, and the gateway counts %d", taken)
		}
		<-time.After(time.Minute)
		if taken := r.budget.blocking.taken.Load(); taken != 0 {
			r.t.Errorf("%d slots were never released", taken)
		}
	})
}

func TestAnAnswerThatComesJustAfterTheWithdrawalIsDropped(t *testing.T) {
	withKeyFile(t, holdsForAMinute, func(r *rig, path string) {
		query := inBackground(func() reply { return r.get("/v1/kv/a?index=7") })
		<-time.After(time.Minute - time.Millisecond)
		writeKeys(r.t, path, nextKey)
		if answer := <-query; answer.status != http.StatusForbidden {
			r.t.Errorf("got %v", answer)
		}
	})
}

func TestAWaitingRequestIsNotLentTheTokenThatItsKeyHasLeft(t *testing.T) {
	withKeyFile(t, nil, func(r *rig, path string) {
		r.setToken("")
		waiting := inBackground(func() reply { return r.get("/v1/kv/a") })
		<-time.After(time.Second)

		writeKeys(r.t, path, nextKey)
		weaker := Named{"weaker", writeKeys(r.t, filepath.Join(r.t.TempDir(), "key"), testKey), fixedToken("weak")}
		r.UseNamed([]Named{r.team, weaker})
		r.setToken(testToken)

		if answer := <-waiting; answer.status != http.StatusForbidden || len(r.take()) > 0 {
			r.t.Errorf("got %v", answer)
		}
	})
}

func TestAWithdrawnKeyIsAFaultWhileItIsRefused(t *testing.T) {
	withKeyFile(t, nil, func(r *rig, path string) {
		want := func(when, step string) {
			r.t.Helper()
			faults := r.KeyFaults()
			hasStep := len(faults) == 1 && faults[0].Role == "team" && strings.Contains(faults[0].Message, step)
			if hasStep != (step != "") || step == "" && len(faults) > 0 {
				r.t.Errorf("%s, the faults are %v", when, faults)
			}
		}
		_ = os.Remove(path)
		want("without the file", "put the file back")
		writeKeys(r.t, path, nextKey)
		want("before any caller has come", "")

		r.get("/v1/kv/a")
		r.ask(r.t.Context(), http.MethodGet, "/v1/kv/a", http.Header{tokenHeader: {nextKey}}, "")
		want("after a refusal", "regkeep setup node -apply -restart")
		<-time.After(refusedFor)
		want("once the callers have stopped", "")

		r.get("/v1/kv/a")
		writeKeys(r.t, path, nextKey+"\n"+testKey)
		want("with the key back", "")

		r.UseNamed(nil)
		r.get("/v1/kv/a")
		want("after the token has lost its key file", "gateway_key_file")
	})
}
