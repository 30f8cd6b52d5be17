//go:build systemd

package systemd

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// shortTTL is short enough to wait out, and long enough to renew on a busy machine.
const shortTTL = 15 * time.Second

func TestServedAfterARebootAndAfterTheAgentsTokenIsDeleted(t *testing.T) {
	takeTurn(t)
	n := startNode(t, nodeOptions{})
	if result := n.try("runuser -u payments -- test -r /run/regkeep/payments"); result.Code != 0 {
		t.Errorf("the team cannot read its sink: %s", result)
	}

	t.Log("a reboot")
	n.powerOff()
	n.boot()
	n.waitServed(allServices...)

	t.Log("the agent's token is deleted while the node is off")
	token := n.agentToken()
	n.cutPower()
	n.Revoke(token)
	n.boot()
	n.waitServed(allServices...)
	n.waitWell()
}

func TestServedAfterARebootWithVaultSealedPastTheTTL(t *testing.T) {
	takeTurn(t)
	n := startNode(t, nodeOptions{ttl: shortTTL})
	n.vault.Seal()
	token := n.agentToken()
	n.powerOff()
	cluster.Holds(t, shortTTL, "a sealed Vault revokes nothing", func() error {
		return n.Server().As(token.Secret).Do(http.MethodGet, "/v1/acl/token/self", nil, nil)
	})
	n.boot()
	n.waitServed(allServices...)

	t.Log("Vault returns, and revokes every lease")
	n.vault.Unseal()
	n.WaitRevoked(token)
	n.waitServed(allServices...)
	n.waitWell()
}

func TestOnlyItsServiceSuffersWhenARoleIsDeleted(t *testing.T) {
	takeTurn(t)
	n := startNode(t, nodeOptions{ttl: shortTTL})
	n.powerOff()
	n.waitNoLease("web")
	n.vault.Must(http.MethodDelete, "/v1/consul/roles/web", nil, nil)
	n.boot()
	n.waitServed("payments", "job")

	t.Log("the role is made again")
	n.addRole("web")
	n.waitServed(allServices...)
	n.waitWell()
}

// Consul starts on a dead token, and never reads another. In none of these
// units would systemd start it again by itself.
func TestServedWhenVaultReturnsAfterABootOnADeadToken(t *testing.T) {
	t.Parallel()
	for name, lines := range map[string]string{
		"no time-out":    "Type=simple",
		"no second try":  "Restart=no\nTimeoutStartSec=25s",
		"still starting": "TimeoutStartSec=infinity",
	} {
		t.Run(name, func(t *testing.T) {
			takeTurn(t)
			n := startNode(t, nodeOptions{consulUnit: lines})
			token := n.agentToken()
			n.powerOff()
			n.Revoke(token)
			n.vault.Seal()
			n.boot()
			n.waitUntil("journalctl -b -u consul.service --grep 'ACL not found'")
			if name == "no second try" {
				n.waitUntil("systemctl is-failed consul.service")
			}

			n.vault.Unseal()
			n.waitUntil("! grep -q " + token.Secret + " " + tokensFile)
			n.waitServed(allServices...)
			n.waitUntil("! systemctl is-active regkeep-consul-start.service")
		})
	}
}

// With a wrong address, regkeep takes a working agent for one that is down.
func TestAWorkingConsulIsNotRestartedForNewTokens(t *testing.T) {
	takeTurn(t)
	n := startNode(t, nodeOptions{consulUnit: "Type=simple"})
	n.run(fmt.Sprintf("sed -i 's/%s/%s/' %s", n.Agent.Host, n.ClaimHost(), settingsFile))
	n.run("systemctl restart regkeep.service; systemctl restart consul.service")
	before := n.property("consul.service", "MainPID,ActiveState")
	n.run("touch " + tokensFile)
	cluster.Holds(t, 16*time.Second, "Consul goes on running", func() error {
		if now := n.property("consul.service", "MainPID,ActiveState"); now != before {
			return fmt.Errorf("it was %q, and is %q", before, now)
		}
		return nil
	})
	n.waitServed(allServices...)
}
