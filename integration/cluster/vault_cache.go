package cluster

import (
	"fmt"
	"net/http"
)

// StartCache starts a Vault Proxy that caches leases and logins, and returns its URL.
func (v *Vault) StartCache() string {
	v.t.Helper()
	vault, err := vaultTool()
	v.c.must(err)
	addr := v.c.ClaimHost() + ":18100"
	config := v.c.WriteFile("vault-proxy.hcl", fmt.Sprintf(`
vault { address = %q }
cache {}
listener "tcp" {
  address     = %q
  tls_disable = true
}
`, v.URL, addr))
	v.c.showOnFailure("vault-proxy.log")
	client := v.c.newClient("http://"+addr, "X-Vault-Token", "")
	v.c.spawnLogged(v.c.command(vault.path, "proxy", "-config", config), "vault-proxy.log").eventually("the Vault Proxy answers", func() error {
		return client.Do(http.MethodGet, "/v1/sys/seal-status", nil, nil)
	})
	return client.URL
}
