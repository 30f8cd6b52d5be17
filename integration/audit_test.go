package integration

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"unicode/utf8"

	"github.com/google/go-cmp/cmp"

	"regkeep/integration/cluster"
)

// askAgents has the port, since the rig's address is that of a proxy.
var askAgents = []string{"-ask-agents", "-agent-port", "18500"}

// findings lists each node's state, and each finding as "node kind ID".
func (l leakReport) findings() (lines []string) {
	var nodes []struct {
		Node     string                            `json:"node"`
		State    string                            `json:"state"`
		Findings []struct{ Kind, ID, Next string } `json:"findings"`
	}
	if err := json.Unmarshal(l.Nodes, &nodes); err != nil {
		l.t.Fatal(err)
	}
	for _, n := range nodes {
		if n.State != "problem" {
			lines = append(lines, n.Node+" "+n.State)
		}
		for _, f := range n.Findings {
			lines = append(lines, strings.TrimSpace(n.Node+" "+f.Kind+" "+f.ID))
			if f.Next == "" {
				l.t.Errorf("%+v has no next step", f)
			}
		}
	}
	return slices.Sorted(slices.Values(lines))
}

func (l leakReport) wantFindings(want ...string) leakReport {
	l.t.Helper()
	if diff := cmp.Diff(slices.Sorted(slices.Values(want)), l.findings()); diff != "" {
		l.t.Errorf("the nodes (-want +got):\n%s%+v", diff, l.Unchecked)
	}
	return l
}

func wantNarrow(t *testing.T, text string) {
	t.Helper()
	for line := range strings.Lines(text) {
		if utf8.RuneCountInString(line) > 101 {
			t.Errorf("this line is wider than 100 columns: %s", line)
		}
	}
}

func TestAuditFindsWhatWasLaidAndSaysWhatItCannotSee(t *testing.T) {
	t.Parallel()
	r := newLeakRig(t, cluster.Options{Clients: 5, AgentPolicy: cluster.BlindCleanupPolicy})
	r.startNomad(cluster.NomadOptions{})
	r.flags = append(r.flags, "-auth-method", "workloads", "-fleet-prefix", "fleet")
	frozen, orphaned, well, failed := r.Clients[1], r.Clients[2], r.Clients[3], r.Clients[4]
	living, dying := r.Mint(cluster.RegistrationPolicy(well.Node)), r.Mint(cluster.RegistrationPolicy(frozen.Node))
	well.RegisterPassing(living, "web-1", "web-2")
	well.SetCheck(cluster.CheckID("web-2"), "critical") // a failing service is no finding
	frozen.RegisterPassing(dying, "web-3", "web-4")
	r.nomad.RunJob(cluster.ServiceJob("api"))
	cluster.Eventually(t, "the job's service is registered", func() error {
		if len(r.Agent.Catalog().Services) != 1 {
			return fmt.Errorf("it is not")
		}
		return nil
	})
	allWell := []string{"server-1 ok", "client-1 ok", "client-2 ok", "client-3 ok", "client-4 ok", "client-5 ok"}
	r.report(0, "audit", askAgents...).wantFindings(allWell...)
	r.report(1, "audit").wantUnseen("add -ask-agents")

	r.Revoke(dying)
	frozen.SetCheck(cluster.CheckID("web-3"), "critical")
	orphaned.WriteCatalog("Service", object{"ID": "web-5", "Service": "web"})
	deadAllocation := workloadID("old")
	r.Agent.WriteCatalog("Service", object{"ID": deadAllocation, "Service": "old"})
	logIn := r.trustKubernetes("workloads")
	leakedLogin, leaseless := logIn("nomad_service_gone"), r.loseLease("lost")
	logIn("nomad_service_api")
	logIn("someone else")
	failed.Fail()

	laid := []string{
		"server-1 ok", "client-1 orphan " + deadAllocation, "client-2 frozen " + cluster.CheckID("web-3"),
		"client-3 orphan web-5", "client-4 ok", "client-5 failed-node",
	}
	report := r.report(3, "audit", askAgents...).wantFindings(laid...).wantTokens("leaked", leakedLogin, leaseless)
	// Static are the management token, five agents', Nomad's, audit's, web's, and the other system's login.
	for name, want := range map[string]int{
		"nodes": 6, "protected": 0, "unknown": 0, "frozen": 1, "orphans": 2, "leaked_tokens": 2, "static_tokens": 10,
	} {
		if got, has := report.Totals[name]; got != want || !has {
			t.Errorf("totals.%s is %d, want %d", name, got, want)
		}
	}
	text := r.run("audit", append(r.flags, askAgents...)...).Stdout
	t.Log(text)
	wantNarrow(t, text)
	if !strings.HasPrefix(text, "PROBLEM: found on 4 of 6 nodes") {
		t.Errorf("the text begins otherwise:\n%s", text)
	}

	auditWithoutEachRight(t, r, leaseless, leakedLogin)
	auditKeepsWritersFromNodes(t, r)
	if err := none(r.consul.Writes()); err != nil {
		t.Error(err)
	}
}

func auditWithoutEachRight(t *testing.T, r *leakRig, leaseless, leakedLogin cluster.Token) {
	whole := r.consulToken
	for rule, says := range map[string]string{
		`node_prefix "" \{[^}]*\}`:      `lacks node_prefix`,
		`service_prefix "" \{[^}]*\}`:   `lacks service_prefix`,
		`agent_prefix "" \{[^}]*\}`:     `frozen health cannot be seen.*agent_prefix`,
		`(?m)^acl = "read"`:             `no agent was asked.*tokens cannot be seen: the token lacks acl`,
		`key_prefix "fleet/" \{[^}]*\}`: `protected nodes cannot be seen.*key_prefix`,
		`$`:                             `denies the token a service`,
	} {
		replacement := ""
		if rule == `$` {
			replacement = "\n" + `service "web" { policy = "deny" }`
		}
		r.consulToken = r.Mint(regexp.MustCompile(rule).ReplaceAllString(r.rights, replacement)).Secret
		report := r.report(3, "audit", askAgents...).wantUnseen(says)
		if !strings.HasPrefix(rule, "key") && slices.Contains(report.findings(), "client-4 ok") {
			t.Errorf("without %s a node counts as well", rule)
		}
	}
	r.consulToken = whole

	r.nomadToken = r.nomad.Mint(`namespace "*" { capabilities = ["read-job"] }`)
	r.report(3, "audit").wantUnseen("Nomad answered 403").wantTokens("leaked", leaseless)
	r.nomadToken = r.nomad.Mint(strings.Replace(cluster.NomadPolicy(), `"*"`, `"default"`, 1))
	r.report(3, "audit").wantUnseen(`lacks read-job in the namespace "\*"`).wantTokens("leaked", leaseless)
	r.nomadToken = r.nomad.Mint(cluster.NomadPolicy())
	r.useVaultRules(`path "sys/mounts*" { capabilities = ["read"] }`)
	r.report(3, "audit").wantUnseen("may not read consul/roles/lost").wantTokens("leaked", leakedLogin)
}

// auditKeepsWritersFromNodes listens where the agents would be asked.
func auditKeepsWritersFromNodes(t *testing.T, r *leakRig) {
	var asked atomic.Int32
	for _, agent := range r.Clients[:4] {
		listener, err := net.Listen("tcp", agent.Host+":18599")
		if err != nil {
			t.Fatal(err)
		}
		server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			asked.Add(1)
			w.WriteHeader(http.StatusTeapot)
		})}
		go func() { _ = server.Serve(listener) }()
		t.Cleanup(func() { _ = server.Close() })
	}
	flags := append(slices.Clone(r.flags), "-ask-agents", "-agent-port", "18599")
	r.report(3, "audit", flags...).wantUnseen("no usable answer")
	if asked.Swap(0) != 4 {
		t.Error("the agents were not asked once each")
	}

	reads := object{"Name": r.CreatePolicy(r.rights)}
	r.Server().Put("/v1/acl/role", object{"Name": "writer", "Policies": []object{{"Name": r.CreatePolicy(`event "x" { policy = "write" }`)}}})
	for _, rights := range []object{
		{"Policies": []object{{"Name": "global-management"}}},
		{"Policies": []object{reads, {"Name": r.CreatePolicy(`key_prefix "some/app/" { policy = "write" }`)}}},
		{"Policies": []object{reads}, "Roles": []object{{"Name": "writer"}}},
		{"Policies": []object{reads}, "ServiceIdentities": []object{{"ServiceName": "unheard-of"}}},
		{"Policies": []object{{"Name": r.CreatePolicy(datacenterCleanupPolicy)}}},
	} {
		var token cluster.Token
		r.Server().Must(http.MethodPut, "/v1/acl/token", rights, &token)
		r.consulToken = r.Secret("a token that writes", token.Secret)
		r.run("audit", flags...).WantOneMessage(t, 2, "only reads")
	}
	if asked.Load() != 0 {
		t.Error("a token that can write went to a node")
	}
}

func TestAuditSeesProtectedNodesMissingServicesAndAHungAgent(t *testing.T) {
	t.Parallel()
	r := newLeakRig(t, cluster.Options{Clients: 2})
	r.startNomad(cluster.NomadOptions{})
	r.flags = append(r.flags, "-fleet-prefix", "fleet")
	protected := r.Clients[1]
	protected.RegisterPassing(r.Mint(cluster.RegistrationPolicy(protected.Node)), "other-1")
	protected.StartDaemon("-fleet-prefix", "fleet", "-token-file", r.WriteFile("token", r.Mint(cluster.RegistrationPolicy(protected.Node)).Secret),
		"-cleanup-token-file", r.WriteFile("cleanup", r.Mint(r.Init("policy-cleanup", "-fleet-prefix", "fleet")).Secret))
	r.nomad.Restart(r.Mint(`agent_prefix "" { policy = "read" }`).Secret) // it can register nothing
	r.nomad.RunJob(cluster.ServiceJob("api"))
	r.mayDelete() // which matters only with -ask-agents
	cluster.Eventually(t, "the daemon has reported", func() error {
		if totals := r.report(3, "audit").Totals; totals["protected"] != 1 || totals["unprotected"] != 1 {
			return fmt.Errorf("the totals are %v", totals)
		}
		return nil
	})
	r.report(3, "audit").wantFindings("server-1 unknown", "client-1 missing api", "client-2 ok")

	// The agent that is asked first accepts, and never answers.
	r.consulToken = r.Mint(r.rights).Secret
	for _, agent := range []*cluster.Agent{r.Agent, r.Server()} {
		listener, err := net.Listen("tcp", agent.Host+":18599")
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = listener.Close() })
		if agent != r.Agent {
			target, _ := url.Parse(agent.URL)
			go func() { _ = http.Serve(listener, httputil.NewSingleHostReverseProxy(target)) }()
		}
	}
	r.report(3, "audit", "-ask-agents", "-agent-port", "18599").wantUnseen("no usable answer").
		wantFindings("server-1 ok", "client-1 missing api", "client-2 ok")
}
