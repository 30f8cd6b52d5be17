//go:build systemd

package systemd

import (
	"encoding/json"
	"fmt"
	"slices"
	"testing"

	"regkeep/integration/cluster"
)

// checkRow has the index of a row's last change, which would show even a moment out of service.
type checkRow struct {
	CheckID, Status string
	ModifyIndex     uint64
}

func (n *node) checkRows() (rows []checkRow) {
	n.Server().Get("/v1/health/node/"+n.Agent.Node, &rows)
	return rows
}

// heldTokens returns the fingerprints of the daemon's tokens, in order.
func (n *node) heldTokens() (fingerprints []string) {
	n.t.Helper()
	var status cluster.Status
	if err := json.Unmarshal([]byte(n.run("regkeep status -json")), &status); err != nil {
		n.t.Fatal(err)
	}
	for _, token := range status.Tokens {
		fingerprints = append(fingerprints, token.Fingerprint)
	}
	return slices.Sorted(slices.Values(fingerprints))
}

func TestAnUpgradeFromTheReleaseTakesNoServiceOutAndLosesNoToken(t *testing.T) {
	takeTurn(t)
	n := startNode(t, nodeOptions{released: true, gateway: true})
	n.waitWell()
	const others = "systemctl show -p MainPID consul.service nomad.service"
	rows, held, made := n.checkRows(), n.heldTokens(), n.vaultTokens()
	processes, daemon, version := n.run(others), n.property("regkeep.service", "MainPID"), n.run("regkeep version")

	n.run("echo '" + n.defaultSlotWriter() + "' >>" + settingsFile + "; dpkg -i " + currentPackage)
	n.waitWell()

	if n.property("regkeep.service", "MainPID") == daemon || n.run("regkeep version") == version {
		t.Fatalf("the release, %s, still runs", version)
	}
	if now := n.run(others); now != processes {
		t.Errorf("Consul and Nomad were %q, and are %q", processes, now)
	}
	if now := n.heldTokens(); !slices.Equal(now, held) || len(held) != len(tokenNames) {
		t.Errorf("the daemon had the tokens %v, and has %v", held, now)
	}
	if now := n.vaultTokens(); !slices.Equal(now, made) {
		t.Errorf("Consul had the tokens %v from Vault, and has %v", made, now)
	}

	t.Log("the new daemon moves the services off the release's leases, and revokes those")
	n.run("regkeep rotate -revoke-now")
	cluster.Eventually(t, "the release's tokens have ended", func() error {
		if now := n.vaultTokens(); len(now) != len(made) || slices.ContainsFunc(now, func(accessor string) bool { return slices.Contains(made, accessor) }) {
			return fmt.Errorf("the tokens were %v, and are %v", made, now)
		}
		return nil
	})
	if now := n.checkRows(); !slices.Equal(now, rows) || len(rows) <= len(allServices) {
		t.Errorf("the catalog had the checks %v, and has %v", rows, now)
	}
	n.waitServed(allServices...)
}
