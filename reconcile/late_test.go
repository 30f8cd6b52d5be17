package reconcile_test

import (
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"regkeep/integration/cluster"
	"regkeep/reconcile"
	"regkeep/reconcile/scope"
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

// delayMove returns when the move of the service web has been sent. It lands after the delay.
func (r *rig) delayMove(delay time.Duration) {
	agent := &slowWrites{StandIn: r.StandIn}
	r.connect(agent)
	r.register("token-0", "web")
	r.start()
	agent.delay.Store(int64(delay))
	r.rotate("token-1")
	time.Sleep(delay / 2)
}

func TestAMoveThatLandsAfterItsTimeOutGivesWayToTheOwner(t *testing.T) {
	t.Parallel()
	const deregister = "/v1/agent/service/deregister/web"
	for name, tc := range map[string]struct {
		path, body, want string
		reload           func(*rig)
	}{
		"a deregistration": {deregister, "", "", func(*rig) {}},
		"an update":        {"/v1/agent/service/register", `{"ID":"web","Name":"web","Port":81}`, "81", func(*rig) {}},
		"another client":   {deregister, "", "", func(r *rig) { r.Fail("/v1/agent/self", 500); r.connect(r.StandIn) }},
		"a dry run":        {deregister, "", "", func(r *rig) { r.options.DryRun = true }},
	} {
		withRig(t, "1.16.4", func(r *rig) {
			r.delayMove(40 * time.Second)
			r.change(func() { tc.reload(r) })
			time.Sleep(10 * time.Second)

			r.put("owner", tc.path, tc.body)

			time.Sleep(time.Minute)
			if got := r.Entries()["service/web"]; got.AtAgent != tc.want || got.InCatalog != tc.want {
				t.Errorf("after %s the service is %+v", name, got)
			}
		})
	}
}

func TestAMoveThatLandsAfterItsMirrorHasGoneIsReportedAndTheNoticeLasts(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.delayMove(40 * time.Second)
		mirror := r.options.Mirror
		r.change(func() { r.options.Mirror = nil })
		time.Sleep(time.Second)
		mirror.Close()
		r.within(30*time.Second, "it is reported", r.hasProblem("race"))
		r.outlastsReloads("race")
	})
}

func TestTheStepThatYieldsToADeregistrationNoLongerListsTheEntry(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.delayMove(time.Second)
		var listed []int
		r.change(func() {
			r.afterStep = func(reconcile.Input, reconcile.Report) { listed = append(listed, len(r.controller.Entries())) }
		})
		r.put("owner", "/v1/agent/service/deregister/web", "")
		time.Sleep(2 * time.Second)
		r.stop()
		if len(r.Entries()) > 0 || slices.Max(listed) > 0 {
			t.Errorf("the node has %v, and the steps listed %v entries", r.Entries(), listed)
		}
	})
}

func TestALateRaceIsSettledByTheRulesThatAreInForceThen(t *testing.T) {
	t.Parallel()
	for port, adopt := range map[string]scope.Globs{"81": {"web"}, "80": nil} {
		withRig(t, "1.16.4", func(r *rig) {
			r.options.Rules.Adopt = scope.Globs{"*"}
			r.delayMove(40 * time.Second)
			r.change(func() { r.options.Rules.Adopt = adopt })
			r.Mint("theirs")
			r.registerOnPort("theirs", "web", 81, "")
			r.Revoke("theirs")
			time.Sleep(time.Minute)
			if got := r.Entries()["service/web"]; got.AtAgent != port || r.hasProblem("race")() != (adopt == nil) {
				t.Errorf("with -adopt %v the service is %+v, and the problems are %v", adopt, got, r.last().Problems)
			}
		})
	}
}
