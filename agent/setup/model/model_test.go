package model

import (
	"cmp"
	"encoding/pem"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/agent/config"
	"regkeep/agent/policy"
)

const appRole = `
vault_role_id_file   = "/role-id"
vault_secret_id_file = "/secret-id"
`

const guide = appRole + `
vault_auth_role = "regkeep-{node}"
gateway         = "unix:///run/regkeep-gateway.sock"
fleet_prefix    = "regkeep/fleet"
token "cleanup" { vault_creds = "consul/creds/cleanup-{node}" }
token "agent" {
  vault_creds = "consul/creds/agent-{node}"
  agent_slots = ["agent"]
}
token "registration" {
  vault_creds      = "consul/creds/registration"
  gateway_key_file = "/key"
}`

func pemOf(kind string) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: []byte(kind)}))
}

// current has the engine and each of Vault's logins, none of them made by setup.
func current() Servers {
	s := Servers{
		ConsulVersion: "1.16.4", Datacenter: "dc1",
		Engines: map[string]Existing{"consul": {Type: "consul"}, "kv": {Type: "kv"}}, AuthMounts: map[string]Existing{},
		ConsulMethods: map[string]Existing{
			"theirs": {Type: JWT, ClaimMappings: map[string]string{"sub": "subject"}},
			"pods":   {Type: Kubernetes}, "cloud": {Type: "aws-iam"},
		},
	}
	for _, method := range []string{AppRole, JWT, Kubernetes, Cert} {
		s.AuthMounts[method] = Existing{Type: method}
	}
	return s
}

// build is for the nodes a and b, unless the options name others.
func build(t *testing.T, text string, options Options, servers Servers) (*Model, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "regkeep.hcl")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	settings, err := config.Describe(path)
	if err != nil {
		t.Fatal(err)
	}
	if options.Nodes == nil {
		options.Nodes = []string{"a", "b"}
	}
	return Build(settings, options, servers)
}

func mustBuild(t *testing.T, text string, options Options, servers Servers) *Model {
	t.Helper()
	m, err := build(t, text, options, servers)
	if err != nil {
		t.Fatal(err)
	}
	return m
}

var consulRule = regexp.MustCompile(`(?m)^ *(\w+ ".*") \{\n *policy = "(\w+)"`)

// rights spells all that a grant gives.
func (m *Model) rights(g Grant) string {
	var words []string
	for _, name := range g.Policies {
		i := slices.IndexFunc(m.ConsulPolicies, func(p ConsulPolicy) bool { return p.Name == name })
		if i < 0 {
			words = append(words, "policy "+name)
			continue
		}
		for _, match := range consulRule.FindAllStringSubmatch(m.ConsulPolicies[i].Rules, -1) {
			words = append(words, match[1]+" "+match[2])
		}
	}
	role := VaultRole{Grant: g}
	return strings.Join(slices.Concat(words, role.NodeIdentities(), role.ServiceIdentities()), ", ")
}

func (m *Model) wantRoles(t *testing.T, want map[string]string) {
	t.Helper()
	for _, role := range m.VaultRoles {
		if got := m.rights(role.Grant); got != want[role.Name] || !HasOwnName(role.Policies...) {
			t.Errorf("%s has %q:\ngot  %s\nwant %s", role.Name, role.Policies, got, want[role.Name])
		}
	}
	if len(m.VaultRoles) != len(want) {
		t.Errorf("got %d roles, want %d", len(m.VaultRoles), len(want))
	}
}

func (m *Model) owners() (nodes []string) {
	for _, object := range m.ConsulPolicies {
		nodes = append(nodes, object.Node)
	}
	for _, object := range m.VaultRoles {
		nodes = append(nodes, object.Node)
	}
	for _, object := range m.VaultPolicies {
		nodes = append(nodes, object.Node)
	}
	for _, object := range m.LoginRoles {
		nodes = append(nodes, object.Node)
	}
	return nodes
}

func TestANodeOfTheGuideHasFiveObjectsAndOnlyItsOwnRights(t *testing.T) {
	m := mustBuild(t, guide, Options{}, current())

	const cleanup = `service_prefix "" read, node "N" write, agent "N" write, ` +
		`key "regkeep/fleet/N" write, session "N" write`
	m.wantRoles(t, map[string]string{
		"cleanup-a": strings.ReplaceAll(cleanup, "N", "a"), "cleanup-b": strings.ReplaceAll(cleanup, "N", "b"),
		"agent-a": "a:dc1", "agent-b": "b:dc1",
		"registration": `service_prefix "" write, node_prefix "" read, agent_prefix "" read`,
	})
	if own := slices.DeleteFunc(m.owners(), func(node string) bool { return node != "b" }); len(own) != 5 {
		t.Errorf("the node b has %d objects", len(own))
	}
	login, rules := m.LoginRoles[1], m.VaultPolicies[1]
	want := []string{"consul/creds/agent-b", "consul/creds/cleanup-b", "consul/creds/registration"}
	if !strings.HasSuffix(strings.TrimSpace(rules.Rules), policy.VaultRules(want...)) || !slices.Equal(login.Policies, []string{rules.Name}) {
		t.Errorf("%s has %q, and %s allows %q", login.Name, login.Policies, rules.Name, rules.Rules)
	}
	if node, ok := Marked(rules.Rules); !ok || node != "b" || m.Nodes[1].AppRole != "regkeep-b" {
		t.Errorf("the policy is marked for %q, and the node is %+v", node, m.Nodes[1])
	}
	if len(m.Engines)+len(m.AuthMounts)+len(m.Notes) > 0 {
		t.Errorf("got %v, %v and %q", m.Engines, m.AuthMounts, m.Notes)
	}
	alone := mustBuild(t, guide, Options{Nodes: []string{"b", "b"}}, current())
	for _, p := range alone.ConsulPolicies {
		if !slices.Contains(m.ConsulPolicies, p) || len(alone.Nodes) != 1 {
			t.Errorf("%s depends on the other nodes", p.Name)
		}
	}
}

func TestFleetsWithOtherPathsShareNoPolicy(t *testing.T) {
	one := mustBuild(t, guide, Options{}, current())
	other := mustBuild(t, strings.ReplaceAll(guide, "creds/", "creds/other-"), Options{}, current())
	for _, p := range other.ConsulPolicies {
		if slices.ContainsFunc(one.ConsulPolicies, func(q ConsulPolicy) bool { return q.Name == p.Name }) {
			t.Errorf("both have %s", p.Name)
		}
	}
}

func TestAPolicyStandsInWhereAnIdentityWouldNotDo(t *testing.T) {
	old, nowhere := current(), current()
	old.ConsulVersion, nowhere.Datacenter = "1.8.0", ""
	for what, m := range map[string]*Model{
		"an old Consul":   mustBuild(t, guide, Options{}, old),
		"no datacenter":   mustBuild(t, guide, Options{}, nowhere),
		"a dot in a name": mustBuild(t, guide, Options{Nodes: []string{"a.example"}}, current()),
		"a capital":       mustBuild(t, guide, Options{Nodes: []string{"A"}}, current()),
	} {
		role := m.VaultRoles[1]
		if got := m.rights(role.Grant); got != fmt.Sprintf(`node %q write, service_prefix "" read`, role.Node) {
			t.Errorf("with %s, %s has %s", what, role.Name, got)
		}
	}
}

func TestBlocksGetTheRightsThatTheyName(t *testing.T) {
	m := mustBuild(t, appRole+`
cleanup_vault_creds = "consul/creds/cleanup"
token "team" {
  vault_creds    = "consul/creds/team"
  adopt_services = ["pay-*", "*-api"]
  services       = ["say \"%%{x}\""]
  policies       = ["kv"]
}
token "each" {
  vault_creds    = "consul/creds/svc-{service}"
  adopt_services = ["db", "x*"]
  services       = ["Web"]
}
token "file" {
  token_file  = "/token"
  agent_slots = ["agent"]
}`, Options{}, current())

	m.wantRoles(t, map[string]string{
		"cleanup": `service_prefix "" read, node_prefix "" write, agent_prefix "" write`,
		"team": `service_prefix "pay-" write, service "say \"%{x}\"" write, service "say \"%{x}\"-sidecar-proxy" write, ` +
			`node_prefix "" read, policy kv`,
		"svc-db":  "db",
		"svc-Web": `service "Web" write, service "Web-sidecar-proxy" write, node_prefix "" read, service_prefix "" read`,
	})
	if len(m.Notes) != 1 || !strings.Contains(m.Notes[0], "cleanup token") ||
		!slices.Equal(m.ExistingPolicies, []string{"kv"}) {
		t.Errorf("got the notes %q and the policies %q", m.Notes, m.ExistingPolicies)
	}
	if token := m.ConsulTokens[1]; m.rights(token.Grant) != "b:dc1" || token.Description == m.ConsulTokens[0].Description {
		t.Errorf("the lasting tokens are %+v", m.ConsulTokens)
	}
}

func TestNamesAreDistinctAndFitBothServers(t *testing.T) {
	long := strings.Repeat("n", 127)
	m := mustBuild(t, `
cleanup_token_file = "/cleanup"
token "c" {
  token_file = "/c"
  services   = ["c"]
}
token "b-c" {
  token_file = "/b-c"
  services   = ["d"]
}`, Options{Nodes: []string{"a", "a-b", "a.b", "A_b", long + "1", long + "2"}}, current())
	names := map[string]bool{}
	for _, p := range m.ConsulPolicies {
		names[p.Name] = true
		if !regexp.MustCompile(`^[a-z0-9_-]{1,127}$`).MatchString(p.Name) || !HasOwnName(p.Name) {
			t.Errorf("got the name %s", p.Name)
		}
	}
	if len(names) != 6*3 || HasOwnName("regkeep", "regkeep-setup-admin") {
		t.Errorf("got the names %v", names)
	}
}

func TestEachLoginIsBoundToItsNode(t *testing.T) {
	const source = "\ncleanup_vault_creds = \"consul/creds/c-{node}\"\nvault_auth_role = \"R-{node}\""
	options := Options{
		TTL: 2 * time.Hour, ServiceAccount: "consul/sa-{node}", LoginCA: pemOf("PRIVATE KEY") + pemOf("CERTIFICATE"),
	}
	for method, want := range map[string]string{
		AppRole:    "auth/approle/role/r-b 2h0m0s 0s",
		JWT:        "auth/jwt/role/r-b 0s 2h0m0s regkeep sub b",
		Kubernetes: "auth/kubernetes/role/r-b 0s 2h0m0s regkeep consul sa-b",
		Cert:       "auth/cert/certs/r-b 0s 2h0m0s b " + pemOf("CERTIFICATE"),
	} {
		r := mustBuild(t, fmt.Sprintf("vault_auth = %q", method)+source, options, current()).LoginRoles[1]
		got := fmt.Sprintln(r.Path(), r.Period, r.TTL, r.Audience, r.Claim, r.ClaimValue, r.AccountNamespace,
			r.AccountName, r.CommonName, r.CA)
		if !slices.Equal(strings.Fields(got), strings.Fields(want)) {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	given := mustBuild(t, `cleanup_vault_creds = "consul/creds/c-{node}"`, Options{}, current())
	if len(given.LoginRoles) != 0 || len(given.VaultPolicies) != 2 || len(given.Notes) != 1 {
		t.Errorf("for a login that is given, got %+v", given)
	}
}

func loginAt(method string) string {
	return fmt.Sprintf("cleanup_consul_login_method = %q\ncleanup_consul_bearer_token_file = \"/jwt\"\n", method)
}

func TestALoginAtConsulGetsItsNodesRole(t *testing.T) {
	for _, c := range []struct {
		method         string
		options        Options
		selector, node string
	}{
		{"theirs", Options{}, `value.subject == "b"`, `node "b"`},
		{"theirs", Options{BoundClaim: "sub=node.*"}, "value.subject matches `^node\\..*$`", `node_prefix ""`},
		{"new", Options{JWKSURL: "https://issuer/keys"}, `value.machine == "b"`, `node "b"`},
		{"pods", Options{ServiceAccount: "ns/{node}"},
			`serviceaccount.namespace == "ns" and serviceaccount.name == "b"`, `node "b"`},
	} {
		m := mustBuild(t, loginAt(c.method), c.options, current())
		rule, role := m.BindingRules[len(m.BindingRules)-1], m.ConsulRoles[len(m.ConsulRoles)-1]
		if rule.Selector != c.selector || rule.Role != role.Name || !strings.Contains(m.rights(role.Grant), c.node+" write") {
			t.Errorf("%+v gives %s", rule, m.rights(role.Grant))
		}
		if (len(m.ConsulMethods) == 1) != (c.method == "new") {
			t.Errorf("for %s, got the methods %+v", c.method, m.ConsulMethods)
		}
	}
}

func TestAMountIsInTheModelIfItIsLackingOrSetupMadeIt(t *testing.T) {
	options := Options{EngineAddr: "https://consul:8501"}
	first := mustBuild(t, guide, options, Servers{})
	engine := first.Engines[0]
	if engine.Scheme != "https" || engine.Address != "consul:8501" || len(first.ConsulTokens) > 0 {
		t.Errorf("got %+v", first)
	}
	second := mustBuild(t, guide, options, Servers{
		Engines:    map[string]Existing{"consul": {Type: "consul", Description: engine.Description}},
		AuthMounts: map[string]Existing{AppRole: {Type: AppRole, Description: first.AuthMounts[0].Description}},
	})
	if fmt.Sprint(first) != fmt.Sprint(second) {
		t.Errorf("got %+v, and then %+v", first, second)
	}
	const byCertificate = "vault_auth = \"cert\"\nvault_creds = \"consul/creds/r\"\n"
	mustBuild(t, byCertificate+loginAt("new"), Options{Removing: true}, Servers{})
	mustBuild(t, loginAt("pods"), Options{Removing: true}, current())
}

func TestWhatCannotBeWorkedOutIsRefused(t *testing.T) {
	const own, shared = "cleanup_vault_creds = \"consul/creds/c-{node}\"\n", "cleanup_vault_creds = \"consul/creds/c\"\n"
	const jwt, perNode = "vault_auth = \"jwt\"\n", "vault_auth_role = \"r-{node}\"\n"
	const overlapping = "vault_creds = \"consul/creds/{node}-c\"\ncleanup_vault_creds = \"consul/creds/{node}-B-c\""
	block := func(keys string) string {
		return own + "token \"t\" {\nvault_creds = \"consul/creds/t\"\n" + keys + "\n}"
	}
	for _, c := range []struct {
		settings string
		options  Options
		want     string
	}{
		{"# nothing", Options{}, "no token in the settings has a source"},
		{own, Options{Nodes: []string{}}, "-nodes-from"},
		{own, Options{Nodes: []string{"../a"}}, "cannot be part of a path"},
		{own, Options{Nodes: []string{"a", "A"}}, "one node to Consul"},
		{own + `node_name = "a"`, Options{}, "remove node_name"},
		{own + `consul_partition = "p"`, Options{}, "consul_partition"},
		{own, Options{TTL: 2 * time.Hour, MaxTTL: time.Hour}, "-ttl"},
		{own, Options{TTL: time.Millisecond}, "whole seconds"},
		{overlapping, Options{Nodes: []string{"a-b"}}, "would serve both"},
		{overlapping, Options{Nodes: []string{"a"}}, ""},
		{own + `vault_creds = "consul/creds/c-b"`, Options{}, "would serve both"},
		{shared + `vault_creds = "consul/creds/c"`, Options{}, "would serve both"},
		{`vault_creds = "{node}/creds/c"`, Options{}, "in its last part"},
		{`vault_creds = "consul/creds/*"`, Options{}, "cannot make a role"},
		{`vault_creds = "kv/creds/c"`, Options{}, "a Consul engine"},
		{`vault_creds = "new/creds/c"`, Options{}, "-engine-consul-addr"},
		{own + appRole + `vault_auth_role = "r"`, Options{}, "would reach every node's tokens"},
		{own + jwt, Options{}, "vault_auth_role"},
		{own + jwt + perNode, Options{BoundClaim: "sub=machine"}, "could log in as any other"},
		{own + jwt + perNode, Options{BoundClaim: "sub={node}*"}, "could match another's name"},
		{own + jwt + perNode, Options{BoundClaim: `sub={node}" or "`}, "-bound-claim"},
		{shared + jwt + `vault_auth_role = "r"`, Options{}, "-bound-claim"},
		{own + jwt + perNode + `vault_auth_mount = "new"`, Options{}, "-jwks-url"},
		{own + jwt + perNode + `vault_auth_mount = "cert"`, Options{}, "vault_auth_mount"},
		{own + perNode + `vault_auth = "kubernetes"`, Options{}, "-service-account"},
		{own + `vault_auth = "cert"`, Options{}, "-login-ca-file"},
		{own, Options{LoginCA: pemOf("PRIVATE KEY")}, "no certificate"},
		{own, Options{JWKSURL: "https://me:hidden@issuer"}, "leave the user and password out"},
		{loginAt("new"), Options{}, "-jwks-url"},
		{loginAt("cloud"), Options{}, "aws-iam"},
		{loginAt("theirs"), Options{BoundClaim: "host={node}"}, "ClaimMappings"},
		{loginAt("theirs") + strings.ReplaceAll(loginAt("theirs"), "cleanup_", ""), Options{}, "would serve both"},
		{block(""), Options{}, "nothing says which services"},
		{block(`services_dir = "/services"`), Options{}, "does not read the files"},
		{block(`adopt_services = ["*-api"]`), Options{}, `cannot match "*-api"`},
		{block(`policies = ["regkeep-setup-c-a-0123abcd"]`), Options{}, "a policy that you have made"},
		{block("services = [\"web\"]\nagent_slots = [\"default\"]"), Options{}, "default_slot_writer"},
		{own + `token "t" { vault_creds = "consul/creds/svc-{service}" }`, Options{}, "each service needs a role"},
	} {
		_, err := build(t, c.settings, c.options, current())
		if got := fmt.Sprint(err); !strings.Contains(got, cmp.Or(c.want, "<nil>")) || strings.Contains(got, "hidden") {
			t.Errorf("%s\nwith %+v: got %s, want %s", c.settings, c.options, got, c.want)
		}
	}
}
