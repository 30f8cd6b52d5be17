package integration

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"testing"

	"regkeep/integration/cluster"
)

func TestRefusedEditDoesNotStrandTheRunningVersion(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	dir := t.TempDir()
	n.WriteFile(dir+"/web.hcl", `service { name = "web" check { ttl = "1h" } }`)
	d := n.startDaemon("-services-dir", dir)
	n.Agent.WaitAllOn(n.token)
	n.WriteFile(dir+"/web.hcl", `service { name = "web" weights { passing = 70000 } check { ttl = "1h" } }`)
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

// These are the steps in docs/declared-services.md. An operator may be quicker
// than regkeep, so the reload comes on either side of the takeover.
func TestFileMovedFromConsulsDirectoryFollowsRotations(t *testing.T) {
	t.Parallel()
	const file = `
service { name = "web" %[1]s check { ttl = "1h" } }
check { id = "disk" name = "disk" ttl = "1h" %[1]s }`
	for name, waits := range map[string]bool{"reload after the takeover": true, "reload before it": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := startNode(t, cluster.Options{}, cluster.NodeChecksPolicy)
			checks := []string{"service:web", "disk"}
			setChecks := func(status string) {
				for _, id := range checks {
					n.Agent.SetCheck(id, status)
					n.Agent.WaitCheck(id, status)
				}
			}
			inline := n.Mint(n.policy)
			n.Agent.Config = fmt.Sprintf(file, fmt.Sprintf("token = %q", inline.Secret))
			n.Agent.Reload()
			setChecks("passing")
			dir := t.TempDir()
			d := n.startDaemon("-services-dir", dir)
			d.WaitReady()

			n.Agent.Config = ""
			if !waits {
				n.Agent.Reload()
			}
			n.WriteFile(dir+"/web.hcl", fmt.Sprintf(file, ""))
			d.WaitStatus("both entries are declared", func(s cluster.Status) bool {
				return s.Code == 0 && s.Entry("web").Origin == "declared" && s.Entry("disk").Origin == "declared" && s.Current("registration").Entries == 2
			})
			if waits {
				n.Agent.Reload()
				cluster.Holds(t, aWhile, "the checks keep their status", func() error {
					return errors.Join(n.Agent.CheckIs(checks[0], "passing"), n.Agent.CheckIs(checks[1], "passing"))
				})
			}

			n.Revoke(inline)
			n.rotate()
			setChecks("warning")
		})
	}
}

func TestDeclaredCheckChangesTypeThoughTheFirstRegistrationFails(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	declare := func(check string) {
		n.WriteFile("services/web.json", `{"service": {"name": "web", "check": {"id": "probe", `+check+`}}}`)
	}
	declare(`"ttl": "1h"`)
	d := n.startDaemon("-services-dir", n.Path("services"), "-grace", "100ms")
	n.Agent.WaitServices("web")
	d.WaitHealthy()

	d.Consul.Answer("/v1/agent/service/register", http.StatusInternalServerError, "a passing fault")
	declare(`"alias_service": "other"`)
	d.WaitEvent("register-failed", "web")
	d.Consul.Heal()

	// The agent takes heartbeats for as long as it runs the old timer.
	cluster.Eventually(t, "the TTL check is gone", func() error {
		if len(sent(d, "AliasService")) < 2 || n.Agent.Do(http.MethodPut, "/v1/agent/check/pass/probe", nil, nil) == nil {
			return errors.New("it takes a heartbeat")
		}
		return nil
	})

	t.Log("a first registration whose answer a crash hid leaves with its file")
	d.WaitPass()
	arrived := make(chan error, 1)
	d.Consul.Before("/v1/agent/service/register", func(r cluster.Request) {
		d.Kill()
		arrived <- n.Agent.As(n.token.Secret).Do(http.MethodPut, r.Path, json.RawMessage(r.Body), nil)
	})
	file := n.WriteFile("services/db.json", `{"service": {"name": "db"}}`)
	if err := errors.Join(<-arrived, os.Remove(file)); err != nil {
		t.Fatal(err)
	}
	n.Agent.WaitServices("db", "web")
	d.Consul.Heal()
	d.Start()
	n.Agent.WaitServices("web")
}
