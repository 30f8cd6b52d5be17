package integration

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

func TestEntriesWhoseFilesAreLostComeBack(t *testing.T) {
	startEarly(t, loseFiles)
}

func loseFiles(t *testing.T) {
	n := newNode(t)
	n.Agent.RegisterPassing(n.token, "web-1", "left")
	d := n.startDaemon()
	n.Agent.Deregister("left")
	waitEntries := func(count int) {
		d.WaitStatus("the log has the entries", func(s cluster.Status) bool { return len(s.Entries) == count })
		d.WaitPass()
	}
	remove := func(folders ...string) (err error) {
		for _, folder := range folders {
			err = errors.Join(err, os.RemoveAll(filepath.Join(n.Agent.DataDir, folder)))
		}
		return err
	}
	waitReport := func(text string) {
		d.WaitStatus("regkeep reports: "+text, func(s cluster.Status) bool {
			return slices.ContainsFunc(s.Problems, func(p cluster.Problem) bool { return strings.Contains(p.Message, text) })
		})
	}
	loseUnderTheAgent := func() {
		if err := remove("services", "checks"); err != nil {
			t.Fatal(err)
		}
		waitReport("whose files are lost")
	}
	for _, c := range []struct {
		name       string
		beforeStop func()
		whileDown  func() error
	}{
		{"both folders", func() {}, func() error { return remove("services", "checks") }},
		{"the services", func() {}, func() error { return remove("services") }},
		{"the checks", func() {}, func() error { return remove("checks") }},
		{"a file emptied by a power cut", func() {}, func() error {
			files, err := filepath.Glob(filepath.Join(n.Agent.DataDir, "services", "*"))
			if len(files) != 1 {
				return fmt.Errorf("the files are %v: %w", files, err)
			}
			d.Kill()
			defer d.Start()
			return os.Truncate(files[0], 0)
		}},
		{"both folders, under the running agent", loseUnderTheAgent, func() error { return nil }},
	} {
		t.Log(c.name)
		n.Agent.SetCheck("web-1-ttl", "passing")
		n.Agent.WaitCheck("web-1-ttl", "passing")
		waitEntries(1)
		c.beforeStop()
		n.Agent.Stop()
		d.WaitProblem("consul-agent")
		if err := c.whileDown(); err != nil {
			t.Fatal(err)
		}
		n.Agent.Start()

		n.Agent.WaitCheck("web-1-ttl", "critical")
		n.Agent.WaitServices("web-1")
		n.Agent.WaitAllOn(n.token)
		d.WaitHealthy()
	}

	t.Log("what its owner deregisters after the loss stays gone")
	loseUnderTheAgent()
	n.Agent.Deregister("web-1")
	d.WaitEvent("not-restored", "web-1")
	waitReport("unless it was deregistered")
	waitEntries(0)
	n.Agent.WaitServices()
}
