package integration

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

type eviction struct {
	Safe, Revoked, Withheld bool
	Moved, Left             []cluster.EntryStatus
	Heartbeats              []string
	Holders, Unknown        []struct{ Topic, Reason string }
}

func evict(t *testing.T, d *cluster.Daemon, code int, flags ...string) (e eviction) {
	t.Helper()
	result := d.Run("evict", append(flags, "-json")...)
	if err := json.Unmarshal([]byte(result.Stdout), &e); err != nil || result.Code != code || e.Safe != (code == 0) {
		t.Fatalf("evict %v: %s", flags, result)
	}
	return e
}

func TestDrillOfALeakedToken(t *testing.T) {
	t.Parallel()
	s := newFleetSite(t, 2)
	d, own := s.startDaemon(s.Agent, "-adopt", "web-*")
	s.startDaemon(s.Clients[1])
	leaked := s.Mint(cluster.NodeChecksPolicy(s.Agent.Node))
	s.Agent.RegisterPassing(leaked, "web-1", "db")
	s.Agent.RegisterPassing(s.Mint(cluster.RegistrationPolicy(s.Agent.Node)), "bystander")
	s.Agent.As(leaked.Secret).Put("/v1/agent/check/register", object{"ID": "bystander-extra", "Name": "extra", "ServiceID": "bystander", "TTL": "1h", "Status": "passing"})
	bystander := s.Agent.Stored()["service/bystander"].Token
	s.Agent.WaitCheck("bystander-extra", "passing")
	indexes := func() (list []string) {
		var checks []struct {
			CheckID     string
			ModifyIndex int
		}
		s.Server().Get("/v1/health/node/"+s.Agent.Node, &checks)
		for _, check := range checks {
			list = append(list, fmt.Sprint(check))
		}
		return list
	}
	before := indexes()

	s.waitStates("client-1 ok", "-accessor", strings.ToUpper(leaked.Accessor))
	if result := d.Run("evict", "-accessor", leaked.Secret); result.Code != 1 || !strings.Contains(result.Stderr, leaked.Accessor) {
		t.Errorf("with the secret: %s", result)
	}
	if result := s.run(s.reader, "-accessor", leaked.Secret); result.Code != 1 || !strings.Contains(result.Stderr, leaked.Accessor) {
		t.Errorf("fleet with the secret: %s", result)
	}
	if e := evict(t, d, 3, "-accessor", leaked.Accessor); len(e.Moved) != 1 || e.Moved[0].ID != "web-1" || len(e.Left) != 2 || len(e.Heartbeats) != 4 {
		t.Errorf("by the adoption rules: %+v", e)
	}
	if e := evict(t, d, 3, "-accessor", leaked.Accessor, "-to", "registration"); len(e.Moved) != 2 || len(e.Left) != 0 {
		t.Errorf("with -to: %+v", e)
	}
	evict(t, d, 3, "-accessor", leaked.Accessor, "-vouch", "heartbeats") // it could be the agent's own token
	if e := evict(t, d, 0, "-accessor", leaked.Accessor, "-vouch", "heartbeats,slots"); e.Revoked || !s.Alive(leaked) {
		t.Errorf("with -vouch: %+v", e)
	}
	s.Agent.Register(leaked, object{"Name": "dying", "Check": object{"TTL": "1h", "DeregisterCriticalServiceAfter": "1h"}})
	s.Agent.WaitCheck("service:dying", "critical")
	if e := evict(t, d, 3, "-accessor", leaked.Accessor, "-to", "registration"); len(e.Left) != 1 || len(e.Moved) != 0 {
		t.Errorf("with a check that stays behind: %+v", e)
	}
	s.Agent.Deregister("dying")
	s.Agent.RegisterPassing(leaked, "intruder")
	if d.WaitPass().Entry("intruder").Accessor != leaked.Accessor {
		t.Error("a new ID was moved too")
	}
	s.Agent.Deregister("intruder")
	s.Agent.WaitServices("bystander", "db", "web-1")
	s.waitStates("", "-accessor", leaked.Accessor)
	s.Revoke(leaked)

	if after := indexes(); !slices.Equal(before, after) || s.Agent.Stored()["service/bystander"].Token != bystander {
		t.Errorf("the checks were written, or the bystander moved:\n%v\n%v", before, after)
	}
	d.Stop() // Only their tokens can carry the health now.
	for _, id := range []string{cluster.CheckID("web-1"), cluster.CheckID("db"), "bystander-extra"} {
		s.Agent.SetCheck(id, "critical")
		s.Agent.WaitCheck(id, "critical")
	}
	if moves := d.Events("move"); len(moves) != 3 || moves[0].Accessor != own.Accessor {
		t.Errorf("the history has %+v", moves)
	}

	t.Log("a token that could serve nothing else is safe with nobody's word")
	d.Start()
	narrow := s.Mint(`service "batch" { policy = "write" }`)
	s.Agent.Register(narrow, object{"Name": "batch"})
	d.WaitStatus("it is listed", func(s cluster.Status) bool { return s.Ready && s.Entry("batch").ID != "" })
	evict(t, d, 0, "-accessor", narrow.Accessor, "-to", "registration")
}

func TestEvictOfRegkeepsOwnToken(t *testing.T) {
	t.Parallel()
	n := newNamedNode(t)
	n.add("cleanup", time.Hour, "")
	n.addTeam("red", time.Hour, "")
	n.add("blue", time.Hour, "", "-service", "red-api")
	d := n.start()
	n.register(n.sink(d, "red"), "red-api")
	current := d.WaitPass().Current("red")
	if e := evict(t, d, 3, "-accessor", current.Accessor); !e.Withheld || d.WaitPass().Current("red").Accessor != current.Accessor {
		t.Errorf("under heartbeats that may use the sink's token: %+v", e)
	}
	evictRed := func(flags ...string) string {
		t.Helper()
		leaked := n.sink(d, "red")
		if e := evict(t, d, 0, append(flags, "-vouch", "heartbeats", "-accessor", d.WaitPass().Current("red").Accessor)...); !e.Revoked || len(e.Moved) != 1 || n.Alive(leaked) {
			t.Errorf("evict %v: %+v", flags, e)
		}
		return n.roleOf(n.Agent.Stored()["check/red-api-ttl"].Token)
	}
	if first, second := evictRed(), evictRed("-to", "Blue"); first != "red" || second != "blue" {
		t.Errorf("it went to %s, and then to %s", first, second)
	}
	if e := evict(t, d, 3, "-accessor", cluster.UUID()); e.Unknown[0].Topic != "accessor" {
		t.Errorf("with a token that the node has never shown: %+v", e)
	}
	for want, flags := range map[string][]string{
		"36 characters": {"-accessor", "6a1253d2"}, "one of red, blue": {"-accessor", cluster.UUID(), "-to", "cleanup"},
		"no topic": {"-accessor", cluster.UUID(), "-vouch", "all"},
	} {
		if result := d.Run("evict", flags...); result.Code == 0 || !strings.Contains(result.Stderr, want) {
			t.Errorf("evict %v: %s", flags, result)
		}
	}
}

func TestADroppedLeaseIsNotCalledRevoked(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	lease := l.start(l.tokenLogin("web")...)
	accessor := l.daemon.WaitPass().Current("registration").Accessor
	l.daemon.Stop()
	first, second := l.Mint(cluster.RegistrationPolicy(l.Agent.Node)), l.Mint(cluster.RegistrationPolicy(l.Agent.Node))
	l.daemon.Flags = []string{"-token-file", l.WriteFile("token", first.Secret), "-cleanup-token-file", l.cleanupFile, "-overlap", "1h"}
	l.daemon.Start()
	l.Agent.WaitAllOn(first)
	l.daemon.WaitHealthy()

	var e eviction
	result := l.daemon.Run("evict", "-json", "-accessor", accessor)
	if err := json.Unmarshal([]byte(result.Stdout), &e); err != nil || e.Revoked || !l.Alive(lease) {
		t.Errorf("evict: %s", result)
	}

	l.WriteFile("token", second.Secret)
	result = l.daemon.Run("rotate", "-revoke-now")
	_, remedy, found := strings.Cut(result.Stderr, "run consul ")
	if result.Code != 1 || !found {
		t.Fatalf("rotate -revoke-now of a file's token: %s", result)
	}
	l.ConsulCommand(strings.Fields(remedy)...)
	if l.Alive(first) {
		t.Error("the remedy left the token alive")
	}
}

func TestATokenThatIsOnlyInAChecksHeaderIsFound(t *testing.T) {
	t.Parallel()
	s := newFleetSite(t, 1)
	inHeader := s.Mint(cluster.RegistrationPolicy(s.Agent.Node))
	s.Agent.Register(s.Mint(cluster.RegistrationPolicy(s.Agent.Node)), object{"Name": "app", "Check": object{
		"HTTP": "http://" + s.ClaimHost() + ":1", "Interval": "1h", "Header": object{"X-Consul-Token": []string{inHeader.Secret}},
	}})
	d, _ := s.startDaemon(s.Agent)

	s.waitStates("client-1 ok", "-accessor", inHeader.Accessor)
	e := evict(t, d, 3, "-accessor", inHeader.Accessor, "-vouch", "accessor,heartbeats,slots")
	if len(e.Holders) != 1 || !strings.Contains(e.Holders[0].Reason, "as in a header") {
		t.Errorf("got %+v", e)
	}
}
