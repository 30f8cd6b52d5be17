//go:build soak

package integration

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

func TestSoakSetupServersIsKilledAfterEachWrite(t *testing.T) {
	t.Parallel()
	s := newServersSite(t)
	s.configure(s.withTokenFile())
	s.survivesKills(func(int) bool { return true })
}

func TestSoakSetupServersWithEachLogin(t *testing.T) {
	t.Parallel()
	logins := startTwoNodes(t)
	s := serversSiteOf(t, logins.Cluster, logins.vault)
	empty := s.inventory()
	// goesThereAndBack calls between once the servers are set up.
	goesThereAndBack := func(flags []string, between func(serversPlan)) {
		t.Helper()
		flags = slices.Clip(andBothNodes(flags...))
		made := s.run(0, append(flags, "-apply")...)
		s.writesNothing(func() { s.run(0, append(flags, "-apply")...).want(t) })
		between(made)
		s.startNode().Stop()
		s.vault.Put("/v1/sys/leases/revoke-prefix/consul/creds", nil)
		s.run(0, append(flags, "-remove", "-force", "-apply")...)
		s.wantInventory(empty)
	}
	for _, p := range logins.loginPlans() {
		t.Log("the login", p.name)
		s.config = p.file
		goesThereAndBack(p.flags, func(serversPlan) {})
	}

	t.Log("tokens in files")
	s.configure(fmt.Sprintf("token_file = %q\ncleanup_token_file = %q",
		s.Path("creds/{node}/registration.token"), s.Path("creds/{node}/cleanup.token")))
	goesThereAndBack(nil, func(serversPlan) {})

	t.Log("a login that regkeep is given, in a file and by Vault Proxy")
	giveLogin := func(made serversPlan) {
		i := slices.IndexFunc(made.Changes, func(c plannedChange) bool {
			return c.Kind == "vault-policy" && strings.Contains(c.Name, "client-1")
		})
		s.WriteFile("vault-token", s.vaultTokenWith(made.Changes[i].Name))
	}
	s.configure(fmt.Sprintf("vault_addr = %q\nvault_token_file = %q\n", s.vault.URL, s.Path("vault-token")) + ownTokens)
	goesThereAndBack(nil, giveLogin)

	socket := s.Path("proxy.sock")
	s.configure(fmt.Sprintf("vault_auth = \"proxy\"\nvault_addr = %q\n", "unix://"+socket) + ownTokens)
	goesThereAndBack(nil, func(made serversPlan) {
		giveLogin(made)
		s.vault.StartProxy(fmt.Sprintf(`
vault { address = %q }
auto_auth {
  method "token_file" { config = { token_file_path = %q } }
}
api_proxy { use_auto_auth_token = true }
listener "unix" {
  address     = %q
  tls_disable = true
}`, s.vault.URL, s.Path("vault-token"), socket))
	})
}
