package gateway

import (
	"bufio"
	"context"
	"fmt"
	"net/http"
	"testing"
	"testing/synctest"
	"time"
)

func knowsOnly(token string) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		if req.Header.Get(tokenHeader) != token {
			http.Error(w, "ACL not found", http.StatusForbidden)
		}
	}
}

// blockUntil holds blocking queries as Consul does, whether or not their callers stay.
func blockUntil(change <-chan struct{}) http.HandlerFunc {
	return func(_ http.ResponseWriter, req *http.Request) {
		if req.URL.Query().Has("index") {
			<-change
		}
	}
}

func TestARequestWaitsForALivingToken(t *testing.T) {
	for _, first := range []string{"", testToken} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(t, knowsOnly("next"))
			r.setToken(first)
			want := map[string]int{"": http.StatusServiceUnavailable, testToken: http.StatusForbidden}[first]
			if answer := r.get("/v1/kv/a"); answer.status != want || (r.suspected.Load() > 0) != (first != "") {
				t.Errorf("when no token comes: %v, suspected %d times", answer, r.suspected.Load())
			}
			answer := inBackground(func() reply { return r.ask(t.Context(), http.MethodPut, "/v1/kv/a", withKey(), "value") })
			synctest.Wait()
			r.setToken("next")
			if got, seen := <-answer, r.take(); got.status != http.StatusOK || seen[len(seen)-1].body != "value" {
				t.Errorf("when one comes: %v, and Consul got %v", got, seen)
			}
		})
	}
}

func TestABlockingQueryOutlivesItsToken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, func(w http.ResponseWriter, req *http.Request) {
			<-time.After(time.Minute)
			knowsOnly("next")(w, req)
		})
		answer := inBackground(func() reply { return r.get("/v1/kv/a?index=7&wait=3m") })
		synctest.Wait()
		r.setToken("next")
		if got, seen := <-answer, r.take(); got.status != http.StatusOK || len(seen) != 2 || seen[1].URL.RawQuery != "index=7&wait=120000ms" {
			t.Errorf("got %v, and Consul %v", got, seen)
		}
	})
}

func TestTheBudgetHoldsWithIdleAndAbandonedConnections(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		change := make(chan struct{})
		defer close(change)
		r := newRig(t, blockUntil(change))
		leaving, leave := context.WithCancel(t.Context())
		block := func(count int, header func() http.Header) {
			for range count {
				go r.ask(leaving, http.MethodGet, "/v1/kv/a?index=1", header(), "")
				synctest.Wait()
			}
		}
		block(maxIdle, func() http.Header { return nil })
		for range maxIdle { // leaves the anonymous pool full
			change <- struct{}{}
		}
		synctest.Wait()
		block(maxBlocking, withKey)
		if open := r.agent.open.Load(); open != maxBlocking {
			t.Errorf("%d connections are open to Consul", open)
		}
		leave()
		synctest.Wait()
		r.take()
		if answer := inBackground(func() reply { return r.get("/v1/kv/a?hash=1") }); (<-answer).status != http.StatusTooManyRequests {
			t.Errorf("one blocking query too many reached Consul: %v", r.take())
		}
		for range 2 {
			if answer := r.ask(t.Context(), http.MethodPut, "/v1/agent/service/register", withKey(), "{}"); answer.status != http.StatusOK {
				t.Errorf("a write beside the blocking queries: %v", answer)
			}
			synctest.Wait()
			if r.agent.open.Load() != maxBlocking+1 {
				t.Errorf("%d connections are open to Consul; the writes should share one that stays open", r.agent.open.Load())
			}
		}
	})
}

func TestAStreamPassesAsItComes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, func(w http.ResponseWriter, req *http.Request) {
			_, _ = fmt.Fprintln(w, "first")
			w.(http.Flusher).Flush()
			<-req.Context().Done()
		})
		resp, err := (&http.Client{Transport: r.caller, Timeout: time.Hour}).Get("http://gateway/v1/agent/monitor")
		if err != nil {
			t.Fatal(err)
		}
		line, err := bufio.NewReader(resp.Body).ReadString('\n')
		_ = resp.Body.Close()
		synctest.Wait()
		if line != "first\n" || r.budget.all.taken.Load() != 0 {
			t.Errorf("read %q, %v; %d slots are still taken", line, err, r.budget.all.taken.Load())
		}
	})
}

func TestADrainAnswersWhatWasAccepted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		change := make(chan struct{})
		defer close(change)
		r := newRig(t, blockUntil(change))
		watcher := inBackground(func() reply { return r.get("/v1/kv/a?index=1") })
		late, _ := r.front.dial(t.Context(), "", "")
		silent, _ := r.front.dial(t.Context(), "", "")
		defer silent.Close()
		synctest.Wait()

		go r.drain()
		synctest.Wait()
		_, _ = fmt.Fprint(late, "GET /v1/kv/a HTTP/1.1\r\nHost: gateway\r\n\r\n")
		resp, err := http.ReadResponse(bufio.NewReader(late), nil)
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		if got := <-watcher; resp.StatusCode != http.StatusOK || !resp.Close || got.status != http.StatusOK {
			t.Errorf("the late request got %v, and the blocking query %v", resp, got)
		}
		<-time.After(2 * drainLimit)
		if open, _ := r.http.conns.Count(); open != 0 {
			t.Errorf("%d connections outlive the drain", open)
		}
	})
}
