package integration

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

func TestSurvivesABadTokenFile(t *testing.T) {
	t.Parallel()
	for _, tc := range []struct {
		name, problem string
		spoil         func(*node)
	}{
		{"empty", "token-file", func(n *node) { n.WriteFile(n.tokenFile, "\n") }},
		{"missing", "token-file", func(n *node) {
			if err := os.Remove(n.tokenFile); err != nil {
				n.t.Fatal(err)
			}
		}},
		{"unknown token", "token-invalid", func(n *node) {
			n.WriteFile(n.tokenFile, n.Secret("a token that Consul does not know", cluster.UUID()))
		}},
	} {
		t.Run(tc.name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t)
			n.Agent.RegisterPassing(n.token, "web-1")
			d := n.startDaemon()

			tc.spoil(n)

			status := d.WaitProblem(tc.problem)
			if got := status.Current("registration").Fingerprint; got != n.token.Fingerprint() {
				t.Errorf("the current token is %q, want the last good one, %s", got, n.token.Fingerprint())
			}
			if err := errors.Join(n.Agent.AllOn(n.token), none(d.Consul.Writes())); err != nil {
				t.Error(err)
			}
			n.rotate()
			d.WaitHealthy()
		})
	}
}

func TestTokenReplacedWhileRegkeepWasDown(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Agent.RegisterPassing(n.token, "web-1")
	d := n.startDaemon()
	d.Stop()
	n.Revoke(n.replaceToken())
	n.Agent.SetCheck("web-1-ttl", "critical")

	d.Start()

	n.Agent.WaitAllOn(n.token)
	n.Agent.WaitCheck("web-1-ttl", "critical")
}

func TestATokenFileInAnotherFormIsNamed(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	d := n.startDaemon()

	n.WriteFile(n.tokenFile, "CONSUL_HTTP_TOKEN="+n.token.Secret+"\n")

	wantMentions(t, fmt.Sprint(d.WaitProblem("token-file", "token-invalid").Problems), "NAME=value")
	wantMentions(t, n.Regkeep("doctor", "-state-dir", d.StateDir, "-consul-addr", n.Agent.URL, "-token-file", n.tokenFile).Stdout, "NAME=value")
}

// mintAfterFirstUse returns a token that the agent was shown before it existed.
// Up to Consul 1.12 the agent then refuses it for 30 s.
func (n *node) mintAfterFirstUse() cluster.Token {
	n.t.Helper()
	// A Consul 1.7 agent forgets what it has cached when it leaves that mode.
	cluster.Eventually(n.t, "the agent has left the legacy ACL mode in which it starts", func() error {
		var self struct {
			Member struct{ Tags map[string]string }
		}
		n.Agent.Get("/v1/agent/self", &self)
		if mode := self.Member.Tags["acls"]; mode != "1" && mode != "" {
			return errors.New("its mode is " + mode)
		}
		return nil
	})
	token := cluster.Token{Secret: n.Secret("a Consul token", cluster.UUID())}
	if n.Agent.As(token.Secret).Do(http.MethodGet, "/v1/agent/checks", nil, nil) == nil {
		n.t.Fatal("the agent accepts a token that does not exist")
	}
	n.Server().Must(http.MethodPut, "/v1/acl/token", object{"SecretID": token.Secret, "Policies": []object{{"Name": n.CreatePolicy(n.policy)}}}, &token)
	return token
}

func TestATokenThatTheAgentRefusesIsNotHandedOn(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	sink := n.Path("sink")
	d := n.startDaemon("-token-sink", sink)

	n.setToken(n.mintAfterFirstUse())

	accepted := func() error {
		return n.Agent.As(n.ReadToken(sink).Secret).Do(http.MethodGet, "/v1/agent/checks", nil, nil)
	}
	cluster.Holds(t, aWhile, "the agent accepts the token in the sink", accepted)
	d.WaitStatus("the token is in use, or the wait is explained", func(s cluster.Status) bool {
		return s.Current("registration").Fingerprint == n.token.Fingerprint() || strings.Contains(problemText(s, "token-unverified"), "local agent")
	})
}

// mintShortLived returns a token with about the shortest life that Consul allows.
func (n *node) mintShortLived() cluster.Token {
	n.t.Helper()
	var token cluster.Token
	n.Server().Must(http.MethodPut, "/v1/acl/token", object{"ExpirationTTL": "61s", "Policies": []object{{"Name": n.CreatePolicy(n.policy)}}}, &token)
	n.Secret("a Consul token", token.Secret)
	return token
}

func TestTheExpiryOfAFilesTokenIsShown(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	addr := n.ClaimHost() + ":19180"
	d := n.startDaemon("-http", addr)
	token := n.mintShortLived()

	n.setToken(token)

	status := d.WaitStatus("the token is in use", func(s cluster.Status) bool { return s.Current("registration").Fingerprint == token.Fingerprint() })
	if expires := status.Current("registration").Expires; expires.IsZero() || time.Until(expires) > 61*time.Second {
		t.Fatalf("status says that it expires at %s", expires)
	}
	_, page, err := fetchPage(addr, "/metrics")
	if err != nil || !strings.Contains(page, `regkeep_token_expiry_seconds{role="registration"}`) {
		t.Errorf("there is no metric of the expiry (%v)", err)
	}
	wantMentions(t, n.Regkeep("doctor", "-state-dir", d.StateDir, "-consul-addr", n.Agent.URL, "-token-file", n.tokenFile).Stdout, "token-expiring")
}

func TestALeasesFileThatIsNoFile(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	d := n.startDaemon()
	leases := d.StateDir + "/leases.json"
	if err := errors.Join(os.Remove(leases), os.Mkdir(leases, 0o700)); err != nil {
		t.Fatal(err)
	}

	n.replaceToken()
	d.WaitProblem("state")
	for range 3 {
		d.WaitPass()
	}
	if lines := strings.Count(d.Stderr(), "problem: code=state"); lines != 1 {
		t.Errorf("the failed write was logged %d times", lines)
	}

	d.Stop()
	if err := errors.Join(os.Remove(leases), syscall.Mkfifo(leases, 0o600)); err != nil {
		t.Fatal(err)
	}
	d.Start()
	if result := d.Result(); result.Code != 1 || !strings.Contains(result.Stderr, "not a regular file") {
		t.Errorf("with a pipe: %s", result)
	}
}
