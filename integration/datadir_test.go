package integration

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

func TestTheDataDirectoryIsFoundByDefault(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	d := l.daemon
	flags := slices.Concat(d.Flags, l.tokenLogin("web"), []string{"-cleanup-token-file", l.cleanupFile})
	first := l.start(append(l.tokenLogin("web"), "-consul-data-dir=")...)

	d.Rotate("-revoke-now")
	second := l.waitTokenAfter(first)
	if err := l.Agent.StoredOn(second, "service/web-1"); err != nil || l.Alive(first) {
		t.Fatalf("the old lease is alive: %t; the entry: %v", l.Alive(first), err)
	}
	l.Agent.SetCheck(cluster.CheckID("web-1"), "critical")
	l.Agent.WaitCheck(cluster.CheckID("web-1"), "critical")
	d.WaitHealthy()

	for _, wrong := range []string{l.Path("absent"), l.Servers[0].DataDir} {
		t.Log("the agent's own is used in place of", wrong)
		d.Stop()
		d.Flags = slices.Concat(flags, []string{"-consul-data-dir", wrong})
		d.Start()
		d.WaitStatus("the setting is reported", func(s cluster.Status) bool {
			return s.Ready && strings.Contains(problemText(s, "data-dir"), "reads "+l.Agent.DataDir)
		})
		old := l.ReadToken(l.sink)
		d.Rotate("-revoke-now")
		l.Agent.WaitAllOn(l.waitTokenAfter(old))
	}

	t.Log("while it cannot be read, no lease is revoked early")
	d.Stop()
	d.Flags = slices.Concat(flags, []string{"-overlap", "0s"})
	d.HideDataDir()
	d.Start()
	d.WaitReady()
	wantMentions(t, problemText(d.WaitProblem("data-dir"), "data-dir"), "not-mounted", "left to expire")
	inUse := l.ReadToken(l.sink)
	for range 4 {
		d.Rotate()
	}
	if result := d.Run("rotate", "-revoke-now"); result.Code != 1 {
		t.Errorf("rotate -revoke-now: %s", result)
	}
	cluster.Holds(t, time.Second, "the lease lives", func() error {
		if !l.Alive(inUse) {
			return errors.New("it was revoked")
		}
		return nil
	})

	t.Log("once it can be read, the work is done")
	d.Consul.Heal()
	l.WaitRevoked(inUse)
	l.Agent.WaitAllOn(l.ReadToken(l.sink))
	d.WaitHealthy()
}
