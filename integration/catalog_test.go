package integration

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

func TestHealthFreezesWithoutRegkeep(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.strand("web-1")
	n.Agent.SetCheck("web-1-ttl", "critical")

	cluster.Holds(t, aWhile, "the failing check is passing in the catalog", func() error {
		return n.Agent.CheckIs("web-1-ttl", "passing")
	})
}

func TestPromise1TrueCatalog(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Agent.RegisterPassing(n.token, "web-1", "web-2")
	d := n.startDaemon()

	// The worst order: the token dies and the check fails before there is a new token.
	n.Revoke(n.token)
	n.Agent.SetCheck("web-1-ttl", "critical")
	d.WaitProblem("token-dead")
	n.replaceToken()

	n.Agent.WaitCheck("web-1-ttl", "critical")
	n.Agent.WaitAllOn(n.token)
	n.Agent.WaitCheck("web-2-ttl", "passing")
	d.WaitEvent("move", "web-1")
	d.WaitHealthy()
}

func TestLateArrivalUnderAReplacedTokenMoves(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Agent.RegisterPassing(n.token, "web-1")
	n.startDaemon()
	old := n.replaceToken()
	n.Agent.WaitAllOn(n.token)

	n.Agent.RegisterPassing(old, "late")

	n.Agent.WaitAllOn(n.token)
}

func TestAdoptRescuesOnlyFromDeadTokens(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	living := n.Mint(n.policy)
	n.Agent.RegisterPassing(living, "app/living")
	n.strand("app/dead")
	n.Agent.SetCheck("app/dead-ttl", "critical")

	d := n.startDaemon("-adopt", "app*")

	n.Agent.WaitCheck("app/dead-ttl", "critical")
	d.WaitHealthy()
	stored := n.Agent.Stored()
	for key, want := range map[string]cluster.Token{"service/app/dead": n.token, "check/app/dead-ttl": n.token, "service/app/living": living} {
		if got := stored[key].Token; got.Secret != want.Secret {
			t.Errorf("%s is on token %s, want %s", key, got.Fingerprint(), want.Fingerprint())
		}
	}
}

func TestEntryOutOfScopeIsReportedAndNotMoved(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	dead := n.strand("theirs")

	d := n.startDaemon()

	status := d.WaitStatus("the entry is stranded", func(s cluster.Status) bool { return s.Entry("theirs").State == "stranded" })
	entry := status.Entry("theirs")
	if status.Code != 3 || entry.InScope || entry.Token != dead.Fingerprint() || !strings.Contains(entry.Detail, "-adopt") {
		t.Errorf("status exits with %d and has %+v; want 3, out of scope, the dead token and a mention of -adopt", status.Code, entry)
	}
	cluster.Holds(t, aWhile, "the entry is untouched", func() error {
		return errors.Join(none(d.Consul.Writes()), n.Agent.AllOn(dead), n.Agent.CheckIs("theirs-ttl", "passing"))
	})
}

func TestExcludeBeatsMovesAndDeletes(t *testing.T) {
	t.Parallel()
	n := newOrphanNode(t, 1)
	n.Agent.RegisterPassing(n.token, "keep-1")
	n.plantOrphan("keep-orphan")
	n.plantOrphan("orphan")
	d := n.startDaemon("-exclude", "keep-*", "-adopt", "*", "-grace", "1s")

	old := n.replaceToken()

	d.WaitStatus("the new token is current and the entry excluded", func(s cluster.Status) bool {
		return s.Current("registration").Fingerprint == n.token.Fingerprint() && s.Entry("keep-1").State == "excluded"
	})
	n.Agent.WaitServices("keep-1", "keep-orphan")
	// The other orphan's ID comes and goes once more, as its tombstone is cleared.
	cluster.Holds(t, aWhile, "excluded entries are untouched", func() error {
		stored, rows := n.Agent.Stored(), n.Agent.Catalog().Services
		if stored["service/keep-1"].Token.Secret != old.Secret || stored["check/keep-1-ttl"].Token.Secret != old.Secret {
			return errors.New("keep-1 has moved")
		}
		if rows["keep-1"] == nil || rows["keep-orphan"] == nil {
			return fmt.Errorf("the catalog has only %v", rows)
		}
		return nil
	})
}

func TestBlockedDeregistrationIsCleanedUp(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Agent.RegisterPassing(n.token, "stays")
	n.strand("leaves")
	n.Revoke(n.Agent.Token) // From 1.15 the agent would deregister with this.
	d := n.startDaemon("-grace", "1h")
	d.WaitStatus("regkeep has seen the entry", func(s cluster.Status) bool { return s.Entry("leaves").ID != "" })

	n.Agent.Deregister("leaves")

	// No grace applies, since regkeep saw the entry go.
	n.Agent.WaitServices("stays")
	d.WaitEvent("delete", "leaves")
}

func TestCleanupWorksWithACLsOff(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{NoACLs: true})
	c.Agent.RegisterPassing(cluster.Token{}, "web-1")
	d := c.Agent.StartDaemon("-grace", "1s")

	// Without ACLs the agent's own full sync may remove an orphan first; then plant another.
	cluster.Eventually(t, "regkeep has deleted an orphan", func() error {
		if len(d.Deletes()) > 0 {
			return nil
		}
		if c.Agent.ServicesAre("web-1") == nil && len(d.Deletes()) == 0 {
			c.Agent.WriteCatalog("Service", object{"ID": "orphan", "Service": "web"})
		}
		return errors.New("it has deleted nothing")
	})
	c.Agent.WaitServices("web-1")
}

func TestDryRunWritesNothing(t *testing.T) {
	t.Parallel()
	n := newOrphanNode(t, 1)
	dead := n.strand("web-1")
	n.Agent.SetCheck("web-1-ttl", "critical")
	n.plantOrphan("orphan")

	d := n.startDaemon("-dry-run", "-adopt", "*", "-grace", "1s")

	d.WaitStatus("the orphan and the frozen entry are reported", func(s cluster.Status) bool {
		entry := s.Entry("web-1")
		return s.DryRun && entry.InScope && entry.State != "ok" && len(s.Orphans) == 1 && s.Orphans[0].ServiceID == "orphan"
	})
	cluster.Holds(t, aWhile, "nothing is written", func() error {
		return errors.Join(none(d.Consul.Writes()), n.Agent.AllOn(dead))
	})
}

func TestGCOffMovesButDeletesNothing(t *testing.T) {
	t.Parallel()
	n := newOrphanNode(t, 1)
	n.Agent.RegisterPassing(n.token, "web-1")
	n.plantOrphan("orphan")
	d := n.startDaemon("-gc=false", "-grace", "1s")

	n.rotate()

	d.WaitStatus("the orphan is reported", func(s cluster.Status) bool {
		return !s.GC && len(s.Orphans) == 1 && s.Orphans[0].Kind == "catalog-only"
	})
	cluster.Holds(t, aWhile, "nothing is deleted", func() error {
		return errors.Join(none(d.Deletes()), n.Agent.ServicesAre("orphan", "web-1"))
	})
}

// The first probe finds the token alive, but too weak; it dies only afterwards.
func TestTokenThatDiesDuringDriftIsNoticed(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	d := n.startDaemon()
	foreign := n.Mint(n.policy)
	n.Agent.RegisterPassing(foreign, "web-1")
	n.Agent.SetCheck("web-1-ttl", "critical")
	n.Agent.WaitCheck("web-1-ttl", "critical")
	n.Agent.Put("/v1/acl/token/"+foreign.Accessor, object{"Description": "no policy left"})
	n.Agent.SetCheck("web-1-ttl", "passing") // A row that froze as critical is never made better.
	d.WaitStatus("the entry drifts", func(s cluster.Status) bool { return s.Entry("web-1").State == "drift" })
	// Drift has our own token asked about too, on a schedule of its own. Routine probes do
	// that at most once a minute.
	probesOfOurs := func() (count int) {
		for _, r := range d.Consul.Requests("/v1/acl/token/self") {
			if r.Header.Get("X-Consul-Token") == n.token.Secret {
				count++
			}
		}
		return count
	}
	before := probesOfOurs()

	n.Revoke(foreign)

	d.WaitStatus("the entry is stranded", func(s cluster.Status) bool { return s.Entry("web-1").State == "stranded" })
	cluster.Eventually(t, "the drift has caused further probes", func() error {
		if count := probesOfOurs() - before; count < 2 {
			return fmt.Errorf("there were %d", count)
		}
		return nil
	})
}
