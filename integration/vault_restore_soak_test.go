//go:build soak

package integration

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

func TestSoakEveryTokenThatARestoreOfVaultLeavesIsNamed(t *testing.T) {
	t.Parallel()
	const services = 100
	n := newServiceNode(t, "")
	vault := n.StartDurableVault()
	n.vault = vault.Vault
	n.vault.Put("/v1/sys/auth/approle", object{"type": "approle"})
	owner := n.Mint(cluster.RegistrationPolicy(n.Agent.Node))
	for i := range services {
		name := fmt.Sprint("app-", i)
		n.Agent.Register(owner, object{"Name": name})
		n.vault.Put("/v1/consul/roles/svc-"+name, object{"service_identities": []string{name}, "ttl": "1h"})
	}
	n.Revoke(owner)
	n.vault.Put("/v1/sys/policy/regkeep-services", object{"policy": `
path "consul/creds/svc-*" { capabilities = ["read"] }
path "sys/leases/renew*" { capabilities = ["update"] }
path "sys/leases/revoke*" { capabilities = ["update"] }`})
	n.extraPolicies = []string{"regkeep-services"}
	n.provision(time.Hour)
	restore := vault.Snapshot()
	d := n.Agent.StartDaemon("-config", n.config)
	d.WaitStatus("each service is on its own token", func(s cluster.Status) bool {
		moving := func(e cluster.EntryStatus) bool { return e.State != "ok" || e.Token == owner.Fingerprint() }
		return s.Code == 0 && len(s.Entries) == services && !slices.ContainsFunc(s.Entries, moving)
	})
	lost := n.Agent.Stored()

	restore()
	d.Run("rotate", "-timeout", "3m")

	status := d.WaitStatus("every lost token is named", func(s cluster.Status) bool {
		for _, file := range lost {
			if !strings.Contains(fmt.Sprint(s.Problems), "the token "+file.Token.Fingerprint()+" works although") {
				return false
			}
		}
		return true
	})
	for _, problem := range status.Problems {
		if _, accessor, found := strings.Cut(problem.Message, "consul acl token delete -id "); found {
			n.Server().Must("DELETE", "/v1/acl/token/"+accessor, nil, nil)
		}
	}
	for key, file := range lost {
		if n.Alive(file.Token) {
			t.Errorf("the lost token of %s lives", key)
		}
	}
	d.WaitHealthy()
}
