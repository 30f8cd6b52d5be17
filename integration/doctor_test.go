package integration

import (
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

type finding struct{ Level, Check, Message, Remedy string }

type diagnosis struct {
	cluster.Result
	Findings []finding
}

func (n *node) doctor(flags ...string) diagnosis {
	n.t.Helper()
	return diagnose(n.t, n.Cluster, flags)
}

func diagnose(t testing.TB, c *cluster.Cluster, flags []string) diagnosis {
	t.Helper()
	proxy := c.StartProxy(c.Agent.URL)
	d := diagnosis{Result: c.Regkeep(slices.Concat([]string{"doctor", "-json", "-consul-addr", proxy.URL}, flags)...)}
	if err := json.Unmarshal([]byte(d.Stdout), &d); err != nil {
		t.Fatalf("%v: %s", err, d.Result)
	}
	for _, write := range proxy.Writes() {
		if write.Path != loginPath && write.Path != logoutPath {
			t.Errorf("doctor sent %s", write)
		}
	}
	return d
}

func (d diagnosis) want(t *testing.T, level, check string, words ...string) {
	t.Helper()
	if !slices.ContainsFunc(d.Findings, func(f finding) bool {
		return f.Level == level && f.Check == check && !slices.ContainsFunc(words, func(w string) bool { return !strings.Contains(f.Message+f.Remedy, w) })
	}) {
		t.Errorf("want a finding %s %s with %q, got %+v", level, check, words, d.Findings)
	}
}

func (d diagnosis) wantCode(t *testing.T, code int) {
	t.Helper()
	if d.Code != code {
		t.Errorf("doctor exited with %d, want %d: %+v %s", d.Code, code, d.Findings, d.Stderr)
	}
}

// policyRule matches one top-level block of a policy, however it is laid out.
var policyRule = regexp.MustCompile(`(?ms)^(\w+)( "[^"]*")? \{(?:[^\n]*\}|\n.*?^\})$`)

// withoutEachRule calls f with the policy less one rule, and with that rule's head.
func withoutEachRule(t *testing.T, policy string, count int, f func(rest, head string)) {
	t.Helper()
	rules := policyRule.FindAllStringSubmatch(policy, -1)
	if len(rules) != count {
		t.Fatalf("found %d rules, want %d, in:\n%s", len(rules), count, policy)
	}
	for _, rule := range rules {
		f(strings.Replace(policy, rule[0], "", 1), rule[1]+rule[2])
	}
}

func TestDoctorNamesEachMissingConsulRule(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Agent.RegisterPassing(n.token, "web-1")
	n.doctor(n.flags("-consul-data-dir", n.Agent.DataDir)...).wantCode(t, 0)

	for role, policy := range map[string]string{"registration": n.policy, "cleanup": cluster.CleanupPolicy(n.Agent.Node)} {
		flag := map[string]string{"registration": "-token-file", "cleanup": "-cleanup-token-file"}[role]
		withoutEachRule(t, policy, 3, func(rest, head string) {
			d := n.doctor(n.flags(flag, n.WriteFile("weak", n.Mint(rest).Secret))...)
			d.wantCode(t, 3)
			d.want(t, "problem", "permission", fmt.Sprintf("the %s token lacks %s {", role, head))
		})
	}

	n.Agent.As(n.Mint(cluster.NodeChecksPolicy(n.Agent.Node)).Secret).Put("/v1/agent/check/register", object{"ID": "disk", "Name": "disk", "TTL": "1h"})
	n.doctor(n.flags("-adopt", "disk")...).want(t, "problem", "permission", `the registration token lacks node "client-1" { policy = "write" }`)
	n.doctor("-token-file", n.tokenFile).want(t, "problem", "permission", `serves as the cleanup token too, lacks node "client-1"`)
}

func TestDoctorNamesEachMissingNomadRule(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	nomad := n.StartNomad(cluster.NomadOptions{ACLs: true, ConsulToken: n.Root})
	doctor := func(policy string) diagnosis {
		return n.doctor(n.flags("-nomad-addr", nomad.URL, "-nomad-token-file", n.WriteFile("nomad-token", nomad.Mint(policy)))...)
	}
	policy := n.Regkeep("init", "policy-nomad").Stdout

	whole := doctor(policy)
	whole.wantCode(t, 0)
	whole.want(t, "ok", "nomad", nomad.Version.String(), "ready")
	withoutEachRule(t, policy, 2, func(rest, head string) {
		d := doctor(rest)
		d.wantCode(t, 3)
		d.want(t, "problem", "permission", "the Nomad token lacks "+head+" {")
	})

	allocation := cluster.UUID()
	n.Agent.RegisterPassing(n.token, "_nomad-task-"+allocation+"-web")
	blind := doctor(`agent { policy = "read" }`)
	blind.want(t, "problem", "orphan", "could not be checked")
	blind.wantNoOK(t, "entries")

	t.Log("the agent has a second Nomad client, which is down and has lost an allocation")
	var clients []object
	proxy, second := n.StartProxy(nomad.URL), cluster.UUID()
	nomad.Get("/v1/nodes", &clients)
	proxy.Answer("/v1/nodes", http.StatusOK, fmt.Sprintf(`[{"ID":%q},{"ID":%q}]`, second, clients[0]["ID"]))
	proxy.Answer("/v1/node/"+second, http.StatusOK, fmt.Sprintf(`{"ID":%q,"Name":"second","Status":"down",
		"Attributes":{"unique.consul.name":"client-1","consul.datacenter":"dc1"}}`, second))
	proxy.Answer("/v1/allocation/"+allocation, http.StatusOK, fmt.Sprintf(`{"ID":%q,"ClientStatus":"lost"}`, allocation))
	two := n.doctor(n.flags("-nomad-addr", proxy.URL, "-nomad-token-file", n.WriteFile("nomad-token", nomad.Mint(policy)))...)
	two.wantCode(t, 1)
	two.want(t, "ok", "nomad", "as ready")
	two.want(t, "warning", "nomad", "second", "as down")
	two.want(t, "unknown", "orphan", "lost", "-include-lost")
	two.wantNoOK(t, "entries")
}

func TestDoctorNamesEachMissingVaultRule(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	vault := n.StartVault()
	creds := vault.AddRole("web", n.policy, time.Hour, 2*time.Hour)
	// Vault's default policy would stand in for the rule on renewal.
	doctor := func(policy string) diagnosis {
		name := cluster.UUID()
		vault.Put("/v1/sys/policies/acl/"+name, object{"policy": policy + "\n" + `path "auth/token/*" { capabilities = ["read", "update"] }`})
		var created struct {
			Auth struct {
				Token string `json:"client_token"`
			}
		}
		vault.Must("POST", "/v1/auth/token/create", object{"policies": []string{name}, "no_default_policy": true, "ttl": "1h"}, &created)
		return n.doctor("-vault-addr", vault.URL, "-vault-creds", creds, "-cleanup-token-file", n.cleanupFile,
			"-vault-token-file", n.WriteFile("vault-token", n.Secret("a Vault token", created.Auth.Token)))
	}
	policy := cluster.VaultPolicy("web")

	doctor(policy).wantCode(t, 0)
	if leases := vault.Leases("web"); len(leases) > 0 {
		t.Errorf("doctor left the leases %v", leases)
	}
	withoutEachRule(t, policy, 3, func(rest, head string) {
		d := doctor(rest)
		d.wantCode(t, 3)
		if path := strings.TrimPrefix(head, "path "); !slices.ContainsFunc(d.Findings, func(f finding) bool { return strings.Contains(f.Message, path) }) {
			t.Errorf("without the rule on %s: %+v", path, d.Findings)
		}
	})
}

func TestDoctorWorksWithACLsOff(t *testing.T) {
	t.Parallel()
	n := &node{Cluster: cluster.Start(t, cluster.Options{NoACLs: true}), t: t}
	n.Agent.RegisterPassing(cluster.Token{}, "web-1")

	d := n.doctor("-config", n.WriteFile("regkeep.hcl", "# No token.")) // or it would take this machine's settings

	d.wantCode(t, 0)
	d.want(t, "ok", "entries", "1 checked")
}

func TestDoctorShowsANewcomerTheProblem(t *testing.T) {
	t.Parallel()
	n := newOrphanNode(t, 1)
	configured := n.Mint(n.policy)
	n.Agent.Config = fmt.Sprintf(`
service { name = "configured" token = %q check { id = "configured-ttl" ttl = "1h" } }
acl { enable_token_persistence = true }`, configured.Secret)
	n.Agent.Stop()
	n.Agent.Start()
	n.Agent.WaitSynced()
	n.Agent.RegisterPassing(n.token, "fine")
	n.strand("frozen", "idle")
	n.Agent.SetCheck("frozen-ttl", "critical")
	n.plantOrphan("left\x1b[31m")

	d := n.doctor(n.flags("-adopt", "idle")...)

	d.wantCode(t, 3)
	d.want(t, "ok", "consul-agent", n.Version.String(), "client-1")
	d.want(t, "ok", "data-dir", n.Agent.DataDir)
	d.want(t, "problem", "stranded", "service frozen", `-adopt "frozen"`, "out of date")
	d.want(t, "problem", "stranded", "service idle", "with these settings, will move it")
	n.doctor(n.flags("-adopt", "idle", "-consul-data-dir", n.Agent.DataDir, "-dry-run")...).
		want(t, "problem", "stranded", "service idle", "these settings but without -dry-run, will move it")
	d.want(t, "warning", "unmovable", "service configured", "-services-dir")
	if text := n.Regkeep(append([]string{"doctor", "-all", "-consul-addr", n.Agent.URL}, n.flags()...)...).Stdout; strings.Contains(text, "service fine") || strings.Contains(text, "\x1b") {
		t.Errorf("doctor printed:\n%s", text)
	}

	n.plantOrphan("orphan")
	n.Revoke(configured)
	n.Agent.SetCheck("configured-ttl", "passing")
	dead := n.Mint(n.policy)
	n.Revoke(dead)
	n.Agent.Put("/v1/agent/token/agent", object{"Token": dead.Secret})
	d = n.doctor(n.flags()...)
	d.want(t, "problem", "orphan", "orphan is an orphan", "regkeep cleanup")
	d.want(t, "problem", "frozen", "service configured", "cannot be moved")
	d.want(t, "problem", "agent-token", "dead")

	n.doctor(n.flags("-consul-data-dir", n.Servers[0].DataDir)...).want(t, "problem", "data-dir", "not this Consul agent's", n.Agent.DataDir)
	n.Servers[0].Stop()
	d = n.doctor(n.flags()...)
	d.wantCode(t, 1)
	d.want(t, "failed", "consul-servers")
	n.Agent.Stop()
	d = n.doctor(n.flags()...)
	d.wantCode(t, 1)
	d.want(t, "failed", "consul-agent")
}
