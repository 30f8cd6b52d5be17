package gateway

import (
	"bufio"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestRequestsPastALimitAreRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, nil)
		many := http.Header{}
		for i := range 1000 {
			many.Set(fmt.Sprint("X-", i), "x")
		}
		for _, c := range []struct {
			name, query string
			header      http.Header
			want        int
		}{
			{"a large header", "", http.Header{"X-Large": {strings.Repeat("x", 2*maxHeader)}}, http.StatusRequestHeaderFieldsTooLarge},
			{"many headers", "", many, http.StatusBadRequest},
			{"many parameters", strings.Repeat("a&", maxParameters), nil, http.StatusBadRequest},
		} {
			if status, err := r.statusOf("/v1/kv/a?"+c.query, c.header); status != c.want || len(r.take()) > 0 {
				t.Errorf("%s: %d, %v", c.name, status, err)
			}
		}
	})
}

// statusOf reads the answer to a request that may be refused before all of it is sent.
// Go's client would report either that answer or the failed write, whichever came first.
func (r *rig) statusOf(path string, header http.Header) (int, error) {
	conn, err := r.front.dial(r.t.Context(), "", "")
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	request := httptest.NewRequest(http.MethodGet, "http://gateway"+path, nil)
	maps.Copy(request.Header, header)
	go func() { _ = request.Write(conn) }()
	response, err := http.ReadResponse(bufio.NewReader(conn), request)
	if err != nil {
		return 0, err
	}
	defer response.Body.Close()
	return response.StatusCode, nil
}

func TestBodiesPassWholeUpToTheLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, nil)
		for _, size := range []int{1, smallBody, smallBody + 1, maxBody, maxBody + 1} {
			body := strings.Repeat("\n", size)
			chunked := io.MultiReader(strings.NewReader(body)) // hides the length
			for _, reader := range []io.Reader{strings.NewReader(body), chunked} {
				req, _ := http.NewRequestWithContext(t.Context(), http.MethodPut, "http://gateway/v1/kv/a", reader)
				resp, err := r.caller.RoundTrip(req)
				if err != nil {
					t.Fatalf("%d bytes from a %T: %v", size, reader, err)
				}
				_ = resp.Body.Close()
				got := r.take()
				passed := len(got) == 1 && got[0].body == body
				refused := len(got) == 0 && resp.StatusCode == http.StatusRequestEntityTooLarge
				if size <= maxBody && !passed || size > maxBody && !refused {
					t.Errorf("%d bytes from a %T: %s, and Consul got %d requests", size, reader, resp.Status, len(got))
				}
			}
		}
		synctest.Wait()
		if r.budget.keylessBodies.taken.Load() != 0 {
			t.Errorf("%d bytes are still taken", r.budget.keylessBodies.taken.Load())
		}
	})
}

func TestCallersWithoutTheKeyLeaveSlotsAtConsul(t *testing.T) {
	for _, keylessPath := range []string{"/v1/kv/slow?index=1", "/v1/kv/slow"} {
		synctest.Test(t, func(t *testing.T) {
			change := make(chan struct{})
			defer close(change)
			r := newRig(t, func(_ http.ResponseWriter, req *http.Request) {
				if req.URL.Path == "/v1/kv/slow" {
					<-change
				}
			})
			// reachConsul returns how many of the requests got there.
			reachConsul := func(count int, path string, header func() http.Header) int {
				for range count {
					go r.ask(t.Context(), http.MethodGet, path, header(), "")
					synctest.Wait()
				}
				return len(r.take())
			}
			reachConsul(maxUpstream, keylessPath, func() http.Header { return nil })
			if got := reachConsul(maxBlocking, "/v1/kv/slow?index=1", withKey); got < maxShared-maxKeyless {
				t.Errorf("beside %s, only %d of a key holder's blocking queries reached Consul", keylessPath, got)
			}
			if got := reachConsul(1, "/v1/kv/a", withKey); got != 1 {
				t.Errorf("beside %s, a key holder's short request has to wait", keylessPath)
			}
			<-time.After(2 * holdFor)
			if reached := fmt.Sprint(r.LimitsReached()); !strings.Contains(reached, "without the key") {
				t.Errorf("the limits reached are %s", reached)
			}
			<-time.After(fullFor)
			if reached := r.LimitsReached(); reached != nil {
				t.Errorf("a minute later the limits reached are %s", reached)
			}
		})
	}
}

func TestNewConnectionsDisplaceOnlyThoseThatWaitWithoutTheKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		change := make(chan struct{})
		r := newRig(t, blockUntil(change))
		watcher := inBackground(func() reply { return r.ask(t.Context(), http.MethodGet, "/v1/kv/a?index=1", nil, "") })
		synctest.Wait()
		r.get("/v1/kv/a") // leaves a key holder's connection idle
		for range maxConnections {
			conn, _ := r.front.dial(t.Context(), "", "")
			defer conn.Close()
		}
		<-time.After(time.Second)
		if open, _ := r.http.conns.Count(); open != maxKeylessConnections+1 || len(r.LimitsReached()) != 1 {
			t.Errorf("%d connections are open, and the limits reached are %q", open, r.LimitsReached())
		}
		close(change)
		if answer := <-watcher; answer.status != http.StatusOK {
			t.Errorf("a blocking query without the key: %v", answer)
		}
	})
}
