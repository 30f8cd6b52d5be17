package reconcile_test

import (
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"regkeep/reconcile/orphan"
	"regkeep/reconcile/report"
	"regkeep/reconcile/scope"
	"regkeep/tokens/secret"
)

func TestFrozenHealthIsMendedAndOnlyEntriesInScopeMove(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.options.Rules.Adopt = scope.Globs{"adopted", "disk"}
		r.Mint("theirs")
		r.register("theirs", "adopted", "other")
		r.put("theirs", "/v1/agent/check/register", `{"Name":"disk","TTL":"24h","Status":"warning"}`)
		r.start()
		r.Revoke("theirs")
		r.put("owner", "/v1/agent/check/fail/service:adopted", "")
		r.put("owner", "/v1/agent/check/fail/service:other", "")

		r.within(3*time.Second, "the catalog is true", func() bool { return r.Entries()["check/service:adopted"].InCatalog == "critical" })
		time.Sleep(time.Minute)
		entries := r.Entries()
		if disk := entries["check/disk"]; disk.Token != "token-0" || disk.InCatalog != "warning" {
			t.Errorf("the node-level check is %+v", disk)
		}
		if other := entries["check/service:other"]; other.Token != "theirs" || other.InCatalog != "critical" || r.stateOf("other") != report.StateStranded {
			t.Errorf("the service out of scope is %+v, and %s", other, r.stateOf("other"))
		}
	})
}

func TestALostRowIsWrittenBackFromAConsistentReadingAndAFightIsReported(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.register("token-0", "web")
		r.start()
		time.Sleep(5 * time.Second)
		for range 3 {
			since := time.Now()
			r.put("owner", "/v1/catalog/deregister", `{"ServiceID":"web"}`)
			r.within(3*time.Second, "the row is back", r.allOn("token-0"))
			repair := r.sent(since, "/v1/catalog/register")[0]
			if reads := r.sent(repair.Time, "/v1/health/node/"); !strings.Contains(reads[0].Query, "consistent") || reads[0].Time != repair.Time {
				t.Errorf("the repair came after %+v", reads[0])
			}
			time.Sleep(5 * time.Second)
		}
		if !r.hasProblem("fight")() {
			t.Errorf("got %v", r.last().Problems)
		}
	})
}

func TestHealthThatTheAgentIsSlowToPublishIsNoFight(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.register("token-0", "web")
		r.start()
		for _, change := range []string{"fail", "pass", "fail", "pass"} {
			time.Sleep(5 * time.Second)
			r.Revoke("token-0") // for that instant, so that the agent does not publish the change
			r.put("owner", "/v1/agent/check/"+change+"/service:web", "")
			r.Mint("token-0")
			r.within(3*time.Second, "the catalog has the change", r.allOn("token-0"))
		}
		if r.hasProblem("fight")() {
			t.Errorf("got %v", r.last().Problems)
		}
	})
}

func TestAnOwnersRegistrationRightAfterAMoveIsLeftToTheAgentForASecond(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.register("token-0", "web")
		r.start()
		r.rotate("token-1")
		r.within(3*time.Second, "it has moved", r.allOn("token-1"))
		time.Sleep(500 * time.Millisecond)
		r.put("owner", "/v1/agent/service/deregister/web", "")
		time.Sleep(500 * time.Millisecond)

		registered := time.Now()
		r.register("token-1", "web")
		r.put("owner", "/v1/catalog/deregister", `{"ServiceID":"web"}`) // as if the agent had not published it yet
		r.within(3*time.Second, "the row is there", r.allOn("token-1"))
		if after := r.sent(registered, "/v1/catalog/register")[0].Time.Sub(registered); after < time.Second {
			t.Errorf("regkeep wrote the row after %s", after)
		}
	})
}

func TestARefusedMoveIsReportedRetriedRarelyAndMadeInTheEnd(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.register("token-0", "web")
		r.start()
		since := time.Now()
		r.Fail("/v1/agent/service/register", http.StatusForbidden)
		r.rotate("token-1")
		time.Sleep(10 * time.Minute)
		report := r.last()
		if tries := len(r.sent(since, "/v1/agent/service/register")); tries < 5 || tries > 12 || mayRevoke(report, secret.New("token-0")) {
			t.Errorf("%d tries, and %+v", tries, report)
		}
		if len(report.Examples) != 1 || !strings.Contains(report.Examples[0].Detail, `needs service "web"`) {
			t.Errorf("got %+v", report.Examples)
		}
		r.Fail("/v1/agent/service/register", 0)
		r.rotate("token-2")
		r.within(time.Second, "a new token is tried at once", r.allOn("token-2"))
	})
}

func TestMovesKeepNoDeadTTLCheckPassing(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.put("token-0", "/v1/agent/service/register", `{"Name":"web","Check":{"TTL":"10s"}}`)
		r.start()
		r.put("owner", "/v1/agent/check/pass/service:web", "")
		for _, token := range []string{"token-1", "token-2", "token-3"} {
			time.Sleep(3 * time.Second)
			r.rotate(token)
		}
		time.Sleep(900 * time.Millisecond)
		if status := r.Entries()["check/service:web"].InCatalog; status != "passing" {
			t.Errorf("before its time it is %s", status)
		}
		r.within(time.Second, "it has lapsed", func() bool { return r.Entries()["check/service:web"].InCatalog == "critical" })
	})
}

func TestAMoveKeepsOverriddenTags(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.put("token-0", "/v1/agent/service/register", `{"Name":"db","Tags":["replica"],"EnableTagOverride":true}`)
		r.put("owner", "/v1/catalog/register", `{"Service":{"ID":"db","Service":"db","Tags":["primary"],"EnableTagOverride":true,"Weights":{"Passing":1,"Warning":1}}}`)
		r.start()
		r.rotate("token-1")
		r.within(time.Second, "it has moved", r.allOn("token-1"))
		if _, rows := r.Do("owner", http.MethodGet, "/v1/catalog/node-services/node-1", ""); !strings.Contains(rows, "primary") {
			t.Errorf("the catalog has %s", rows)
		}
	})
}

func TestDeclaredServicesFollowTheirFiles(t *testing.T) {
	t.Parallel()
	for _, withDataDir := range []bool{true, false} {
		withRig(t, "1.16.4", func(r *rig) {
			if !withDataDir {
				r.options.DataDir.Path, r.options.Mirror = "", nil
			}
			r.declare(map[string]string{
				"web.hcl":  `service { name = "web" port = 80 checks = [{ id = "a" ttl = "24h" }, { id = "b" ttl = "24h" }] }`,
				"disk.hcl": `check { name = "disk" ttl = "24h" }`,
			})
			r.start()
			r.rotate("token-1")
			r.within(2*time.Second, "all four have moved", func() bool { return len(r.Entries()) == 4 && r.allOn("token-1")() })

			r.put("owner", "/v1/agent/service/deregister/web", "")
			r.within(12*time.Second, "the service is back", func() bool { return len(r.Entries()) == 4 && r.allOn("token-1")() })

			r.declare(map[string]string{"web.hcl": `service { name = "web" port = 81 check { id = "a" ttl = "24h" } }`, "disk.hcl": `check {`})
			r.within(time.Second, "the edit has arrived", r.gone("check/b"))
			time.Sleep(time.Minute)
			if entries := r.Entries(); entries["service/web"].InCatalog != "81" || entries["check/disk"].Token == "" || !r.hasProblem("services-dir")() {
				t.Errorf("with one file edited and one broken: %v", entries)
			}

			r.declare(map[string]string{"none.hcl": "services = []"})
			time.Sleep(4 * time.Second)
			if len(r.Entries()) != 3 {
				t.Errorf("within the grace: %v", r.Entries())
			}
			r.within(2*time.Second, "nothing is left", func() bool { return len(r.Entries()) == 0 })
		})
	}
}

func TestAfterAWipeOnlyWhatIsInScopeAndCheckedComesBack(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.register("token-0", "ours")
		r.register("owner", "theirs")
		r.put("token-0", "/v1/agent/service/register", `{"Name":"unchecked"}`)
		r.start()
		if err := r.Wipe(); err != nil {
			t.Fatal(err)
		}
		time.Sleep(time.Minute)
		if entries := r.Entries(); len(entries) != 2 || entries["check/service:ours"].InCatalog != "critical" || len(r.last().Problems) != 2 {
			t.Errorf("got %v and %v", entries, r.last().Problems)
		}
	})
}

func TestWithoutAValidTokenEntriesAreListedAsStranded(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.register("token-0", "web")
		r.start()
		r.Revoke("token-0")
		r.Revoke("cleanup")
		r.within(2*time.Second, "it is stranded", func() bool { return r.stateOf("web") == report.StateStranded && !r.last().Observed })
		r.rotate("token-1")
		r.within(time.Second, "the one valid token reads and moves", r.allOn("token-1"))
	})
}

func TestADryRunReportsAndWritesNothing(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.options.DryRun = true
		r.register("token-0", "web")
		r.plant("orphan")
		r.start()
		since := time.Now()
		r.rotate("token-1")
		r.put("owner", "/v1/catalog/deregister", `{"ServiceID":"web"}`)
		time.Sleep(time.Minute)
		for _, request := range r.sent(since, "/") {
			if request.Method != http.MethodGet {
				t.Errorf("it sent %+v", request)
			}
		}
		if report := r.last(); len(report.Orphans) != 1 || report.Orphans[0].Result != orphan.Planned || !report.Entries[0].Drift {
			t.Errorf("got %+v", report)
		}
	})
}

// afterAnswer calls a function between each answer of Consul's and its use.
type afterAnswer struct {
	http.RoundTripper
	do func(*http.Request)
}

func (a afterAnswer) RoundTrip(request *http.Request) (*http.Response, error) {
	defer a.do(request)
	return a.RoundTripper.RoundTrip(request)
}

func TestAServiceThatIsDeregisteredInTheMidstOfItsReadingIsNotRestored(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.register("token-0", "web")
		deregister := sync.OnceFunc(func() { r.put("owner", "/v1/agent/service/deregister/web", "") })
		r.connect(afterAnswer{r.StandIn, func(request *http.Request) {
			if request.URL.Path == "/v1/agent/health/service/id/web" {
				deregister()
			}
		}})
		r.start()
		r.put("owner", "/v1/agent/check/fail/service:web", "")
		r.within(time.Second, "it is deregistered", r.gone("service/web"))
		time.Sleep(time.Second)
		if err := r.Wipe(); err != nil {
			t.Fatal(err)
		}
		time.Sleep(time.Minute)
		if entries := r.Entries(); len(entries) > 0 {
			t.Errorf("got %v", entries)
		}
	})
}

// Each unit alone would show its check as missing, and writing one would remove the other.
func TestChecksOfTwoServicesThatDifferOnlyInCaseAreReportedAndNotFoughtOver(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.put("token-0", "/v1/agent/service/register", `{"Name":"a","Check":{"CheckID":"disk","TTL":"24h"}}`)
		r.start()
		r.put("token-0", "/v1/agent/service/register", `{"Name":"b","Check":{"CheckID":"DISK","TTL":"24h"}}`)
		time.Sleep(5 * time.Second)
		if examples := r.last().Examples; len(examples) != 1 || !strings.Contains(examples[0].Detail, "twin") || len(r.Requests("/v1/catalog/register")) > 0 {
			t.Errorf("got %+v and the writes %v", examples, r.Requests("/v1/catalog/register"))
		}
	})
}

func TestATokenThatDiesDuringDriftIsNoticedLongBeforeTheRoutineProbe(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.Mint("theirs")
		r.register("theirs", "web")
		r.start()
		r.put("owner", "/v1/catalog/deregister", `{"ServiceID":"web"}`)
		r.within(2*time.Second, "it drifts", func() bool { return r.stateOf("web") == report.StateDrift })
		r.Revoke("theirs")
		r.within(2*time.Second, "it is stranded", func() bool { return r.stateOf("web") == report.StateStranded })
	})
}
