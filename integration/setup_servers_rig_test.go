package integration

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"regkeep/integration/cluster"
)

// ownTokens gives each node two roles of its own, beside one that all share.
const ownTokens = `
fleet_prefix = "regkeep/fleet"
token "cleanup"      { vault_creds = "consul/creds/cleanup-{node}" }
token "registration" { vault_creds = "consul/creds/registration" }
token "agent" {
  vault_creds = "consul/creds/agent-{node}"
  agent_slots = ["agent"]
}
`

// serversSite is where an administrator runs regkeep setup servers. Vault has no engine and no login method.
type serversSite struct {
	*cluster.Cluster
	t     testing.TB
	vault *cluster.Vault
	// The command reaches the servers through these.
	toConsul, toVault       *cluster.Proxy
	consulToken, vaultToken string
	config                  string
}

func newServersSite(t testing.TB) *serversSite {
	t.Helper()
	c := cluster.Start(t, cluster.Options{})
	return serversSiteOf(t, c, c.StartVault())
}

func serversSiteOf(t testing.TB, c *cluster.Cluster, vault *cluster.Vault) *serversSite {
	t.Helper()
	vault.Must(http.MethodDelete, "/v1/sys/mounts/consul", nil, nil)
	vault.Must(http.MethodDelete, "/v1/sys/auth/approle", nil, nil)
	s := &serversSite{
		Cluster: c, t: t, vault: vault, toConsul: c.StartProxy(c.Server().URL), toVault: c.StartProxy(vault.URL),
		consulToken: c.Root, vaultToken: vault.Credential(),
	}
	s.configure(s.appRole() + ownTokens)
	return s
}

// appRole has each node read its credentials where -out creds writes them.
func (s *serversSite) appRole() string {
	return fmt.Sprintf("vault_addr = %q\nvault_role_id_file = %q\nvault_secret_id_file = %q\n",
		s.vault.URL, s.Path("creds/{node}/role-id"), s.Path("creds/{node}/secret-id"))
}

func (s *serversSite) configure(settings string) { s.config = s.WriteFile("fleet.hcl", settings) }

func (s *serversSite) env(consul, vault string) []string {
	return []string{
		"CONSUL_HTTP_ADDR=" + consul, "CONSUL_HTTP_TOKEN=" + s.consulToken,
		"VAULT_ADDR=" + vault, "VAULT_TOKEN=" + s.vaultToken,
	}
}

func (s *serversSite) arguments(flags ...string) []string {
	return append([]string{"setup", "servers", "-config", s.config, "-engine-consul-addr", s.Server().URL}, flags...)
}

func (s *serversSite) start(flags ...string) *cluster.Command {
	s.t.Helper()
	return s.StartRegkeep(s.env(s.toConsul.URL, s.toVault.URL), s.arguments(flags...)...)
}

type plannedChange struct{ Action, Kind, Name, Detail string }

// serversPlan is what -json prints.
type serversPlan struct {
	cluster.Result
	Changed bool
	Changes []plannedChange
	Notes   []string
}

// run expects the exit code.
func (s *serversSite) run(code int, flags ...string) serversPlan {
	s.t.Helper()
	plan := serversPlan{Result: s.start(append([]string{"-json"}, flags...)...).Result()}
	if err := json.Unmarshal([]byte(plan.Stdout), &plan); err != nil || plan.Code != code {
		s.t.Fatalf("setup servers %q: want exit code %d, got %s", flags, code, plan.Result)
	}
	credentials, _ := filepath.Glob(s.Path("*/*/secret-id")) // The pattern is well formed.
	tokens, _ := filepath.Glob(s.Path("*/*/*.token"))
	for _, path := range append(credentials, tokens...) {
		s.ReadToken(path) // so that the output is searched for it
	}
	return plan
}

// want expects one change for each pattern, such as "create vault-role consul/roles/*", and no other.
func (p serversPlan) want(t testing.TB, patterns ...string) {
	t.Helper()
	var lines []string
	for _, c := range p.Changes {
		lines = append(lines, c.Action+" "+c.Kind+" "+c.Name)
	}
	left := slices.Clone(lines)
	for _, pattern := range patterns {
		start, end, _ := strings.Cut(pattern, "*")
		i := slices.IndexFunc(left, func(line string) bool {
			fits := start != pattern && strings.HasPrefix(line, start) && strings.HasSuffix(line, end)
			return fits || line == pattern
		})
		if i < 0 {
			t.Fatalf("want %q among the changes:\n%s\n%q", pattern, strings.Join(lines, "\n"), p.Notes)
		}
		left = slices.Delete(left, i, i+1)
	}
	if len(left) > 0 {
		t.Fatalf("these changes were not expected:\n%s\n%+v", strings.Join(left, "\n"), p.Changes)
	}
}

// isSetupWrite leaves out the questions that the servers take only as a POST.
func isSetupWrite(r cluster.Request) bool {
	asks := strings.HasSuffix(r.Path, "/lookup") || r.Path == "/v1/sys/capabilities-self" ||
		r.Path == "/v1/internal/acl/authorize"
	return r.Method != http.MethodGet && !asks
}

func (s *serversSite) writes() []cluster.Request {
	all := slices.Concat(s.toConsul.Requests(""), s.toVault.Requests(""))
	return slices.DeleteFunc(all, func(r cluster.Request) bool { return !isSetupWrite(r) })
}

// writesNothing expects that of the runs in do.
func (s *serversSite) writesNothing(do func()) {
	s.t.Helper()
	before := len(s.writes())
	do()
	if after := s.writes(); len(after) != before {
		s.t.Errorf("%d writes were sent", len(after)-before)
	}
}

func (s *serversSite) listVault(path string) []string {
	s.t.Helper()
	var answer struct{ Data struct{ Keys []string } }
	err := s.vault.Do(http.MethodGet, "/v1/"+path+"?list=true", nil, &answer)
	if err != nil && !strings.Contains(err.Error(), "status 404") {
		s.t.Fatal(err)
	}
	return answer.Data.Keys
}

// inventory names all that the servers have, with one line for each token and each secret ID.
func (s *serversSite) inventory() (lines []string) {
	s.t.Helper()
	for _, kind := range []string{"policies", "roles", "tokens", "auth-methods", "binding-rules"} {
		var list []struct{ Name, Description string }
		s.Server().Get("/v1/acl/"+kind, &list)
		for _, o := range list {
			lines = append(lines, "Consul's "+kind+": "+o.Name+" "+o.Description)
		}
	}
	for _, path := range []string{"sys/mounts", "sys/auth"} {
		var mounts struct{ Data map[string]struct{} }
		s.vault.Get("/v1/"+path, &mounts)
		for name := range mounts.Data {
			lines = append(lines, path+"/"+name)
		}
	}
	for _, path := range []string{"consul/roles", "sys/policies/acl", "auth/approle/role"} {
		for _, name := range s.listVault(path) {
			lines = append(lines, path+"/"+name)
		}
	}
	for _, role := range s.listVault("auth/approle/role") {
		for range s.listVault("auth/approle/role/" + role + "/secret-id") {
			lines = append(lines, "a secret ID of "+role)
		}
	}
	slices.Sort(lines)
	return lines
}

func (s *serversSite) wantInventory(want []string) {
	s.t.Helper()
	if got := s.inventory(); !slices.Equal(got, want) {
		s.t.Fatalf("the servers have:\n%s\nwant:\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

// logIn returns Vault as a node sees it, with the credentials in its folder.
func (s *serversSite) logIn(node string) cluster.Client {
	s.t.Helper()
	var answer struct {
		Auth struct {
			Token string `json:"client_token"`
		}
	}
	s.vault.As("").Must(http.MethodPost, "/v1/auth/approle/login", object{
		"role_id":   s.ReadFile(s.Path("creds", node, "role-id")),
		"secret_id": s.ReadFile(s.Path("creds", node, "secret-id")),
	}, &answer)
	return s.vault.As(s.Secret("a Vault token", answer.Auth.Token))
}

func (s *serversSite) vaultTokenWith(policy string) string {
	s.t.Helper()
	var made struct {
		Auth struct {
			Token string `json:"client_token"`
		}
	}
	s.vault.Must(http.MethodPost, "/v1/auth/token/create", object{"policies": []string{policy}}, &made)
	return s.Secret("a Vault token", made.Auth.Token)
}

func (s *serversSite) lease(login cluster.Client, role string) (token cluster.Token, id string) {
	s.t.Helper()
	var answer struct {
		ID   string `json:"lease_id"`
		Data struct{ Token string }
	}
	login.Get("/v1/consul/creds/"+role, &answer)
	return cluster.Token{Secret: s.Secret("a Consul token from Vault", answer.Data.Token)}, answer.ID
}

// startNode runs the daemon of client-1 on the settings in its folder, and expects doctor to find nothing.
func (s *serversSite) startNode() *cluster.Daemon {
	s.t.Helper()
	settings := s.ReadFile(s.Path("creds/client-1/regkeep.hcl")) + "\nnode_name = \"client-1\"\n"
	config := s.WriteFile("node.hcl", settings)
	d := s.Agent.StartDaemon("-config", config)
	d.WaitHealthy()
	found := diagnose(s.t, s.Cluster, []string{
		"-config", config, "-state-dir", d.StateDir, "-consul-data-dir", s.Agent.DataDir,
	})
	isAboutRights := func(f finding) bool { return f.Level != "ok" && strings.Contains(f.Check, "permission") }
	if found.Code != 0 || slices.ContainsFunc(found.Findings, isAboutRights) {
		s.t.Errorf("doctor exited with %d: %+v", found.Code, found.Findings)
	}
	return d
}

// killAfterWrite kills a run when a server has carried out its nth write, whose answer is lost. It returns
// that write, or false if the run made fewer. The writes go one at a time, so that none lands later.
func (s *serversSite) killAfterWrite(n int, flags ...string) (last cluster.Request, killed bool) {
	s.t.Helper()
	var mu sync.Mutex
	var command *cluster.Command
	hook := func(r cluster.Request, pass func()) bool {
		mu.Lock()
		defer mu.Unlock()
		if killed {
			return false
		}
		pass()
		if isSetupWrite(r) {
			n--
		}
		if n == 0 {
			command.Kill()
			last, killed = r, true
		}
		return !killed
	}
	s.toConsul.Around(hook)
	s.toVault.Around(hook)
	defer s.toConsul.Heal()
	defer s.toVault.Heal()
	mu.Lock()
	command = s.start(flags...)
	mu.Unlock()
	result := command.Result()
	mu.Lock()
	defer mu.Unlock()
	if !killed && result.Code != 0 {
		s.t.Fatalf("setup servers %q: %s", flags, result)
	}
	return last, killed
}

// survivesKills kills -apply and -remove after each of the writes that are chosen, counted from the last.
// The next run must leave just what a run that is not killed does.
func (s *serversSite) survivesKills(chosen func(fromLast int) bool) {
	s.t.Helper()
	apply := []string{"-node", "client-1", "-out", "creds", "-apply"}
	remove := append([]string{"-remove"}, apply...)
	empty, start := s.inventory(), len(s.writes())
	s.run(0, apply...)
	whole, made := s.inventory(), len(s.writes())-start
	files := s.filesIn("creds/client-1")
	s.run(0, remove...)
	s.wantInventory(empty)
	for n := 1; n <= made; n++ {
		if !chosen(made - n) {
			continue
		}
		write, killed := s.killAfterWrite(n, apply...)
		if !killed {
			s.t.Fatalf("the run made fewer than %d writes", n)
		}
		s.t.Logf("killed after write %d of %d, %s %s", n, made, write.Method, write.Path)
		s.run(0, apply...)
		s.wantInventory(whole)
		if got := s.filesIn("creds/client-1"); !slices.Equal(got, files) {
			s.t.Fatalf("the folder has %q, want %q", got, files)
		}
		s.run(0, apply[:4]...).want(s.t)
		_, lease := s.lease(s.logIn("client-1"), "cleanup-client-1")
		s.vault.RevokeLease(lease)

		s.killAfterWrite(n, remove...)
		s.run(0, remove...)
		s.wantInventory(empty)
	}
}

// filesIn gives each file's name and mode.
func (s *serversSite) filesIn(dir string) (files []string) {
	s.t.Helper()
	err := fs.WalkDir(os.DirFS(s.Path(dir)), ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		info, err := entry.Info()
		if err == nil {
			files = append(files, fmt.Sprintf("%s %o", path, info.Mode().Perm()))
		}
		return err
	})
	if err != nil {
		s.t.Fatal(err)
	}
	return files
}

// withTokenFile has setup make a token that lasts, too.
func (s *serversSite) withTokenFile() string {
	return s.appRole() + ownTokens +
		fmt.Sprintf("token \"team\" {\ntoken_file = %q\nservices = [\"team\"]\n}\n", s.Path("creds/{node}/team.token"))
}
