package integration

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

const loginPath, logoutPath = "/v1/acl/login", "/v1/acl/logout"

func TestConsulLoginRotatesAndLogsOut(t *testing.T) {
	t.Parallel()
	s := newLoginSite(t, false)
	s.followRecipe("Consul on Kubernetes", "-max-token-ttl 1h", "")
	s.useOneLogin()
	s.doctor().want(t, "warning", "consul-login", "without an expiry")
	s.waitLogins(0)
	d := s.startWithService("-rotate-every", "2s")

	s.outlive(func() {})
	jwt := s.sign(cluster.Machine())
	s.outlive(func() {})
	s.outlive(func() {})

	if logins := d.Consul.Requests(loginPath); !strings.Contains(logins[len(logins)-1].Body, jwt) {
		t.Error("the last login was not with the new JWT")
	}
	t.Log("the source changes to a file, and the last login is logged out")
	s.settings = fmt.Sprintf("token_file = %q", s.WriteFile("token", s.Mint(cluster.NodeChecksPolicy(s.Agent.Node)).Secret))
	s.flags()
	s.outlive(func() { d.Signal(syscall.SIGHUP) })
	s.waitLogins(0)
}

func TestManualConsulLoginHandsOnNoRightToDelete(t *testing.T) {
	t.Parallel()
	s := newLoginSite(t, false)
	s.followWholeConsulRecipe()
	d := s.startWithService()

	row := object{"Node": s.Agent.Node, "ServiceID": "absent"}
	if s.Server().As(s.sinkToken(d).Secret).Do(http.MethodPut, "/v1/catalog/deregister", row, nil) == nil {
		t.Error("the token in the sink has the cleanup token's rights")
	}
	s.doctor().wantCode(t, 0)
}

// killAt has the next matching request kill the daemon, and starts it again.
func killAt(t *testing.T, d *cluster.Daemon, hook func(string, func(cluster.Request)), proxy *cluster.Proxy, path string, cause func()) {
	t.Helper()
	running := d.Command
	hook(path, func(cluster.Request) { running.Signal(syscall.SIGKILL) })
	cause()
	running.Wait()
	proxy.Heal()
	d.Start()
	d.WaitHealthy()
}

func TestConsulLoginLeaksOnlyALostAnswer(t *testing.T) {
	t.Parallel()
	s := newLoginSite(t, false)
	s.followConsulRecipe()
	d := s.startWithService()
	for range 20 {
		d.Rotate()
	}
	s.waitLogins(1)

	// The daemon also asks about old tokens, at any time. A kill at such a
	// question could fall into the login and lose its answer.
	insteadForANewToken := func(path string, hook func(cluster.Request)) {
		earlier := d.Consul.Requests("")
		d.Consul.Instead(path, func(r cluster.Request) {
			sameToken := func(e cluster.Request) bool { return e.Header.Get("X-Consul-Token") == r.Header.Get("X-Consul-Token") }
			if !slices.ContainsFunc(earlier, sameToken) {
				hook(r)
			}
		})
	}
	for _, step := range []struct {
		hook func(string, func(cluster.Request))
		path string
		most int
	}{
		{d.Consul.Instead, loginPath, 1},
		{d.Consul.Instead, "/v1/agent/service/register", 1},
		{d.Consul.After, "/v1/agent/service/register", 1},
		{d.Consul.Instead, logoutPath, 1},
		{d.Consul.After, logoutPath, 1},
		{insteadForANewToken, "/v1/acl/token/self", 1},
		{d.Consul.After, loginPath, 2},
	} {
		killAt(t, d, step.hook, d.Consul, step.path, func() { d.Run("rotate") })
		s.flap()
		s.waitLogins(step.most)
	}
}

func TestARefusedConsulLoginIsNamedAndHeldBack(t *testing.T) {
	t.Parallel()
	s := newLoginSite(t, false)
	s.followConsulRecipe()
	expired, stranger, misdirected := cluster.Machine(), cluster.Machine(), cluster.Machine()
	expired.Expires, stranger.Name, stranger.Subject, misdirected.Audience = time.Now().Add(-time.Hour), "other", "other", "vault.io"
	causes := map[string]cluster.Identity{"expired at": expired, "no binding rule": stranger}
	if s.Version.AtLeast("1.8") { // the method kubernetes has no audience
		causes[`wrong audience, "vault.io"`] = misdirected
	}
	s.doctor("-consul-login-method", "absent").want(t, "problem", "registration-token", "no such auth method")
	s.WriteFile(s.bearerFile, s.Secret("not a JWT", cluster.UUID()))
	s.doctor().want(t, "problem", "registration-token", "does not hold a signed JWT")
	d := s.launch()
	waitSays(d, "consul-login", "does not hold a signed JWT")

	for cause, identity := range causes {
		jwt := s.sign(identity)
		waitSays(d, "consul-login", cause)
		d.Kill()
		d.Start()
		waitSays(d, "consul-login", cause)
		s.doctor().want(t, "problem", "registration-token", cause)
		wantSentOnce(t, d.Consul.Requests(loginPath), jwt)
	}

	s.sign(cluster.Machine())
	d.WaitHealthy()
	s.doctor("-agent-slots", "agent", "-agent-tokens-file", s.Path("tokens.json")).want(t, "problem", "cold-start", "login through this agent")
}

// wantSentOnce allows for the first wait, of 15 s or more, to have passed on a slow machine.
func wantSentOnce(t *testing.T, requests []cluster.Request, credential string) {
	t.Helper()
	var last time.Time
	for _, request := range requests {
		if !strings.Contains(request.Body, credential) {
			continue
		}
		if gap := request.Time.Sub(last); gap < 15*time.Second {
			t.Errorf("a refused credential was sent again after %s", gap)
		}
		last = request.Time
	}
	if last.IsZero() {
		t.Error("the credential was never sent")
	}
}
