package integration

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"

	"regkeep/integration/cluster"
)

func TestCompatibleState(t *testing.T) {
	t.Parallel()
	if *recordRelease != "" {
		t.Run("record", recordState)
	}
	for _, release := range recordedReleases(t) {
		t.Run(filepath.Base(release), func(t *testing.T) {
			t.Parallel()
			openRecordedState(t, release)
		})
	}
}

// openRecordedState sets the node up so that each record has a visible effect.
func openRecordedState(t *testing.T, release string) {
	r := newStateRig(t, release)
	d := r.daemon
	r.copyState()
	recorded := readRawBuckets(t, d.StateDir)
	buckets := []string{"meta", "entries", "declared", "held", "departed", "deadlines", "tombstones", "history"}
	if r.named {
		buckets = append(buckets, namedBuckets()...)
	}
	for _, name := range buckets {
		if len(recorded[name]) == 0 {
			t.Fatalf("the record has nothing in the bucket %s", name)
		}
	}
	r.wantRecordedHistory(recorded)

	state := r.reviveTokens(recorded)
	if len(state.retiring) == 0 || state.earlierOf["registration"].Secret == "" {
		t.Fatal("the record lacks a pending revocation, or an earlier token")
	}
	current := state.current["registration"]
	r.WriteFile(r.sink, current.Secret)
	r.Agent.Register(current, object{"Name": "declared-kept"})
	r.Agent.Register(current, object{"Name": "declared-dropped"})
	r.Agent.Register(state.earlierOf["registration"], object{"Name": "on-earlier-token"})
	r.Agent.Register(current, recordedSilentService())
	r.plantOrphan("departed")
	r.plantOrphan("unrecorded")
	var ofNames []string
	if r.named {
		ofNames = r.registerNamed(recorded, state)
	}
	waitServices := func(ids ...string) {
		r.Agent.WaitServices(slices.Sorted(slices.Values(append(ids, ofNames...)))...)
	}
	r.Agent.WaitCheck("silent-ttl", "passing")
	r.rewriteState(recorded, state.renames)
	before := readRawBuckets(t, d.StateDir)
	d.Start()

	t.Log("leases.json: the pending revocations are carried out, and the rest is resumed")
	for _, token := range state.retiring {
		r.WaitRevoked(token)
	}
	status := d.WaitReady()
	for role, token := range state.current {
		if got := status.Current(role); got.Fingerprint != token.Fingerprint() || got.Expires.IsZero() {
			t.Errorf("the %s token is %+v, want the stored %s with its expiry", role, got, token.Fingerprint())
		}
	}

	t.Log("meta and entries: the data directory is another one, so what it lacks is restored")
	r.Agent.WaitCheck("lost-ttl", "critical")
	row := r.Agent.Catalog().Services["lost"]
	if got := fmt.Sprint(row["Port"], row["Tags"], row["Meta"]); got != "8080 [blue] map[team:web]" {
		t.Errorf("the restored service is %v", row)
	}
	t.Log("held: an entry on an earlier token is in scope")
	r.Agent.WaitStoredOn(current, "service/on-earlier-token", "service/lost")
	t.Log("departed: its row goes without the grace, which holds for another")
	waitServices("declared-dropped", "declared-kept", "lost", "on-earlier-token", "silent", "unrecorded")
	t.Log("deadlines: the TTL ends when it was due, before the agent's own timer")
	d.WaitEvent("expire-ttl", "silent-ttl")
	r.Agent.WaitCheck("silent-ttl", "critical")
	if r.named {
		r.wantNamesResumed(state)
	}

	d.Stop()
	after := readRawBuckets(t, d.StateDir)
	for _, name := range []string{"meta", "entries", "declared", "held", "tombstones", "named", "workloads",
		"deleted"} {
		for key := range before[name] {
			if after[name][key] == "" {
				t.Errorf("the bucket %s has lost %s", name, key)
			}
		}
	}

	t.Log("declared and tombstones: after the grace, the service without a file goes and the tombstone is cleared")
	t.Log("spared: the orphan that was put back stays")
	d.Flags = append(d.Flags, "-grace", "100ms")
	d.Start()
	d.WaitReady()
	waitServices("declared-kept", "lost", "on-earlier-token", "silent")
	d.WaitEvent("clear-tombstone", "deleted")

	r.wantRecordedHistory(recorded)
	if err := none(slices.Concat(r.vaultProxy.Requests("/v1/auth/approle/login"), r.vaultProxy.Requests("/v1/consul/creds/"))); err != nil {
		t.Errorf("the stored login and leases were not enough: %v", err)
	}
	if _, err := os.Stat(r.Path("handed-on")); err == nil {
		t.Error("-on-rotate ran again for a token that had been handed on")
	}
	if aside, err := filepath.Glob(filepath.Join(d.StateDir, "*.*.*")); err != nil || len(aside) > 0 {
		t.Errorf("files were set aside: %v, %v", aside, err)
	}
	if r.named {
		r.wantUndoRecordsKept()
	}

	t.Log("the policies that the release printed are enough for a rotation and a renewal")
	r.wantPrintedPoliciesEnough(state)
}

// wantRecordedHistory expects `regkeep log` to begin with every recorded event.
func (r *stateRig) wantRecordedHistory(recorded rawBuckets) {
	r.t.Helper()
	var want []cluster.Event
	for _, key := range slices.Sorted(maps.Keys(recorded["history"])) {
		want = append(want, decodeRecorded[cluster.Event](r.t, recorded["history"][key]))
	}
	got := decodeRecorded[struct{ Events []cluster.Event }](r.t, r.Regkeep("log", "-json", "-state-dir", r.daemon.StateDir).Stdout).Events
	for i := range min(len(got), len(want)) {
		if want[i].Accessor == "" {
			got[i].Accessor = "" // The log fills in an accessor that was learned later.
		}
	}
	if diff := cmp.Diff(want, got[:min(len(got), len(want))]); diff != "" {
		r.t.Errorf("the history differs (-recorded +printed):\n%s", diff)
	}
}
