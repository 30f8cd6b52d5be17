//go:build systemd

package systemd

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

// wantRefused runs a script that has to fail and leave the daemon running.
func (n *node) wantRefused(script string) cluster.Result {
	n.t.Helper()
	daemon := n.property("regkeep.service", "MainPID")
	result := n.try(script)
	if result.Code == 0 {
		n.t.Errorf("%s succeeded: %s", script, result)
	}
	if now := n.property("regkeep.service", "MainPID"); now != daemon {
		n.t.Errorf("after %s the daemon is process %s, and it was %s", script, now, daemon)
	}
	return result
}

// The node begins on the latest release, with the drop-in that it printed, and keeps that drop-in.
func TestBadSettingsStopAnUpgradeAndAReloadButNotTheDaemon(t *testing.T) {
	takeTurn(t)
	n := startNode(t, nodeOptions{released: true})
	n.run("cp " + settingsFile + " /root/good.hcl; echo 'overlpa = \"1m\"' >>" + settingsFile)

	if result := n.wantRefused("dpkg -i " + currentPackage); !strings.Contains(result.Stderr, "overlpa") {
		t.Errorf("the upgrade does not name the mistake: %s", result)
	}
	n.wantRefused("systemctl reload regkeep.service")
	n.run("systemctl restart consul.service")
	n.waitServed(allServices...)

	t.Log("the file is right, but only root can read it")
	n.run("echo '" + n.defaultSlotWriter() + "' >>/root/good.hcl")
	n.run("cp /root/good.hcl " + settingsFile + "; chmod 600 " + settingsFile)
	n.wantRefused("dpkg --configure regkeep")

	t.Log("the file is mended")
	old := n.property("regkeep.service", "MainPID")
	n.run("chmod 644 " + settingsFile + "; dpkg --configure regkeep; systemctl reload regkeep.service")
	if audit := n.run("dpkg --audit"); audit != "" || n.property("regkeep.service", "MainPID") == old {
		t.Errorf("the upgrade is not finished: %s", audit)
	}
	n.waitWell()

	t.Log("a change that needs a restart")
	n.run("echo 'log_json = true' >>" + settingsFile)
	n.wantRefused("systemctl reload regkeep.service")
	n.waitUntil("{ regkeep status || true; } | grep '^config'")

	t.Log("a reboot with a bad file")
	n.run("echo 'overlpa = \"1m\"' >>" + settingsFile)
	n.powerOff()
	n.boot()
	n.waitServed(allServices...)
	n.run("systemctl is-active regkeep.service; ! systemctl is-failed regkeep-consul-start.service")

	t.Log("the package is removed, and the release's drop-in stays")
	n.run("apt-get remove -y regkeep; systemctl restart consul.service")
	n.waitServed(allServices...)
}

func TestServedWithRegkeepMaskedAndThenRemoved(t *testing.T) {
	takeTurn(t)
	n := startNode(t, nodeOptions{})

	t.Log("regkeep is masked")
	n.run("systemctl mask --now regkeep.service")
	n.powerOff()
	n.boot()
	n.waitServed(allServices...)
	n.run("dpkg -i " + currentPackage + "; ! systemctl is-active regkeep.service")

	t.Log("the package is removed")
	n.run("systemctl unmask regkeep.service; systemctl start regkeep.service; apt-get remove -y regkeep")
	n.powerOff()
	n.boot()
	n.waitServed(allServices...)

	t.Log("Nomad starts without its sink too")
	n.run("rm -r /var/lib/regkeep; systemctl restart nomad.service")
	cluster.Eventually(t, "Nomad answers", func() error {
		return n.nomad.Do(http.MethodGet, "/v1/agent/self", nil, nil)
	})
}

// callGateway fails the test if the call gets neither an answer nor a refusal.
func (n *node) callGateway() error {
	n.t.Helper()
	caller := n.Agent.As(n.gatewayKey)
	caller.URL = "http://" + n.gatewayAddr
	err := caller.Do(http.MethodGet, "/v1/agent/services", nil, nil)
	if errors.Is(err, context.DeadlineExceeded) {
		n.t.Fatalf("a caller of the gateway hangs: %v", err)
	}
	return err
}

func TestTheGatewaysCallersWaitOnlyForARegkeepThatStarts(t *testing.T) {
	takeTurn(t)
	n := startNode(t, nodeOptions{gateway: true})
	wantTurnedAway := func() {
		t.Helper()
		for range 3 {
			if n.callGateway() == nil {
				t.Fatal("the gateway answers")
			}
		}
	}

	t.Log("regkeep restarts slowly")
	const dropIn = "/etc/systemd/system/regkeep.service.d/fault.conf"
	n.write(dropIn, "[Service]\nExecStartPre=/bin/sh -c 'until [ -e /run/go-on ]; do sleep 0.1; done'")
	n.run("systemctl daemon-reload; systemctl --no-block restart regkeep.service")
	n.waitUntil("[ $(systemctl show --value -p SubState regkeep.service) = start-pre ]")
	n.run("systemd-run sh -c 'sleep 2; touch /run/go-on'")
	if err := n.callGateway(); err != nil {
		t.Errorf("a caller did not wait for the restart: %v", err)
	}

	t.Log("regkeep fails at every start")
	n.write(dropIn, "[Service]\nExecStartPre=/bin/false")
	n.run("systemctl daemon-reload; systemctl restart regkeep.service || true")
	wantTurnedAway()

	t.Log("the fault is gone")
	n.run("rm " + dropIn + "; systemctl daemon-reload")
	cluster.Eventually(t, "the gateway answers", n.callGateway)
	n.waitServed(allServices...)

	t.Log("regkeep is masked")
	n.run("systemctl mask --now regkeep.service")
	wantTurnedAway()
}
