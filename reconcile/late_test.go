package reconcile_test

import (
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// slowWrites holds up the next registration on its way to the agent.
type slowWrites struct {
	*cluster.StandIn
	delay atomic.Int64
}

func (s *slowWrites) RoundTrip(r *http.Request) (*http.Response, error) {
	if strings.HasSuffix(r.URL.Path, "/service/register") {
		time.Sleep(time.Duration(s.delay.Swap(0)))
	}
	return s.StandIn.RoundTrip(r)
}

func TestAMoveThatLandsAfterItsTimeOutGivesWayToTheOwner(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct{ path, body, want string }{
		"a deregistration": {"/v1/agent/service/deregister/web", "", ""},
		"an update":        {"/v1/agent/service/register", `{"ID":"web","Name":"web","Port":81}`, "81"},
	} {
		withRig(t, "1.16.4", func(r *rig) {
			agent := &slowWrites{StandIn: r.StandIn}
			r.connect(agent)
			r.register("token-0", "web")
			r.start()
			agent.delay.Store(int64(40 * time.Second))
			r.rotate("token-1")
			time.Sleep(30 * time.Second)

			r.put("owner", tc.path, tc.body)

			time.Sleep(time.Minute)
			if got := r.Entries()["service/web"]; got.AtAgent != tc.want || got.InCatalog != tc.want {
				t.Errorf("after %s the service is %+v", name, got)
			}
		})
	}
}
