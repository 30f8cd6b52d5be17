package integration

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// BenchmarkVaultOutage seals Vault under 100 service tokens until their leases and the login have
// ended, and the backoffs are long. Vault revokes them all when it is unsealed, and then
// every check fails. The baseline is a loop that mints a token for each service and registers it again.
func BenchmarkVaultOutage(b *testing.B) {
	const (
		count  = 100
		ttl    = 2 * time.Minute
		outage = 4 * time.Minute
	)
	n := newServiceNode(b, "")
	n.blocks[0].ttl = ttl
	owner := n.Mint(cluster.RegistrationPolicy(n.Agent.Node))
	var names []string
	for i := range count {
		names = append(names, fmt.Sprint("app-", i))
		n.Agent.Register(owner, withCheck(names[i], names[i]))
	}
	for _, name := range names {
		n.vault.Put("/v1/consul/roles/svc-"+name, object{"service_identities": name, "ttl": ttl.String(), "max_ttl": "1h"})
	}
	n.vault.Put("/v1/sys/policies/acl/regkeep-services", object{"policy": `
path "consul/creds/svc-*" { capabilities = ["read"] }
path "sys/leases/renew/consul/creds/svc-*" { capabilities = ["update"] }
path "sys/leases/revoke/consul/creds/svc-*" { capabilities = ["update"] }
`})
	n.Revoke(owner)
	vault := n.StartProxy(n.vault.URL)
	n.extraPolicies = []string{"regkeep-services"}
	n.provision(ttl)
	d := n.Agent.StartDaemon("-config", n.config, "-vault-addr", vault.URL)
	d.WaitStatus("every service has moved", func(s cluster.Status) bool {
		return s.Code == 0 && len(s.Tokens) == count+1 && len(d.Events("move")) >= count
	})

	n.vault.Seal()
	<-time.After(outage)
	whileSealed, _ := spreadOf(vault.Requests(""), time.Now().Add(-time.Minute))
	doomed, onDoomed := vaultTokens(n.Cluster), n.Agent.Stored()
	before := d.Usage(b)
	n.vault.Unseal()
	back := time.Now()
	secondsUntil := func(what string, reached func() bool) float64 {
		for !reached() {
			if time.Since(back) > outage {
				b.Fatal("never: ", what)
			}
			<-time.After(50 * time.Millisecond)
		}
		return time.Since(back).Seconds()
	}
	revoked := secondsUntil("Vault has revoked the tokens", func() bool {
		isDoomed := func(accessor string) bool { return slices.Contains(doomed, accessor) }
		return !slices.ContainsFunc(vaultTokens(n.Cluster), isDoomed)
	})
	for _, name := range names {
		n.Agent.SetCheck(cluster.CheckID(name), "critical")
	}
	changed := time.Since(back).Seconds()
	healthTrue := secondsUntil("the catalog has every failure", func() bool {
		var critical []struct{}
		n.Server().Get("/v1/health/state/critical", &critical)
		return len(critical) == count
	})
	moved := secondsUntil("every entry has a new token", func() bool {
		for key, file := range n.Agent.Stored() {
			if file.Token == onDoomed[key].Token {
				return false
			}
		}
		return true
	})
	afterwards, busiest := spreadOf(vault.Requests(""), back)
	cpu := d.Usage(b).CPU - before.CPU
	d.Stop()

	start := time.Now()
	for _, name := range names {
		token, _ := n.vault.Creds("svc-" + name)
		n.Agent.Register(token, withCheck(name, name))
	}
	bare := time.Since(start).Seconds()
	for unit, value := range map[string]float64{
		"ns/op": 0, "revoked-s": revoked, "checks-failed-s": changed, "health-true-s": healthTrue, "all-moved-s": moved,
		"bare-loop-s": bare, "all-moved/bare": moved / bare, "regkeep-cpu-s": cpu.Seconds(),
		"requests-a-minute-while-sealed": whileSealed, "requests-after-return": afterwards,
		"most-requests-in-a-second": busiest,
	} {
		b.ReportMetric(value, unit)
	}
}
