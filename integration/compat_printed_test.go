package integration

import (
	"errors"
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// printedForConfig is the configuration for which a release's files are printed.
const printedForConfig = `
vault_addr          = "https://vault.example.com:8200"
vault_token_file    = "/etc/regkeep/vault-token"
vault_creds         = "consul/creds/web"
cleanup_vault_creds = "consul/creds/cleanup"
agent_tokens_file   = "/etc/consul.d/tokens.json"

token "node" {
  vault_creds = "consul/creds/node"
  agent_slots = ["agent"]
}

token "payments" {
  vault_creds    = "consul/creds/payments"
  adopt_services = ["payments-*"]
  token_sink     = "/var/lib/consul-tokens/payments"
}

token "services" {
  vault_creds    = "consul/creds/svc-{service}"
  adopt_services = ["api"]
}
`

// recordPrinted keeps what init prints, which operators have installed and do not print again.
func recordPrinted(t *testing.T) {
	s := cluster.NewSandbox(t)
	config := s.WriteFile("regkeep.hcl", printedForConfig)
	for name, command := range map[string]string{
		"config.hcl":                "config",
		"regkeep.service":           "systemd -bin /usr/bin/regkeep",
		"regkeep.socket":            "systemd-socket",
		"systemd-tokens.conf":       "systemd-tokens -config FILE",
		"systemd-consul.conf":       "systemd-consul -bin /usr/bin/regkeep",
		"policy-registration.hcl":   "policy-registration -node client-1",
		"policy-cleanup.hcl":        "policy-cleanup -node client-1 -config FILE",
		"policy-token-node.hcl":     "policy-token -node client-1 -config FILE -name node",
		"policy-token-payments.hcl": "policy-token -node client-1 -config FILE -name payments",
		"policy-vault.hcl":          "policy-vault -config FILE",
		"vault-roles.sh":            "vault-roles -config FILE -service api",
	} {
		args := strings.Fields(strings.Replace(command, "FILE", config, 1))
		writeRecordFile(t, "printed/"+name,
			strings.ReplaceAll(s.Init(args[0], args[1:]...), config, "/etc/regkeep/regkeep.hcl"))
	}
}

func (r *stateRig) printed(name string) string {
	r.t.Helper()
	return readRecordFile(r.t, r.release, "printed", name)
}

// runVaultScript runs printed commands to their end, as Vault's administrator.
func runVaultScript(c *cluster.Cluster, vault *cluster.Vault, script string) cluster.Result {
	path := filepath.Dir(c.ServerPrograms()["vault"])
	env := []string{"VAULT_ADDR=" + vault.URL, "VAULT_TOKEN=" + vault.Credential(), "PATH=" + path}
	return c.StartBinary("/bin/sh", env, c.WriteFile("roles.sh", script)).Result()
}

// waitRenewed waits until Vault has renewed a lease of the role.
func waitRenewed(t testing.TB, vault *cluster.Vault, role string) {
	t.Helper()
	cluster.Eventually(t, "a lease of "+role+" is renewed", func() error {
		for _, lease := range vault.Leases(role) {
			var answer struct {
				Data struct {
					LastRenewal time.Time `json:"last_renewal"`
				}
			}
			err := vault.Do(http.MethodPut, "/v1/sys/leases/lookup", object{"lease_id": lease}, &answer)
			if err == nil && !answer.Data.LastRenewal.IsZero() {
				return nil
			}
		}
		return errors.New("none is")
	})
}

// wantPrintedPoliciesEnough has the daemon mint, move, revoke and renew under the release's policies.
func (r *stateRig) wantPrintedPoliciesEnough(state *revivedState) {
	r.t.Helper()
	r.Init("policy-cleanup", "-config", r.WriteFile("printed.hcl", r.printed("config.hcl")))
	r.vault.AddRole("web", r.printed("policy-registration.hcl"), 6*time.Second, time.Hour)
	if r.named {
		r.vault.AddRole("node", r.printed("policy-token-node.hcl"), time.Hour, time.Hour)
	}
	r.daemon.Rotate()
	for _, token := range state.current {
		r.WaitRevoked(token)
	}
	r.Agent.WaitStoredOn(r.ReadToken(r.sink), "service/lost")
	waitRenewed(r.t, r.vault, "web")
	if status := r.daemon.WaitPass(); hasProblem(status, "permission") || hasProblem(status, "vault") {
		r.t.Errorf("under the printed policies, status has %v", status.Problems)
	}
}
