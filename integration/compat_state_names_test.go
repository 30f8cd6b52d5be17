package integration

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"regkeep/integration/cluster"
)

// This file has the parts of a recorded state that came with named tokens.

const recordedWorkload = "_nomad-task-0b1c2d3e-0000-4000-8000-000000000000-app-api-"

func namedBuckets() []string {
	return []string{"named", "slots", "workloads", "accessors", "evictions", "deleted", "spared"}
}

// addNames gives the rig a team's token, the agent's own, and a token for the service api.
func (r *stateRig) addNames() {
	r.gateway = r.ClaimHost() + ":18502"
	// The agent must not see the orphans that the tests plant, or it would remove them.
	r.vault.AddRole("node", cluster.BlindCleanupPolicy(r.Agent.Node), time.Hour, 24*time.Hour)
	r.vault.AddRole("payments", r.printed("policy-token-payments.hcl"), time.Hour, 24*time.Hour)
	if result := runVaultScript(r.Cluster, r.vault, r.printed("vault-roles.sh")); result.Code != 0 {
		r.t.Fatal(result)
	}
	// Nomad is down, so the extension goes on by the record alone.
	r.daemon.Flags = append(r.daemon.Flags, "-config", r.writeBlocks(`agent_slots = ["agent"]`), "-gateway", r.gateway,
		"-nomad-addr", r.ClaimHost()+":14646")
}

func (r *stateRig) writeBlocks(nodeKeys string) string {
	return r.WriteFile("regkeep.hcl", fmt.Sprintf(`
token "node" {
  vault_creds = "consul/creds/node"
  %s
}
token "payments" {
  vault_creds    = "consul/creds/payments"
  adopt_services = ["payments-adopted"]
  token_sink     = %q
}
token "services" {
  vault_creds      = "consul/creds/svc-{service}"
  adopt_services   = ["api"]
  extend_workloads = true
}`, nodeKeys, r.Path("payments.sink")))
}

func (r *stateRig) viaGateway(token cluster.Token) cluster.Client {
	client := r.Agent.As(token.Secret)
	client.URL = "http://" + r.gateway
	return client
}

// recordNames fills the buckets of namedBuckets, and has a cleanup write its undo file.
func (r *stateRig) recordNames() {
	d := r.daemon
	api := workload{recordedWorkload, r.MintForService("api", time.Minute)}
	r.Agent.Register(api.token, withCheck(api.id, "api"))

	leaked := r.Mint(r.policy)
	r.Agent.Register(leaked, object{"Name": "payments-evicted"})
	d.WaitStatus("the accessor is known", func(s cluster.Status) bool {
		return s.Entry("payments-evicted").Accessor != ""
	})
	if result := d.Run("evict", "-accessor", leaked.Accessor, "-to", "payments"); result.Code != 0 {
		r.t.Fatalf("regkeep evict: %s", result)
	}

	r.strand("spared")
	d.WaitStatus("the service is listed", func(s cluster.Status) bool { return s.Entry("spared").ID != "" })
	r.Agent.Deregister("spared")
	d.WaitEvent("delete", "spared")
	undoResults(r.t, d.Run("undo", "-json", "spared"))

	r.Agent.Register(r.ReadToken(r.sink), withCheck("forced", "forced"))
	r.Agent.WaitCheck(cluster.CheckID("forced"), "passing")
	var cleanup struct {
		File string `json:"undo_file"`
	}
	result := d.Run("cleanup",
		r.flags("-consul-addr", r.Agent.URL, "-json", "-force", "-node", r.Agent.Node, "-id", "forced", "-apply")...)
	if json.Unmarshal([]byte(result.Stdout), &cleanup) != nil || result.Code != 0 {
		r.t.Fatalf("regkeep cleanup: %s", result)
	}
	writeRecordFile(r.t, "cleanup-undo.json", r.ReadFile(cleanup.File))

	waitLong(r.t, "the token has expired", func() bool {
		return refusedAsExpired(api.tryBeat(r.Agent.As(api.token.Secret), "passing"))
	})
	d.WaitStatus("the workload is on its lease", func(s cluster.Status) bool {
		err := api.tryBeat(r.viaGateway(api.token), "passing")
		return err == nil && s.Entry(api.id).Token == s.Current("services/api").Fingerprint
	})
	writeRecordFile(r.t, "extended-token.txt", api.token.Secret)
}

// registerNamed registers a service for each record of namedBuckets that needs one, and returns their IDs.
func (r *stateRig) registerNamed(recorded rawBuckets, state *revivedState) []string {
	r.t.Helper()
	if len(state.earlierOf["payments"].Secret) == 0 {
		r.t.Fatal("the record lacks an earlier token of payments")
	}
	r.Agent.Register(state.earlierOf["payments"], object{"Name": "payments-earlier"})
	r.Agent.Register(state.current["services/api"], withCheck(recordedWorkload, "api"))
	r.plantOrphan("spared")

	for _, value := range recorded["evictions"] {
		r.Agent.Register(r.counterpart(recorded, state, decodeRecorded[struct{ Token string }](r.t, value).Token),
			object{"Name": "payments-evicted"})
	}
	// Consul cannot tell the accessor of a dead token, so status can have it only from the record.
	for key := range recorded["accessors"] {
		old := decodeRecorded[string](r.t, key)
		if state.dead.Secret == "" && !slices.Contains(state.renames, old) && recorded["workloads"][key] == "" {
			state.dead = r.counterpart(recorded, state, old)
			r.Agent.Register(state.dead, object{"Name": "on-dead-token"})
			r.Revoke(state.dead)
		}
	}
	// The slot leaves the settings, so only the record says that the agent holds the token.
	r.writeBlocks("")
	return []string{recordedWorkload, "on-dead-token", "payments-earlier", "payments-evicted", "spared"}
}

// wantNamesResumed expects the effects of what registerNamed has set up.
func (r *stateRig) wantNamesResumed(state *revivedState) {
	r.t.Log("named and evictions: entries on an earlier and on an evicted token move to their name")
	r.Agent.WaitStoredOn(state.current["payments"], "service/payments-earlier", "service/payments-evicted")

	r.t.Log("workloads and leases.d: the expired token is swapped for its service's stored lease")
	api := workload{recordedWorkload,
		cluster.Token{Secret: r.Secret("an expired token", readRecordFile(r.t, r.release, "extended-token.txt"))}}
	api.beat(r.viaGateway(api.token), "critical")
	r.Agent.WaitCheck(cluster.CheckID(api.id), "critical")
	r.viaGateway(api.token).Put("/v1/agent/service/register", withCheck(api.id, "api"))
	if err := api.tryRegister(r.viaGateway(api.token), withSidecar(api.id, "api")); !refusedAsExpired(err) {
		r.t.Errorf("a token whose rights were never asked about added a sidecar: %v", err)
	}

	r.t.Log("accessors, slots and ended tokens: status reports what only the record knows")
	r.daemon.WaitStatus("all three are reported", func(s cluster.Status) bool {
		return s.Entry("on-dead-token").Accessor == state.dead.Accessor && hasProblem(s, "agent-slot") &&
			hasProblem(s, "token-revived")
	})
	r.writeBlocks(`agent_slots = ["agent"]`)
}

// wantUndoRecordsKept puts back what the release's daemon and its cleanup deleted.
func (r *stateRig) wantUndoRecordsKept() {
	r.t.Log("deleted, and the undo file of a cleanup")
	if result := r.daemon.Run("undo", "deleted"); r.Agent.Catalog().Services["deleted"] == nil {
		r.t.Errorf("the row is not back: %s", result)
	}
	file, err := filepath.Abs(filepath.Join(r.release, "cleanup-undo.json"))
	if err != nil {
		r.t.Fatal(err)
	}
	results, details := undoResults(r.t,
		r.daemon.Run("undo", r.flags("-consul-addr", r.Agent.URL, "-json", "-from", file)...))
	if results != "agent" {
		r.t.Errorf("the undo file gave %s: %s", results, details)
	}
	r.Agent.WaitCheck(cluster.CheckID("forced"), "passing")
}
