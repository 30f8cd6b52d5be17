package integration

import "testing"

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
