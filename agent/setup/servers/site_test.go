package servers

import (
	"cmp"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"regkeep/agent/config"
	"regkeep/agent/setup"
)

const (
	appRoleLogin = `
vault_role_id_file   = "/etc/regkeep/role-id"
vault_secret_id_file = "/etc/regkeep/secret-id"
token "cleanup" { vault_creds = "consul/creds/cleanup-{node}" }
`
	withSharedRole = appRoleLogin + `token "registration" { vault_creds = "consul/creds/registration" }`
	withOwnRoles   = appRoleLogin + `token "registration" { vault_creds = "consul/creds/registration-{node}" }`
)

// site stands in for both servers through whole runs. It keeps each body that it is sent, by its path.
type site struct {
	t        *testing.T
	settings string

	mu      sync.Mutex
	stored  map[string]string
	writes  int
	leases  int
	refuses string // a path that cannot be written
	agent   string // more fields of what the agent says of itself, each with its comma
}

func newSite(t *testing.T, settings string) *site {
	return &site{t: t, settings: settings, stored: map[string]string{}}
}

// of completes a run for the nodes.
func (s *site) of(run Setup, nodes ...string) Setup {
	s.t.Helper()
	env := map[string]string{
		"CONSUL_HTTP_ADDR": "http://consul.test:8500", "CONSUL_HTTP_TOKEN": "consul-admin",
		"VAULT_ADDR": "http://vault.test:8200", "VAULT_TOKEN": "vault-admin",
	}
	file := filepath.Join(s.t.TempDir(), "regkeep.hcl")
	writeErr := os.WriteFile(file, []byte(s.settings), 0o600)
	fleet, fleetErr := config.Describe(file)
	admin, err := config.Bind(new(flag.FlagSet), config.Admin).Load(func(name string) string { return env[name] })
	if err := cmp.Or(writeErr, fleetErr, err); err != nil {
		s.t.Fatal(err)
	}
	run.Fleet, run.Admin, run.Network.StandIn, run.Nodes = fleet, admin, s, nodes
	return run
}

func (s *site) run(run Setup, nodes ...string) setup.Plan {
	s.t.Helper()
	plan, err := s.of(run, nodes...).Run(s.t.Context())
	if err != nil {
		s.t.Fatal(err)
	}
	return plan
}

// wantPlan expects each phrase in a plan's lines or notes.
func wantPlan(t *testing.T, plan setup.Plan, phrases ...string) {
	t.Helper()
	lines := slices.Clone(plan.Notes)
	for _, c := range plan.Changes {
		lines = append(lines, strings.Join([]string{string(c.Action), c.Kind, c.Name, c.Detail}, " "))
	}
	text := strings.Join(lines, "\n")
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			t.Errorf("want %q in:\n%s", phrase, text)
		}
	}
}

func (s *site) RoundTrip(r *http.Request) (*http.Response, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	at, w := strings.TrimPrefix(r.URL.Path, "/v1/"), httptest.NewRecorder()
	var status int
	var answer string
	switch {
	case at == "sys/capabilities-self", at == "internal/acl/authorize", at == s.refuses && r.Method == http.MethodPut:
		status = http.StatusForbidden
	case r.URL.RawQuery == listQuery:
		status, answer = http.StatusOK, `{"data": {"keys": `+string(encode(s.under(at)))+`}}`
	case r.Method == http.MethodGet:
		status, answer = s.get(at)
	case path.Base(at) == "lookup":
		status, answer = http.StatusOK, `{"data": {}}`
	case r.Method == http.MethodDelete:
		delete(s.stored, at)
		status = http.StatusOK
	default:
		body, _ := io.ReadAll(r.Body)
		status, answer = http.StatusOK, s.put(at, string(body))
	}
	w.WriteHeader(status)
	_, _ = io.WriteString(w, answer)
	return w.Result(), nil
}

func (s *site) under(folder string) (names []string) {
	for _, at := range slices.Sorted(maps.Keys(s.stored)) {
		if path.Dir(at) == folder {
			names = append(names, path.Base(at))
		}
	}
	return names
}

func (s *site) get(at string) (status int, answer string) {
	var items []string
	folder := map[string]string{"acl/policies": "acl/policy", "acl/tokens": "acl/token"}[at]
	switch body, exists := s.stored[at]; {
	case at == "agent/self":
		return http.StatusOK, `{"Config": {` + s.agent + `"Datacenter": "dc1", "Version": "1.16.4"}}`
	case at == "sys/mounts", at == "sys/auth":
		for _, name := range s.under(at) {
			items = append(items, fmt.Sprintf("%q: %s", name, s.stored[at+"/"+name]))
		}
		return http.StatusOK, `{"data": {` + strings.Join(items, ",") + `}}`
	case folder != "":
		for _, id := range s.under(folder) {
			items = append(items, s.stored[folder+"/"+id])
		}
		return http.StatusOK, "[" + strings.Join(items, ",") + "]"
	case strings.HasPrefix(at, "consul/creds/"):
		return s.mint()
	case path.Base(at) == "role-id":
		return http.StatusOK, `{"data": {"role_id": "the-role"}}`
	case strings.HasPrefix(at, "acl/"), strings.HasPrefix(at, "agent/"), at == "sys/seal-status":
		return http.StatusOK, body
	case exists:
		return http.StatusOK, `{"data": ` + body + `}`
	}
	return http.StatusNotFound, ""
}

// mint takes a token's ID for its secret, as put does.
func (s *site) mint() (status int, answer string) {
	var access accessBody
	_ = json.Unmarshal([]byte(s.stored["consul/config/access"]), &access)
	if access.Address != "consul.test:8500" || s.stored["acl/token/"+access.Token] == "" {
		return http.StatusBadRequest, `{"errors": ["connection refused"]}`
	}
	s.leases++
	return http.StatusOK, `{"lease_id": "consul/creds/any/1"}`
}

func (s *site) put(at, body string) (answer string) {
	s.writes++
	if at == "acl/policy" || at == "acl/token" || path.Base(at) == "secret-id" {
		at += fmt.Sprint("/id-", s.writes)
	}
	switch {
	case strings.HasPrefix(at, "acl/"):
		s.stored[at] = fmt.Sprintf(`{"ID": %[1]q, "AccessorID": %[1]q, "SecretID": %[1]q, %s`, path.Base(at), body[1:])
		return s.stored[at]
	case strings.HasPrefix(at, "sys/leases/revoke"):
		s.leases--
	default:
		s.stored[at] = body
	}
	return `{"data": {"secret_id": "the-secret"}}`
}
