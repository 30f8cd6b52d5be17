package integration

import (
	"fmt"
	"testing"
)

func TestRefusedEditDoesNotStrandTheRunningVersion(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	dir := t.TempDir()
	n.WriteFile(dir+"/web.hcl", `service { name = "web" check { ttl = "1h" } }`)
	d := n.startDaemon("-services-dir", dir)
	n.Agent.WaitAllOn(n.token)
	n.WriteFile(dir+"/web.hcl", `service { name = "web" address = "0.0.0.0" check { ttl = "1h" } }`)
	d.WaitEvent("register-failed", "web")

	n.rotate()

	n.Agent.SetCheck("service:web", "passing")
	n.Agent.WaitCheck("service:web", "passing")
}

func TestRemovedDeclarationSparesWhoeverTookItsID(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	dir := t.TempDir()
	n.WriteFile(dir+"/all.hcl", `services = [{ name = "configured" }, { name = "taken" }, { name = "dropped" }]`)
	d := n.startDaemon("-services-dir", dir, "-grace", "100ms")
	n.Agent.WaitServices("configured", "dropped", "taken")

	n.Agent.Config = fmt.Sprintf(`service { name = "configured" token = %q }`, n.Mint(n.policy).Secret)
	n.Agent.Reload()
	n.Agent.Register(n.Mint(n.policy), object{"Name": "taken", "Port": 80})
	n.WriteFile(dir+"/all.hcl", `service { name = "marker" }`)

	d.WaitEvent("deregister", "taken")
	n.Agent.WaitServices("configured", "marker", "taken")
	d.Stop()
	if sent := d.Consul.Requests("/v1/agent/service/deregister/"); len(sent) != 1 {
		t.Errorf("regkeep sent %v", sent)
	}
}
