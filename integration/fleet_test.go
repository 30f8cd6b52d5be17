package integration

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

const fleetPrefix = "regkeep/fleet"

// fleetSite is a cluster whose daemons and reader have exactly the printed policies.
type fleetSite struct {
	*cluster.Cluster
	t      testing.TB
	reader cluster.Token
}

type fleetNode struct {
	Node, State, Detail string
	Tokens              []struct{ Role, Fingerprint, Accessor string }
}

type fleetReport struct {
	cluster.Result
	Nodes   []fleetNode
	Unknown []string
}

func (r fleetReport) states() string {
	var states []string
	for _, n := range r.Nodes {
		states = append(states, n.Node+" "+n.State)
	}
	return strings.Join(states, ", ")
}

func newFleetSite(t testing.TB, clients int) *fleetSite {
	t.Helper()
	c := cluster.Start(t, cluster.Options{Clients: clients})
	return &fleetSite{c, t, c.Mint(c.Init("policy-fleet", "-fleet-prefix", fleetPrefix))}
}

func (s *fleetSite) startDaemon(a *cluster.Agent, flags ...string) (*cluster.Daemon, cluster.Token) {
	s.t.Helper()
	token := s.Mint(cluster.RegistrationPolicy(a.Node))
	cleanup := s.Mint(s.Init("policy-cleanup", "-node", a.Node, "-fleet-prefix", fleetPrefix))
	return a.StartDaemon(append([]string{"-token-file", s.WriteFile(a.Node+".token", token.Secret), "-cleanup-token-file", s.WriteFile(a.Node+".cleanup", cleanup.Secret),
		"-fleet-prefix", fleetPrefix, "-fleet-ttl", "10s"}, flags...)...), token
}

func (s *fleetSite) run(token cluster.Token, flags ...string) cluster.Result {
	s.t.Helper()
	return s.StartRegkeep([]string{"CONSUL_HTTP_TOKEN=" + token.Secret}, append([]string{"fleet", "-consul-addr", s.Server().URL, "-fleet-prefix", fleetPrefix}, flags...)...).Result()
}

func (s *fleetSite) fleet(flags ...string) fleetReport {
	s.t.Helper()
	report := fleetReport{Result: s.run(s.reader, append(flags, "-json", "-skip", "server-*")...)}
	if err := json.Unmarshal([]byte(report.Stdout), &report); err != nil {
		s.t.Fatalf("%v: %s", err, report.Result)
	}
	return report
}

func (s *fleetSite) waitStates(want string, flags ...string) (report fleetReport) {
	s.t.Helper()
	cluster.Eventually(s.t, "the fleet is "+want, func() error {
		report = s.fleet(flags...)
		if report.states() != want {
			return fmt.Errorf("it is %+v", report.Nodes)
		}
		return nil
	})
	return report
}

func TestFleetShowsWhichNodesAreUnwellOrUnprotected(t *testing.T) {
	t.Parallel()
	s := newFleetSite(t, 3)
	var daemons []*cluster.Daemon
	for _, a := range s.Clients {
		d, _ := s.startDaemon(a)
		daemons = append(daemons, d)
	}
	if report := s.waitStates("client-1 ok, client-2 ok, client-3 ok"); report.Code != 0 {
		t.Errorf("all are ok: %s", report.Result)
	}
	diagnose(t, s.Cluster, daemons[0].Flags).wantCode(t, 0)
	diagnose(t, s.Cluster, append(daemons[0].Flags, "-fleet-prefix", "other")).want(t, "problem", "permission", `key "other/client-1"`)
	restingSince := time.Now()

	owner := s.Mint(cluster.RegistrationPolicy("client-2"))
	s.Clients[1].RegisterPassing(owner, "web")
	s.Revoke(owner)
	s.Clients[1].SetCheck(cluster.CheckID("web"), "critical")
	daemons[2].Kill()
	if report := s.waitStates("client-2 problem, client-3 missing, client-1 ok"); report.Code != 3 || report.Nodes[0].Detail != "1 stranded" {
		t.Errorf("got %s", report.Result)
	}
	var sessions []struct{ TTL, Behavior string }
	s.Server().Get("/v1/session/list", &sessions)
	if len(sessions) != 2 || sessions[0].TTL != "10s" || sessions[0].Behavior != "delete" {
		t.Errorf("the sessions are %+v", sessions)
	}
	for _, write := range daemons[0].Consul.Writes() {
		if write.Time.After(restingSince) && !strings.HasPrefix(write.Path, "/v1/session/renew/") {
			t.Errorf("at rest it sent %s", write)
		}
	}

	t.Log("a daemon takes its key over after a crash, and gives it up when it stops")
	daemons[1].Kill()
	s.Clients[1].Deregister("web")
	daemons[1].Start()
	daemons[0].Stop()
	if state := s.fleet("-node", "client-1").states(); state != "client-1 missing" {
		t.Errorf("right after its stop: %s", state)
	}
	s.waitStates("client-1 missing, client-3 missing, client-2 ok")

	t.Log("a bad summary spoils only its own line")
	s.Server().Put("/v1/kv/"+fleetPrefix+"/client-1", strings.Repeat("x", 400<<10))
	s.Server().Put("/v1/kv/"+fleetPrefix+"/client-3", object{"version": "1", "well": true, "ready": true})
	s.Server().Put("/v1/kv/"+fleetPrefix+"/broken", []int{1})
	var session struct{ ID string }
	s.Server().Must(http.MethodPut, "/v1/session/create", object{}, &session)
	s.Server().Put("/v1/kv/"+fleetPrefix+"/odd?acquire="+session.ID, object{"version": "1", "problems": []object{{"code": "\x1b[2J\nok       forged\u202e" + strings.Repeat("y", 9000)}}})
	s.waitStates("broken problem, client-1 problem, odd problem, client-3 missing, client-2 ok")
	text := s.run(s.reader, "-skip", "server-*", "-all").Stdout
	if strings.ContainsAny(text, "\x1b\u202e") || strings.Contains(text, "\nok ") || len(text) > 1200 || !strings.HasSuffix(text, "\nok:\n  client-2\n") {
		t.Errorf("it printed %q", text)
	}

	if result := s.run(s.reader, "-node", "client-2", "-node", "clinet-1"); result.Code != 1 {
		t.Errorf("with a node that is not there: %s", result)
	}
	if result := s.run(s.Mint(`key_prefix "" { policy = "read" }`)); result.Code != 1 || !strings.Contains(result.Stderr, `node_prefix ""`) {
		t.Errorf("with a token that sees no node: %s", result)
	}
}
