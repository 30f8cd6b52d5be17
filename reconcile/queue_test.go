package reconcile_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/reconcile"
	"regkeep/reconcile/scope"
	"regkeep/tokens/secret"
)

// One rotation takes 2.4 s here, and one comes every half second.
func TestRotationsFasterThanTheMovesStarveNoServiceAndNoRepair(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.register("token-0", numbered("web", 300)...)
		r.start()
		r.rotate("token-1")
		r.Revoke("token-0")
		r.put("owner", "/v1/agent/check/fail/service:web-299", "")
		for round := range 7 {
			time.Sleep(500 * time.Millisecond)
			r.rotate(fmt.Sprint("token-", round+2))
			if status := r.Entries()["check/service:web-299"].InCatalog; round == 2 && status != "critical" {
				t.Errorf("the last service in the queue is still %s after 1.5 s", status)
			}
		}
		for key, e := range r.Entries() {
			if e.Token == "token-0" {
				t.Fatalf("%s is still on the first token", key)
			}
		}
		r.within(4*time.Second, "all are on the last token", r.allOn("token-8"))
	})
}

func TestEntriesOnADeadTokenMoveBeforeThoseOnAnOlderOne(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.register("token-0", numbered("a", 100)...)
		r.start()
		r.Mint("ended")
		r.register("ended", numbered("z", 10)...)
		time.Sleep(time.Second)
		r.Revoke("ended")
		r.change(func() {
			r.name.Ended = []secret.Token{secret.New("ended")}
			r.name.Held = append(slices.Clone(r.name.Held), r.name.Ended...)
			r.name.Current = nil
		})
		time.Sleep(time.Second)
		since := time.Now()
		r.rotate("token-1")
		r.within(3*time.Second, "all have moved", r.allOn("token-1"))
		for i, request := range r.sent(since, "/v1/agent/service/register") {
			if i > 20 && strings.Contains(request.Body, `"z-`) {
				t.Errorf("move %d was still of an entry on the dead token", i)
			}
		}
	})
}

func TestAChangeCostsNoReadingOfTheWholeNode(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.register("token-0", numbered("web", 300)...)
		r.start()
		since := time.Now()
		for _, id := range numbered("new", 20) {
			r.register("token-0", id)
			r.put("owner", "/v1/agent/check/warn/service:"+id, "")
			time.Sleep(150 * time.Millisecond)
			r.put("owner", "/v1/agent/service/deregister/"+strings.Replace(id, "new", "web", 1), "")
			time.Sleep(150 * time.Millisecond)
		}
		time.Sleep(time.Second)
		if count := r.wholeReadings(since); count > 0 {
			t.Errorf("60 changes cost %d readings of the whole node", count)
		}
		if entries := r.last().Entries; len(entries) != 300 || entries[0].ID != "new-000" || entries[20].ID != "web-020" {
			t.Errorf("got %d entries, from %v", len(entries), entries[0])
		}
	})
}

func TestAtRestOnlyThePollAndTheAuditRead(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.register("token-0", "web")
		r.start()
		time.Sleep(time.Minute)
		since := time.Now()
		time.Sleep(10 * time.Minute)
		toServers := len(r.sent(since, "/")) - len(r.sent(since, "/v1/agent/"))
		if audits := r.wholeReadings(since); audits < 59 || audits > 61 || toServers > 40 {
			t.Errorf("ten minutes had %d full syncs and %d requests to the servers", audits, toServers)
		}
	})
}

// mayRevoke is the rule by which the daemon lets a token go.
func mayRevoke(report reconcile.Report, token secret.Token) bool {
	return report.Use(token.Fingerprint()).Verdict(false) == reconcile.Free
}

func TestATokenIsLetGoOnlyAfterAConsistentFullSync(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.register("token-0", numbered("web", 100)...)
		r.start()
		var released time.Time
		r.change(func() {
			r.afterStep = func(in reconcile.Input, report reconcile.Report) {
				if len(in.Names[0].Held) > 1 && released.IsZero() && mayRevoke(report, secret.New("token-0")) {
					released = time.Now()
				}
			}
		})
		since := time.Now()
		r.rotate("token-1")
		time.Sleep(5 * time.Second)
		r.stop()

		moves := r.sent(since, "/v1/agent/service/register")
		for _, read := range r.sent(moves[len(moves)-1].Time.Add(time.Nanosecond), "/v1/health/node/") {
			if read.Query == "consistent=" && !read.Time.After(released) {
				return
			}
		}
		t.Errorf("the token was let go %s after the rotation, with no such reading since the last move", released.Sub(since))
	})
}

func TestNoTokenIsLetGoWhileTheServersAreDown(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.register("token-0", "web")
		r.start()
		r.Fail("/v1/health/", 500)
		r.rotate("token-1")
		r.within(2*time.Second, "the service has moved", r.allOn("token-1"))
		since := time.Now()
		time.Sleep(5 * time.Minute)
		if mayRevoke(r.last(), secret.New("token-0")) || !r.hasProblem("consul-servers")() {
			t.Errorf("got %+v", r.last())
		}
		if reads := len(r.sent(since, "/v1/health/")); reads > 80 {
			t.Errorf("five minutes of outage had %d reads", reads)
		}
		r.Fail("/v1/health/", 0)
		r.within(time.Minute, "the token may go", func() bool { return mayRevoke(r.last(), secret.New("token-0")) })
	})
}

func TestAnEntryThatComesAndMovesInOneStepCountsAsAUserOfItsToken(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.start()
		r.rotate("token-1")
		time.Sleep(time.Second)
		r.stop()
		controller := reconcile.New(r.options)
		defer controller.Close()
		r.register("token-0", "late")
		time.Sleep(time.Second)
		if report := controller.Step(r.t.Context(), r.input()); report.Moves != 1 || report.Use(secret.New("token-0").Fingerprint()).Verdict(true) != reconcile.InUse {
			t.Errorf("got %+v", report)
		}
	})
}

func TestAReportAnswersASyncRequestOnlyWithTheTokensThatCameWithIt(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.register("token-0", "web")
		r.start()
		time.Sleep(time.Minute)
		if report := r.last(); report.SyncRequest != 0 {
			t.Errorf("audits answered the request %d", report.SyncRequest)
		}
		r.Fail("/v1/health/", 500)
		r.rotate("token-1")
		r.change(func() { r.in.SyncRequest = 1 })
		time.Sleep(time.Second)
		if report := r.last(); report.SyncRequest != 0 {
			t.Error("a sync without the catalog answered it")
		}
		r.Fail("/v1/health/", 0)
		r.within(time.Minute, "it is answered", func() bool { return r.last().SyncRequest == 1 })
	})
}

func TestDriftThatAReloadHidIsMendedWhenTheReloadEnds(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.register("token-0", "web")
		r.start()
		r.put("owner", "/v1/catalog/register", `{"Checks":[{"CheckID":"service:web","ServiceID":"web","Status":"critical"}]}`)
		time.Sleep(500 * time.Millisecond)
		load := r.Unload("service:web")
		time.Sleep(time.Second)
		load()
		r.within(3*time.Second, "the row is true", r.allOn("token-0"))
	})
}

func TestAReplacedTokenAwaitsASyncAfterAnOutageOfTheAgent(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.options.Rules.Exclude = scope.Globs{"legacy"}
		r.register("token-0", "legacy")
		r.start()
		r.rotate("token-1")
		time.Sleep(5 * time.Second)

		r.Fail("/v1/agent/self", http.StatusInternalServerError)
		r.within(time.Minute, "the agent counts as down", r.hasProblem("consul-agent"))
		if old := secret.New("token-0").Fingerprint(); r.last().Use(old).Verdict(false) != reconcile.Unconfirmed {
			t.Errorf("its entries are no longer counted, and %s awaits no sync", old)
		}
	})
}
