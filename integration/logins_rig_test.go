package integration

import (
	"fmt"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

const loginsPage = "logins.md"

// loginSite is a node that is set up by a recipe of logins.md.
type loginSite struct {
	*manualReader
	issuer *cluster.Issuer
	ca     *cluster.CA
	// vaultTLS is Vault's https address.
	vaultTLS string
	settings string
	daemon   *cluster.Daemon
	// bearerFile has the machine's JWT.
	bearerFile string
}

func newLoginSite(t *testing.T, withVault bool) *loginSite {
	t.Helper()
	c := cluster.Start(t, cluster.Options{})
	s := &loginSite{issuer: c.StartIssuer(), ca: c.NewCA()}
	vault := &cluster.Vault{}
	if withVault {
		vault, s.vaultTLS = c.StartVaultWithTLS(s.ca)
	}
	s.manualReader = newManualReader(t, c, c.Agent, vault)
	s.bearerFile = s.path("/run/identity/jwt")
	s.WriteFile(s.path("/etc/kubernetes/ca.crt"), s.ReadFile(s.issuer.KubernetesCA))
	s.WriteFile(s.path("/etc/kubernetes/reviewer.jwt"), s.issuer.Sign(cluster.Machine()))
	s.WriteFile(s.path("/etc/pki/machines-ca.pem"), s.ReadFile(s.ca.File))
	s.WriteFile(s.path("/var/lib/regkeep/consul-token"), "")
	s.follow("permissions.md", "Policies for a fleet")
	if withVault {
		s.follow("permissions.md", "Roles and policy")
		s.settings = s.block("Vault", "hcl", 0)
	}
	return s
}

func (s *loginSite) block(heading, language string, index int) string {
	s.t.Helper()
	return strings.NewReplacer("https://issuer.example.com/keys", s.issuer.KeysURL, "https://kubernetes.example.com:6443", s.issuer.KubernetesURL).
		Replace(manualBlocks(s.t, loginsPage, heading, language)[index])
}

// followRecipe runs a recipe's commands and takes its settings, with each old text replaced by a new one.
func (s *loginSite) followRecipe(heading string, oldNew ...string) {
	s.t.Helper()
	s.run(strings.NewReplacer(oldNew...).Replace(s.block(heading, "sh", 0)), s.admin...)
	s.settings += s.block(heading, "hcl", 0)
	if file := regexp.MustCompile(`consul_bearer_token_file += "(.*)"`).FindStringSubmatch(s.settings); file != nil {
		s.bearerFile = s.path(file[1])
	}
	s.sign(cluster.Machine())
}

// followWholeConsulRecipe takes the one with a JWT where Consul has that method.
func (s *loginSite) followWholeConsulRecipe() {
	s.t.Helper()
	if s.Version.AtLeast("1.8") {
		s.followRecipe("Consul with a JWT")
	} else {
		s.followRecipe("Consul on Kubernetes", "-max-token-ttl 1h", "")
	}
}

// followConsulRecipe is for tests that count or intercept logins.
func (s *loginSite) followConsulRecipe() {
	s.t.Helper()
	s.followWholeConsulRecipe()
	s.useOneLogin()
}

// useOneLogin has a recipe's registration token serve as the cleanup token too.
func (s *loginSite) useOneLogin() {
	s.t.Helper()
	var role struct{ ID string }
	s.Server().Get("/v1/acl/role/name/regkeep", &role)
	policies := []object{{"Name": "regkeep"}, {"Name": "regkeep-cleanup"}}
	s.Server().Put("/v1/acl/role/"+role.ID, object{"Name": "regkeep", "Policies": policies})
	s.settings = regexp.MustCompile(`(?m)^cleanup_consul_.*\n`).ReplaceAllString(s.settings, "")
}

func (s *loginSite) sign(id cluster.Identity) (jwt string) {
	jwt = s.issuer.Sign(id)
	s.WriteFile(s.bearerFile, jwt+"\n")
	return jwt
}

// issueCertificate writes the certificate before its key, as a tool with two files must.
func (s *loginSite) issueCertificate() {
	pair := s.ca.IssueClient()
	s.WriteFile(s.path("/etc/pki/machine.pem"), s.ReadFile(pair.CertFile))
	s.WriteFile(s.path("/etc/pki/machine-key.pem"), s.ReadFile(pair.KeyFile))
}

func (s *loginSite) useTLS() {
	s.settings = strings.Replace(s.settings, "https://vault.example.com:8200", s.vaultTLS, 1) + fmt.Sprintf("vault_ca_file = %q\n", s.ca.File)
}

// startVaultProxy needs the JWT recipe's role.
func (s *loginSite) startVaultProxy(extra string) {
	s.t.Helper()
	if err := os.MkdirAll(s.path("/run/vault-proxy"), 0o700); err != nil {
		s.t.Fatal(err)
	}
	s.vault.StartProxy(s.substitutions.Replace(s.block("Vault Proxy", "hcl", 0)) + extra)
	s.settings = regexp.MustCompile(`vault_addr .*`).ReplaceAllString(s.block("Vault", "hcl", 0), "") + s.block("Vault Proxy", "hcl", 1)
}

// wrap puts a new wrapped secret ID of the recipe's role in its file.
func (s *loginSite) wrap(parameters string) (wrapping string) {
	s.t.Helper()
	return s.wrapAnswer("write -f -wrap-ttl=10m -field=wrapping_token auth/approle/role/regkeep-client-1/secret-id " + parameters)
}

func (s *loginSite) wrapAnswer(command string) (wrapping string) {
	s.t.Helper()
	s.run("vault "+command+" >/etc/regkeep/next && mv /etc/regkeep/next /etc/regkeep/secret-id", s.admin...)
	return s.ReadToken(s.path("/etc/regkeep/secret-id")).Secret
}

func (s *loginSite) flags() []string {
	return []string{"-config", s.WriteFile(s.path("/etc/regkeep/regkeep.hcl"), s.substitutions.Replace(s.settings)), "-token-sink", s.path("/var/lib/regkeep/consul-token")}
}

// launch starts the daemon without waiting for it.
func (s *loginSite) launch(flags ...string) *cluster.Daemon {
	s.t.Helper()
	s.daemon = s.Agent.NewDaemon(slices.Concat(s.flags(), []string{"-overlap", "0s"}, flags)...)
	s.daemon.StateDir = s.path("/var/lib/regkeep")
	s.daemon.Start()
	return s.daemon
}

// startWithService starts the daemon, and registers the service "web" under its token.
func (s *loginSite) startWithService(flags ...string) *cluster.Daemon {
	s.t.Helper()
	d := s.launch(flags...)
	d.WaitHealthy()
	cluster.Eventually(s.t, "a service is registered under the sink's token", func() error {
		return s.Agent.As(s.sinkToken(d).Secret).Do(http.MethodPut, "/v1/agent/service/register", withCheck("web", "web"), nil)
	})
	return d
}

func (s *loginSite) flap() { s.t.Helper(); (&namedNode{Cluster: s.Cluster, t: s.t}).flap("web") }

// outlive waits until the service has left its token and that is dead, with health following throughout.
func (s *loginSite) outlive(begin func()) {
	s.t.Helper()
	old := s.Agent.Stored()["service/web"].Token
	begin()
	for start := time.Now(); ; <-time.After(200 * time.Millisecond) {
		s.flap()
		dead := !s.Alive(old)
		switch stayed := s.Agent.Stored()["service/web"].Token == old; {
		case dead && stayed:
			s.t.Fatal("the token died under the service")
		case dead:
			return
		case time.Since(start) > 2*cluster.Patience:
			s.t.Fatal("the token was not replaced")
		}
	}
}

func (s *loginSite) doctor(flags ...string) diagnosis {
	s.t.Helper()
	return diagnose(s.t, s.Cluster, slices.Concat(s.flags(), []string{"-state-dir", s.path("/var/lib/regkeep"), "-consul-data-dir", s.Agent.DataDir}, flags))
}

// waitLogins waits until Consul has no more than so many tokens from its auth methods.
func (s *loginSite) waitLogins(most int) {
	s.t.Helper()
	cluster.Eventually(s.t, "the old tokens are logged out", func() error {
		var all []struct{ Description string }
		s.Server().Get("/v1/acl/tokens", &all)
		all = slices.DeleteFunc(all, func(token struct{ Description string }) bool {
			return !strings.Contains(token.Description, `"requested_by":"regkeep"`)
		})
		if len(all) > most {
			return fmt.Errorf("Consul has %v, want %d", all, most)
		}
		return nil
	})
}

// waitSays waits until a problem with the code has all the phrases.
func waitSays(d *cluster.Daemon, code string, phrases ...string) {
	d.WaitStatus(fmt.Sprint("status says ", phrases), func(s cluster.Status) bool {
		return s.Code == 3 && !slices.ContainsFunc(phrases, func(phrase string) bool { return !strings.Contains(problemText(s, code), phrase) })
	})
}
