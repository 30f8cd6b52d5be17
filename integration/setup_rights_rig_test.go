package integration

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

// twoNodes is a Consul with the agents client-1 and client-2, and a Vault that has nothing at the paths in use.
type twoNodes struct {
	*cluster.Cluster
	vault    *cluster.Vault
	vaultTLS string
	ca       *cluster.CA
	issuer   *cluster.Issuer
}

// fleetPlan is the settings of a fleet, and the flags of setup servers that go with them.
type fleetPlan struct {
	name, file string
	flags      []string
}

func startTwoNodes(t *testing.T) *twoNodes {
	c := cluster.Start(t, cluster.Options{Clients: 2})
	s := &twoNodes{Cluster: c, ca: c.NewCA(), issuer: c.StartIssuer()}
	s.vault, s.vaultTLS = c.StartVaultWithTLS(s.ca)
	return s
}

func (s *twoNodes) adminEnv() []string {
	return []string{
		"CONSUL_HTTP_ADDR=" + s.Server().URL, "CONSUL_HTTP_TOKEN=" + s.Root,
		"VAULT_ADDR=" + s.vault.URL, "VAULT_TOKEN=" + s.vault.Credential(),
	}
}

// plan puts the plan's name in place of NAME, and the directory of each node's credentials in place of OUT.
func (s *twoNodes) plan(name, settings string, flags ...string) fleetPlan {
	settings += fmt.Sprintf("\nvault_addr = %q\nvault_ca_file = %q\n", s.vaultTLS, s.ca.File)
	settings = strings.NewReplacer("NAME", name, "OUT", s.Path(name, "out", "{node}")).Replace(settings)
	return fleetPlan{name, s.WriteFile(name+"/regkeep.hcl", settings), flags}
}

func (s *twoNodes) setUp(p fleetPlan, flags ...string) cluster.Result {
	args := []string{"setup", "servers", "-config", p.file, "-node", "client-1", "-node", "client-2"}
	return s.StartRegkeep(s.adminEnv(), slices.Concat(args, p.flags, flags)...).Result()
}

func (s *twoNodes) apply(t *testing.T, p fleetPlan) {
	t.Helper()
	if result := s.setUp(p, "-out", s.Path(p.name, "out"), "-apply"); result.Code != 0 {
		t.Fatal(result)
	}
}

// diagnose runs doctor as the node client-1.
func (s *twoNodes) diagnose(t *testing.T, p fleetPlan) diagnosis {
	t.Helper()
	return diagnose(t, s.Cluster, []string{
		"-config", p.file, "-node-name", "client-1", "-state-dir", s.Path(p.name, "state"), "-spend-credential",
	})
}

func (d diagnosis) wantJustEnoughRights(t *testing.T) {
	t.Helper()
	d.wantCode(t, 0)
	d.want(t, "ok", "cleanup-token", "every rule")
	for _, f := range d.Findings {
		if strings.HasSuffix(f.Check, "permission") {
			t.Errorf("doctor finds %+v", f)
		}
	}
}

// guidePlan has the guide's tokens, and one of each other kind.
func (s *twoNodes) guidePlan() fleetPlan {
	extra := s.CreatePolicy(`key_prefix "team/" { policy = "read" }`)
	return s.plan("guide", fmt.Sprintf(`
vault_auth_mount     = "machines"
vault_auth_role      = "regkeep-{node}"
vault_role_id_file   = "OUT/role-id"
vault_secret_id_file = "OUT/secret-id"
fleet_prefix         = "regkeep/fleet"
token "cleanup" { vault_creds = "fleet/creds/cleanup-{node}" }
token "registration" { vault_creds = "fleet/creds/registration" }
token "agent" {
  vault_creds = "fleet/creds/agent-{node}"
  agent_slots = ["agent"]
}
token "each" {
  vault_creds    = "fleet/creds/svc-{service}"
  adopt_services = ["db"]
}
token "team" {
  token_file = "OUT/team.token"
  services   = ["team"]
  policies   = [%q]
}`, extra))
}

// loginPlans has a plan for each login but AppRole. The files of both nodes are written.
func (s *twoNodes) loginPlans() []fleetPlan {
	for _, node := range []string{"client-1", "client-2"} {
		machine := cluster.Machine()
		machine.Subject, machine.Name = node, node
		s.WriteFile(node+".jwt", s.issuer.Sign(machine))
		pair := s.ca.IssueClientNamed(node)
		s.WriteFile(node+".pem", s.ReadFile(pair.CertFile)+s.ReadFile(pair.KeyFile))
	}
	jwt, pem := s.Path("{node}.jwt"), s.Path("{node}.pem")
	byKeys := []string{"-jwks-url", s.issuer.KeysURL}
	byReview := []string{
		"-kubernetes-host", s.issuer.KubernetesURL, "-issuer-ca-file", s.issuer.KubernetesCA,
		"-service-account", "consul/{node}",
	}
	const atVault = `
vault_auth          = "NAME"
vault_auth_role     = "regkeep-{node}"
vault_creds         = "consul/creds/NAME-registration"
cleanup_vault_creds = "consul/creds/NAME-cleanup-{node}"
`
	atConsul := fmt.Sprintf(`
consul_login_method              = "NAME"
cleanup_consul_login_method      = "NAME-cleanup"
consul_bearer_token_file         = %q
cleanup_consul_bearer_token_file = %[1]q`, jwt)
	reviewer := s.WriteFile("reviewer.jwt", s.issuer.Sign(cluster.Machine()))
	plans := []fleetPlan{
		s.plan("jwt", atVault+fmt.Sprintf("vault_jwt_file = %q", jwt), byKeys...),
		s.plan("kubernetes", atVault+fmt.Sprintf("vault_jwt_file = %q", jwt), byReview...),
		s.plan("cert", atVault+fmt.Sprintf("vault_cert_file = %q\nvault_key_file = %[1]q", pem),
			"-login-ca-file", s.ca.File),
	}
	if s.Version.AtLeast("1.8") {
		plans = append(plans, s.plan("machines", atConsul, byKeys...))
	}
	return append(plans, s.plan("pods", atConsul, append(byReview, "-kubernetes-reviewer-file", reviewer)...))
}

// wantOwnLoginOnly has client-1 log in as itself, and then with what client-2 has.
func (s *twoNodes) wantOwnLoginOnly(t *testing.T, p fleetPlan) {
	t.Helper()
	s.diagnose(t, p).wantJustEnoughRights(t)
	others := strings.NewReplacer("{node}.jwt", "client-2.jwt", "{node}.pem", "client-2.pem").Replace(s.ReadFile(p.file))
	p.file = s.WriteFile(p.name+"/other.hcl", others)
	if d := s.diagnose(t, p); d.Code != 3 {
		t.Errorf("with the other node's identity, doctor finds %+v", d.Findings)
	} else {
		d.wantNoOK(t, "cleanup-token")
	}
}

// appRoleLogin logs in with what setup wrote for a node of the guidePlan.
func (s *twoNodes) appRoleLogin(node string) cluster.Client {
	read := func(name string) string { return strings.TrimSpace(s.ReadFile(s.Path("guide", "out", node, name))) }
	var answer struct {
		Auth struct {
			Token string `json:"client_token"`
		}
	}
	credentials := object{"role_id": read("role-id"), "secret_id": s.Secret("a secret ID", read("secret-id"))}
	s.vault.As("").Must(http.MethodPost, "/v1/auth/machines/login", credentials, &answer)
	return s.vault.As(s.Secret("a Vault token", answer.Auth.Token))
}

type leasedToken struct {
	Lease string `json:"lease_id"`
	Data  struct{ Token string }
}

func wasDenied(err error) bool {
	status, ok := errors.AsType[*cluster.StatusError](err)
	return ok && strings.Contains(strings.ToLower(status.Body), "permission denied")
}

// wantConfined tries each token of client-1, from the guidePlan, on what belongs to client-2.
func (s *twoNodes) wantConfined(t *testing.T) {
	login, other := s.appRoleLogin("client-1"), s.Clients[1]
	own := map[string]leasedToken{}
	for _, role := range []string{"cleanup-client-1", "agent-client-1", "registration", "svc-db"} {
		var token leasedToken
		login.Get("/v1/fleet/creds/"+role, &token)
		own[role] = token
	}
	other.RegisterPassing(cluster.Token{Secret: s.Root}, "web-1")
	other.WaitServices("web-1")

	// write returns the outcome of each write to what a node has.
	write := func(token string, a *cluster.Agent) map[string]error {
		server := s.Server().As(token)
		put := func(c cluster.Client, path string, body object) error { return c.Do(http.MethodPut, path, body, nil) }
		node := object{"Node": a.Node, "Address": a.Host, "NodeMeta": object{"k": "v"}}
		check := object{"Node": a.Node, "SkipNodeUpdate": true, "Check": object{"CheckID": "disk", "Name": "disk"}}
		return map[string]error{
			"node":    put(server, "/v1/catalog/register", node),
			"check":   put(server, "/v1/catalog/register", check),
			"summary": put(server, "/v1/kv/regkeep/fleet/"+a.Node, nil),
			"session": put(server, "/v1/session/create", object{"Node": a.Node}),
			"slot":    put(a.As(token), "/v1/agent/token/replication", object{"Token": ""}),
		}
	}
	for role, token := range own {
		outcomes := write(token.Data.Token, other)
		outcomes["removal"] = s.Server().As(token.Data.Token).
			Do(http.MethodPut, "/v1/catalog/deregister", object{"Node": other.Node}, nil)
		for what, err := range outcomes {
			if !wasDenied(err) {
				t.Errorf("the other node's %s, under the token of %s: %v", what, role, err)
			}
		}
	}
	for what, err := range write(own["cleanup-client-1"].Data.Token, s.Agent) {
		if err != nil {
			t.Errorf("its own %s: %v", what, err)
		}
	}
	s.Server().Put("/v1/catalog/deregister", object{"Node": s.Agent.Node, "CheckID": "disk"})

	// Consul's rules for services name no node, so the one token that registers web can write it on any.
	for role, token := range own {
		row := object{"Node": other.Node, "SkipNodeUpdate": true, "Service": object{"ID": "web-2", "Service": "web"}}
		err := s.Server().As(token.Data.Token).Do(http.MethodPut, "/v1/catalog/register", row, nil)
		if wasDenied(err) == (role == "registration") {
			t.Errorf("a service's row on the other node, under the token of %s: %v", role, err)
		}
	}

	othersLogin := s.appRoleLogin("client-2")
	for _, role := range []string{"cleanup", "agent"} {
		var theirs leasedToken
		othersLogin.Get("/v1/fleet/creds/"+role+"-client-2", &theirs)
		ownPath, byID := "/v1/sys/leases/revoke/"+own[role+"-client-1"].Lease, object{"lease_id": theirs.Lease}
		for what, err := range map[string]error{
			"a new token":        login.Do(http.MethodGet, "/v1/fleet/creds/"+role+"-client-2", nil, nil),
			"revoking by path":   login.Do(http.MethodPut, "/v1/sys/leases/revoke/"+theirs.Lease, nil, nil),
			"revoking by ID":     login.Do(http.MethodPut, "/v1/sys/leases/revoke", byID, nil),
			"under its own path": login.Do(http.MethodPut, ownPath, byID, nil),
		} {
			if !wasDenied(err) {
				t.Errorf("the other node's %s role, %s: %v", role, what, err)
			}
		}
		login.Put(ownPath, nil)
	}
}
