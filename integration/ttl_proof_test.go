package integration

import (
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// heartbeatRecord registers a TTL check, sends a heartbeat, and returns the file that records it.
func (n *node) heartbeatRecord(id, ttl string) string {
	n.t.Helper()
	n.Agent.Register(n.token, object{"Name": id, "Check": object{"CheckID": id, "TTL": ttl, "Status": "passing"}})
	n.Agent.SetCheck(id, "passing")
	records, err := filepath.Glob(filepath.Join(n.Agent.DataDir, "checks", "state", "*"))
	if err != nil || len(records) != 1 {
		n.t.Fatalf("the records are %v: %v", records, err)
	}
	return records[0]
}

func TestCheckWhoseHeartbeatsLeaveNoRecordIsNotFailed(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	d := n.startDaemon()
	// The agent writes each record under this name first. It takes the heartbeat all the same, and answers 500.
	if err := os.Mkdir(n.heartbeatRecord("beat", "6s")+".tmp", 0o700); err != nil {
		t.Fatal(err)
	}
	beat := func() { _ = n.Agent.Do(http.MethodPut, "/v1/agent/check/pass/beat", nil, nil) }

	cluster.Eventually(t, "the watchdog has come to the check", func() error {
		beat()
		if fails := d.Consul.Requests("/v1/agent/check/fail/"); len(fails) > 0 {
			t.Fatalf("regkeep failed a live check: %v", fails)
		}
		if n.Agent.AllOn(n.token) == nil {
			n.replaceToken()
		}
		if len(d.Events("not-expired")) == 0 {
			return errors.New("it has recorded nothing")
		}
		return nil
	})

	t.Log("once the heartbeats stop, moves do not keep it alive")
	cluster.Eventually(t, "the check has lapsed", func() error {
		if n.Agent.AllOn(n.token) == nil {
			n.replaceToken()
		}
		return n.Agent.CheckIs("beat", "critical")
	})
}

// To regkeep, files that were written before the clock stepped forward look old.
func TestCheckWhoseFilesPredateAStepOfTheClockIsNotFailed(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	record := n.heartbeatRecord("beat", "10m")
	files, _ := filepath.Glob(filepath.Join(n.Agent.DataDir, "checks", "*"))
	for _, file := range append(files, record) {
		if err := os.Chtimes(file, time.Time{}, time.Now().Add(-2*time.Hour)); err != nil {
			t.Fatal(err)
		}
	}
	d := n.startDaemon()
	d.WaitReady()

	n.rotate()

	cluster.Holds(t, 2*time.Second, "the check is passing", func() error { return n.agentCheckIs("beat", "passing") })
}
