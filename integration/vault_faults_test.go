package integration

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

func TestNamesWhyVaultGivesNoToken(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	login := l.tokenLogin("web")
	l.start(login...)
	want := func(result cluster.Result, named, notNamed string) {
		t.Helper()
		if text := result.String(); result.Code == 0 || !strings.Contains(text, named) || strings.Contains(text, notNamed) {
			t.Errorf("want %q and not %q: %s", named, notNamed, text)
		}
	}

	for _, access := range []object{
		{"address": l.Server().Host + ":18500", "token": cluster.UUID()},
		{"address": l.ClaimHost() + ":18500", "token": l.Root},
	} {
		l.vault.Put("/v1/consul/config/access", access)
		want(l.daemon.Run("rotate"), "consul/config/access", "Vault policy")
		want(l.startBeside("doctor", l.daemon.StateDir, l.vault.URL, login).Result(), "consul/config/access", "Vault policy")
	}

	l.vault.Put("/v1/consul/config/access", object{"address": l.Server().Host + ":18500", "token": l.Root})
	l.vault.Put("/v1/consul/roles/web", object{"consul_policies": []string{"missing"}})
	want(l.daemon.Run("rotate"), "Consul does not have", "config/access")
	l.vault.Must(http.MethodDelete, "/v1/consul/roles/web", nil, nil)
	want(l.daemon.Run("rotate"), "the role exists", "config/access")

	for _, command := range []string{"doctor", "cleanup"} {
		want(l.startBeside(command, l.daemon.StateDir, strings.Replace(l.vault.URL, "http:", "https:", 1), login).Result(), "HTTPS", "unsealed")
	}
}

func TestCommandsRetryWhatVaultPostpones(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	login := l.tokenLogin("web")
	l.start(login...)
	// postponed turns the next mint away, and no other.
	postponed := func(status int, run func() cluster.Result) {
		t.Helper()
		l.vaultProxy.Answer("/v1/consul/creds/", status, `{"errors":["not now"]}`)
		l.vaultProxy.Before("/v1/consul/creds/", func(cluster.Request) { l.vaultProxy.Heal() })
		before := l.mints()
		if result := run(); result.Code != 0 || l.mints() != before+2 {
			t.Errorf("after a %d, %d requests: %s", status, l.mints()-before, result)
		}
	}

	for _, status := range []int{412, 429, 503, 307} {
		postponed(status, func() cluster.Result {
			return l.startBeside("cleanup", l.daemon.StateDir, l.vaultProxy.URL, login).Result()
		})
	}
	postponed(412, func() cluster.Result { return l.daemon.Run("rotate") })

	for _, request := range l.vaultProxy.Requests("") {
		if request.Header.Get("Connection") != "close" {
			t.Fatalf("%s may stay on a connection to a node that is out of service", request.Path)
		}
	}

	// A real quota, which sends Retry-After.
	l.vault.Put("/v1/sys/quotas/config", object{"enable_rate_limit_response_headers": true})
	l.vault.Put("/v1/sys/quotas/rate-limit/mints", object{"path": "consul/", "rate": 1, "interval": "4s"})
	l.vault.Creds("web")
	before := l.mints()
	if result := l.startBeside("cleanup", l.daemon.StateDir, l.vaultProxy.URL, login).Result(); result.Code != 0 || l.mints() > before+4 {
		t.Errorf("under a quota, %d requests: %s", l.mints()-before, result)
	}
}

func TestLeasesAreRenewedWhileTheAgentIsDownAtTheStart(t *testing.T) {
	t.Parallel()
	const ttl = 10 * time.Second
	l := newLead(t, ttl, time.Hour)
	first := l.start(l.appRoleLogin(l.vault.NewAppRole(ttl, time.Hour, "web"))...)
	l.daemon.Stop()
	l.daemon.Consul.Cut()

	l.daemon.Start()

	cluster.Holds(t, ttl+3*time.Second, "the token lives", func() error {
		if !l.Alive(first) || l.mints() != 1 {
			return fmt.Errorf("alive: %t, after %d mints", l.Alive(first), l.mints())
		}
		return nil
	})
	l.daemon.Consul.Heal()
	if got := l.daemon.WaitReady().Current("registration").Fingerprint; got != first.Fingerprint() {
		t.Errorf("the daemon holds %s, want %s", got, first.Fingerprint())
	}
}
