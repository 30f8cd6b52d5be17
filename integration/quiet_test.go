package integration

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// fileStates describes each file below the directories, so that any write shows.
func (n *node) fileStates(dirs ...string) snapshot {
	n.t.Helper()
	states := snapshot{}
	for _, dir := range dirs {
		err := filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
			if err != nil {
				return err
			}
			states[path] = info.ModTime().String()
			if info.Mode().IsRegular() {
				states[path] = fmt.Sprintf("%s %x", info.ModTime(), sha256.Sum256([]byte(n.ReadFile(path))))
			}
			return nil
		})
		if err != nil {
			n.t.Fatal(err)
		}
	}
	return states
}

// startAndRotate starts a daemon beside a few services, and waits until it has finished one rotation.
func (n *node) startAndRotate() *cluster.Daemon {
	n.t.Helper()
	n.registerOverridable()
	n.registerSidecar()
	d := n.startDaemon("-overlap", "1s")
	n.rotate()
	d.WaitStatus("the rotation is over", func(s cluster.Status) bool {
		return s.Code == 0 && s.Entry("web-1").Token == n.token.Fingerprint() &&
			!slices.ContainsFunc(s.Tokens, func(t cluster.TokenStatus) bool { return t.State != "current" })
	})
	return d
}

// watchForWrites lets the daemon finish a pass. The result returns an error once
// anything has been written after that, to Consul or to disk.
func (n *node) watchForWrites(d *cluster.Daemon) (quiet func() error) {
	n.t.Helper()
	d.WaitPass()
	watched := []string{d.StateDir, filepath.Join(n.Agent.DataDir, "services"), filepath.Join(n.Agent.DataDir, "checks")}
	before, writes := n.fileStates(watched...), len(d.Consul.Writes())
	return func() error {
		return errors.Join(none(d.Consul.Writes()[writes:]), n.fileStates(watched...).sameAs(before))
	}
}

// This ends before the first routine token probe. TestSoakQuietThroughTokenProbes goes on.
func TestPromise7Quiet(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	d := n.startAndRotate()
	quiet := n.watchForWrites(d)

	for _, tag := range []string{"original", "primary", "replica"} {
		n.overrideTag(tag)
		cluster.Holds(t, aWhile, "nothing is written", func() error { return errors.Join(quiet(), n.tagIs(tag)) })
	}
	d.WaitHealthy()
}

// The harness searches the output of every regkeep command in every test. This
// one makes the output as wordy, and the errors as revealing, as it can.
func TestPromise8SecretsStayPut(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	roleID, secretID := l.vault.NewAppRole(time.Hour, time.Hour, "web")
	first := l.start("-log-level", "trace",
		"-vault-role-id-file", l.WriteFile("role-id", roleID), "-vault-secret-id-file", l.WriteFile("secret-id", secretID))
	header := l.Secret("a check's header", cluster.UUID())
	l.Agent.Register(first, object{"Name": "private", "Check": object{
		"HTTP": "http://" + l.ClaimHost() + ":1/", "Interval": "10s", "Header": object{"Authorization": []string{header}},
	}})
	l.strand("theirs")
	l.daemon.Rotate("-revoke-now", "-json")
	l.ReadToken(l.sink)
	l.WriteFile(l.cleanupFile, l.Secret("a token that Consul does not know", cluster.UUID()))
	l.daemon.WaitProblem("token-invalid")
	for _, request := range l.vaultProxy.Requests("") {
		l.Secret("regkeep's Vault token", request.Header.Get("X-Vault-Token"))
	}

	for _, command := range [][]string{{"status", "-all"}, {"status", "-json"}, {"log"}, {"log", "-json"}} {
		result := l.daemon.Run(command[0], command[1:]...)
		if !strings.Contains(result.Stdout, "private") {
			t.Errorf("regkeep %v does not mention the service: %s", command, result)
		}
		l.ForbidSecrets(fmt.Sprint("regkeep ", command), result.String())
	}
	l.daemon.Stop()
	l.ForbidSecrets("the daemon's log", l.daemon.Stderr())

	err := filepath.Walk(l.daemon.StateDir, func(path string, info fs.FileInfo, err error) error {
		if err == nil && info.Mode().Perm()&0o077 != 0 {
			t.Errorf("%s has mode %s", path, info.Mode())
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}
