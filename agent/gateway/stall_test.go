package gateway

import (
	"context"
	"net/http"
	"testing"
	"testing/synctest"
	"time"
)

func TestRequestsWhoseCallersHaveLeftKeepTheirSlots(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		serversBack := make(chan struct{})
		r := newRig(t, func(_ http.ResponseWriter, req *http.Request) {
			if !under(req.URL.Path, "/v1/agent") {
				<-serversBack
			}
		})
		for range 2 * maxUpstream {
			ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
			r.ask(ctx, http.MethodGet, "/v1/kv/a", withKey(), "")
			cancel()
		}
		if got := len(r.take()); got != maxRemote {
			t.Errorf("Consul works on %d requests, want %d", got, maxRemote)
		}
		if beat := r.ask(t.Context(), http.MethodPut, "/v1/agent/check/pass/a", withKey(), ""); beat.status != http.StatusOK {
			t.Errorf("a heartbeat: %v", beat)
		}
		close(serversBack)
		synctest.Wait()
		if taken := r.budget.all.taken.Load(); taken != 0 {
			t.Errorf("%d slots are still taken", taken)
		}
	})
}
