package integration

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// shortLogins makes a recipe's logins last 12 s. The rest of each stays as written.
func shortLogins() []string { return []string{"24h", "12s", "1h", "12s"} }

func (s *loginSite) signAnew() { s.sign(cluster.Machine()) }

// The proxy logs in again only when a tenth of its token's life is left.
func (s *loginSite) followProxyRecipe(extra string) {
	s.t.Helper()
	s.followRecipe("Vault with a JWT", "24h", "20s", "1h", "20s")
	s.startVaultProxy(extra)
}

// outliveLogins follows a service through three tokens, with a change of the credential among them.
func (s *loginSite) outliveLogins(change func()) {
	d := s.startWithService()

	s.outlive(func() { d.Rotate() })
	s.outlive(change)
	s.outlive(func() { d.Rotate() })

	if logins := strings.Count(d.Stderr(), "logged in to Vault"); logins < 2 {
		s.t.Errorf("regkeep has logged in %d times", logins)
	}
	s.doctor().wantCode(s.t, 0)
	d.WaitHealthy()
}

func TestVaultLoginWithAJWT(t *testing.T) {
	t.Parallel()
	s := newLoginSite(t, true)
	s.followRecipe("Vault with a JWT", shortLogins()...)

	s.outliveLogins(s.signAnew)
}

func TestVaultLoginOnKubernetes(t *testing.T) {
	t.Parallel()
	s := newLoginSite(t, true)
	s.followRecipe("Vault on Kubernetes", shortLogins()...)

	s.outliveLogins(s.signAnew)
}

func TestVaultLoginThroughAProxy(t *testing.T) {
	t.Parallel()
	s := newLoginSite(t, true)
	s.followProxyRecipe("")

	s.outliveLogins(s.signAnew)
}

func TestVaultLoginThroughACachingProxy(t *testing.T) {
	t.Parallel()
	s := newLoginSite(t, true)
	s.followProxyRecipe("cache {}")

	s.outliveLogins(s.signAnew)
}

func TestVaultLoginWithACertificate(t *testing.T) {
	t.Parallel()
	s := newLoginSite(t, true)
	s.followRecipe("A certificate", shortLogins()...)
	s.useTLS()
	s.issueCertificate()

	s.outliveLogins(s.issueCertificate)
}

func TestVaultLoginWithAWrappedSecretID(t *testing.T) {
	t.Parallel()
	s := newLoginSite(t, true)
	s.followRecipe("A wrapped secret ID", shortLogins()...)

	s.outliveLogins(func() { s.wrap("") })
}

func TestANewCertificateLogsInAtOnce(t *testing.T) {
	t.Parallel()
	s := newLoginSite(t, true)
	s.followRecipe("A certificate")
	s.useTLS()
	s.issueCertificate()
	d := s.startWithService()
	d.Stop()
	d.Start()
	d.WaitHealthy()
	if strings.Contains(d.Stderr(), "logged in to Vault") {
		t.Error("a restart logged in again")
	}

	s.outlive(s.issueCertificate)

	s.ca = s.NewCA()
	s.issueCertificate()
	waitSays(d, "vault", "trusts the issuer")
	s.flap()
	s.doctor("-vault-auth-mount", "absent").want(t, "problem", "registration-token", "no auth method is mounted at auth/absent")
}

func TestVaultLoginLeaksNoLeaseInACrash(t *testing.T) {
	t.Parallel()
	s := newLoginSite(t, true)
	s.followRecipe("Vault with a JWT")
	vault := s.StartProxy(s.vault.URL)
	d := s.startWithService("-vault-addr", vault.URL)
	wantLeases := func(most int) {
		t.Helper()
		cluster.Eventually(t, "the old leases are gone", func() error {
			if leases := s.vault.Leases("regkeep"); len(leases) > most {
				return fmt.Errorf("there are %v", leases)
			}
			return nil
		})
	}
	for range 20 {
		d.Rotate("-name", "registration")
	}
	wantLeases(1)

	for _, path := range []string{"/v1/auth/jwt/login", "/v1/auth/token/lookup-self", "/v1/consul/creds/regkeep"} {
		killAt(t, d, vault.After, vault, path, func() {
			s.vault.Put("/v1/sys/leases/revoke-prefix/auth/jwt", nil)
			d.Run("rotate")
		})
		s.flap()
		wantLeases(1 + strings.Count(path, "creds"))
	}
}

func TestARefusedVaultLoginIsNamedAndHeldBack(t *testing.T) {
	t.Parallel()
	s := newLoginSite(t, true)
	s.run(s.block("Vault on Kubernetes", "sh", 0), s.admin...)
	s.followRecipe("Vault with a JWT")
	vault := s.StartProxy(s.vault.URL)
	expired, stranger, misdirected := cluster.Machine(), cluster.Machine(), cluster.Machine()
	expired.Expires, stranger.Name, stranger.Subject, misdirected.Audience = time.Now().Add(-time.Hour), "other", "other", "consul.io"
	s.doctor("-vault-auth-mount", "absent").want(t, "problem", "registration-token", "no auth method is mounted at auth/absent")
	d := s.launch("-vault-addr", vault.URL)
	d.WaitHealthy()

	for cause, identity := range map[string]cluster.Identity{"expired at": expired, "bounds admit": stranger, `wrong audience, "consul.io"`: misdirected} {
		jwt := s.sign(identity)
		s.vault.Put("/v1/sys/leases/revoke-prefix/auth/jwt", nil)
		d.Run("rotate")
		waitSays(d, "vault", cause)
		d.Kill()
		d.Start()
		waitSays(d, "vault", cause)
		for _, method := range []string{"jwt", "kubernetes"} {
			s.doctor("-vault-auth", method).want(t, "problem", "registration-token", cause)
		}
		wantSentOnce(t, vault.Requests("/v1/auth/jwt/login"), jwt)
	}

	s.sign(cluster.Machine())
	d.WaitHealthy()
}

func TestOnlyTheDaemonSpendsAWrappingToken(t *testing.T) {
	t.Parallel()
	s := newLoginSite(t, true)
	s.followRecipe("A wrapped secret ID")
	unspent := func(wrapping string) bool {
		return s.vault.Do(http.MethodPut, "/v1/sys/wrapping/lookup", object{"token": wrapping}, nil) == nil
	}
	cleanup := func(flags ...string) cluster.Result {
		return s.Regkeep(append([]string{"cleanup", "-config", s.flags()[1], "-consul-addr", s.Agent.URL, "-state-dir", s.path("/var/lib/regkeep")}, flags...)...)
	}
	wrapping := s.wrap("")
	s.doctor().want(t, "unknown", "not-checked", "-spend-credential")
	if result := cleanup(); result.Code != 1 || !unspent(wrapping) {
		t.Fatalf("cleanup, unasked: %s", result)
	}
	if result := cleanup("-spend-credential"); result.Code != 0 || unspent(wrapping) {
		t.Fatalf("cleanup, asked: %s", result)
	}
	s.doctor().want(t, "problem", "registration-token", "is spent")

	t.Log("the daemon logs in with a secret ID for one use, and unwraps the next at once")
	s.wrap("num_uses=1")
	d := s.startWithService()
	wrapping = s.wrap("num_uses=1")
	cluster.Eventually(t, "the daemon has kept the secret ID", func() error {
		if !strings.Contains(s.ReadFile(d.StateDir+"/unwrapped-secret-id.json"), cluster.Token{Secret: wrapping}.Fingerprint()) {
			return os.ErrNotExist
		}
		return nil
	})
	s.doctor().want(t, "unknown", "not-checked", "the daemon's Vault login is used")
	if result := cleanup(); result.Code != 0 || !s.Alive(s.sinkToken(d)) {
		t.Fatalf("cleanup beside the daemon: %s", result)
	}

	t.Log("a token from another path is not unwrapped, and the last secret ID serves after a restart")
	wrapping = s.wrapAnswer("write -wrap-ttl=10m -field=wrapping_token sys/wrapping/wrap secret_id=stolen")
	waitSays(d, "vault", `was made at "sys/wrapping/wrap"`)
	s.doctor().want(t, "problem", "registration-token", "was made at")
	d.Stop()
	s.vault.Put("/v1/sys/leases/revoke-prefix/auth/approle", nil)
	d.Start()
	d.WaitReady()
	s.flap()
	waitSays(d, "vault", "was made at")
	if !unspent(wrapping) {
		t.Error("it was unwrapped")
	}
	if err := os.Remove(s.path("/etc/regkeep/secret-id")); err != nil {
		t.Fatal(err)
	}
	d.WaitHealthy()
}

func TestDoctorLeavesANewSecretIDToTheDaemon(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	roleID, first := l.vault.NewAppRole(time.Hour, time.Hour, "web")
	login := l.appRoleLogin(roleID, first)
	token := l.start(login...)
	next := l.Secret("the next secret ID", cluster.UUID())
	l.WriteFile("secret-id", next)
	sent := func() bool {
		logins := l.vaultProxy.Requests("/v1/auth/approle/login")
		return strings.Contains(logins[len(logins)-1].Body, next)
	}

	if result := l.startBeside("doctor", l.daemon.StateDir, l.vaultProxy.URL, login).Result(); result.Code != 1 || sent() || !l.Alive(token) {
		t.Errorf("doctor, unasked: %s", result)
	}
	if result := l.startBeside("doctor", l.daemon.StateDir, l.vaultProxy.URL, append(login, "-spend-credential")).Result(); !sent() {
		t.Errorf("doctor, asked: %s", result)
	}
}
