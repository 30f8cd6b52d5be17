package integration

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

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

// filesIn lists the entries' files in a folder of the agent's data directory.
func (l *lead) filesIn(folder string) []string {
	paths, _ := filepath.Glob(filepath.Join(l.Agent.DataDir, folder, strings.Repeat("[0-9a-f]", 32)+"*")) // The pattern is well formed.
	return paths
}

func (l *lead) fileOf(service string) string {
	paths := l.filesIn("services")
	return paths[slices.IndexFunc(paths, func(path string) bool { return strings.Contains(l.ReadFile(path), strconv.Quote(service)) })]
}

// The agent deletes a service's file itself when its configuration takes the ID over.
func TestAMissingFileKeepsItsTokenUnlessConsulsConfigurationHasTheService(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	first := l.start(l.tokenLogin("web")...)
	l.Agent.Register(first, object{"Name": "lone"})
	file := l.fileOf("lone")
	content := l.ReadFile(file)
	l.Agent.Register(first, object{"Name": "taken"})
	l.WriteFile(file+".bak", content)
	l.daemon.WaitStatus("the copy is reported", func(s cluster.Status) bool {
		return hasProblem(s, "data-dir", ".bak: it is a second file") && s.Entry("taken").Token != ""
	})
	if err := os.Remove(file + ".bak"); err != nil {
		t.Fatal(err)
	}

	l.daemon.Stop()
	l.Agent.Config = fmt.Sprintf(`service { name = "taken" token = %q }`, l.Mint(l.policy).Secret)
	l.Agent.Reload()
	if err := os.Remove(file); err != nil {
		t.Fatal(err)
	}
	l.daemon.Start()
	l.daemon.WaitStatus("only the missing file is reported", func(s cluster.Status) bool {
		return hasProblem(s, "data-dir", "service lone has lost its file", "(1 missing in all)") && s.Entry("taken").Origin == "config"
	})
	if result := l.daemon.Run("rotate", "-revoke-now"); result.Code != 1 || !strings.Contains(result.Stderr, "lone") || !l.Alive(first) {
		t.Fatalf("the token was not kept: %+v", result)
	}

	l.WriteFile(file, content)
	l.WaitRevoked(first)
	l.daemon.WaitHealthy()
	l.Agent.WaitAllOn(l.ReadToken(l.sink))
}

func TestWhatWasDeregisteredStaysGoneThoughItsFileIsBack(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	first := l.start(l.tokenLogin("web")...)
	web := withCheck("web", "web")
	web["Connect"] = object{"SidecarService": object{"Check": object{"CheckID": "proxy-ttl", "TTL": "1h"}}}
	l.Agent.Register(first, web)
	l.Agent.As(first.Secret).Put("/v1/agent/check/register", object{"Name": "extra", "ServiceID": "web", "TTL": "1h"})
	l.Agent.WaitCheck("extra", "critical")
	backup := map[string]string{}
	for _, path := range slices.Concat(l.filesIn("services"), l.filesIn("checks")) {
		backup[path] = l.ReadFile(path)
	}
	l.Agent.Deregister("web-sidecar-proxy")
	l.Agent.Put("/v1/agent/check/deregister/extra", nil)
	l.Agent.WaitServices("web", "web-1", "web-2")
	wantGone := func() {
		t.Helper()
		var checks map[string]object
		l.Agent.Get("/v1/agent/checks", &checks)
		if err := l.Agent.ServicesAre("web", "web-1", "web-2"); err != nil || len(checks) != 3 {
			t.Fatalf("%v; the agent's checks are %v", err, checks)
		}
	}

	for path, content := range backup {
		l.WriteFile(path, content)
	}
	l.daemon.Run("rotate")
	l.daemon.WaitStatus("the files of the sidecar and of both checks are reported", func(s cluster.Status) bool {
		return hasProblem(s, "data-dir", "(3 in all), which is not registered")
	})
	l.Agent.WaitStoredOn(l.ReadToken(l.sink), "service/web")
	wantGone()

	t.Log("nor does a wipe bring them back")
	l.Agent.Wipe()
	l.Agent.Start()
	l.Agent.WaitStoredOn(l.ReadToken(l.sink), "service/web", "service/web-1", "service/web-2")
	l.daemon.WaitHealthy()
	wantGone()
}

func TestAServiceWithAnotherFileKeepsItsTokenWhileItsCheckWaitsForAProbe(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	first := l.start(l.tokenLogin("web")...)
	l.Agent.Register(first, object{"Name": "slow", "Port": 8080, "Check": object{"TCP": l.Agent.Host + ":18500", "Interval": "1h"}})
	l.daemon.Rotate()
	second := l.ReadToken(l.sink)
	l.Agent.WaitStoredOn(second, "service/slow")

	file := l.fileOf("slow")
	l.WriteFile(file, strings.Replace(l.ReadFile(file), `"Port":8080`, `"Port":80`, 1))
	result := l.daemon.Run("rotate", "-revoke-now")
	if result.Code != 1 || !strings.Contains(result.Stdout, "another address or port") || !l.Alive(second) {
		t.Errorf("the token was not kept: %s", result)
	}
}
