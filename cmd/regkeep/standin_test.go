package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"regkeep/integration/cluster"
)

// terminal runs commands in this process. The test fails if one prints a secret that the sandbox knows.
type terminal struct {
	*cluster.Sandbox
	t *testing.T
}

// newTerminal hides the developer's own servers and tokens, so its tests cannot be parallel.
func newTerminal(t *testing.T) terminal {
	t.Helper()
	for _, setting := range os.Environ() {
		name, _, _ := strings.Cut(setting, "=")
		if prefix, _, _ := strings.Cut(name, "_"); slices.Contains([]string{"CONSUL", "VAULT", "NOMAD", "NOTIFY"}, prefix) {
			t.Setenv(name, "")
		}
	}
	s := terminal{cluster.NewSandbox(t), t}
	t.Setenv("HOME", s.Dir)
	return s
}

func (s terminal) regkeep(args ...string) cluster.Result {
	s.t.Helper()
	// A daemon that starts when it should refuse ends with exit code 0, and does not hang the test.
	ctx, cancel := context.WithTimeout(s.t.Context(), cluster.Patience)
	defer cancel()
	var stdout, stderr sharedText
	code := run(ctx, args, console{&stdout, &stderr})
	result := cluster.Result{Code: code, Stdout: stdout.String(), Stderr: stderr.String()}
	s.ForbidSecrets("regkeep "+args[0], result.String())
	return result
}

// sharedText may be read while a command writes to it.
type sharedText struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (s *sharedText) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.Write(p)
}

func (s *sharedText) String() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.String()
}

// standInNode is a terminal beside a Consul in memory, with a token in a file.
type standInNode struct {
	terminal
	consul    *cluster.StandIn
	consulURL string
	token     cluster.Token // the one in tokenFile
	tokenFile string
	stateDir  string
	daemonLog sharedText
}

func newStandInNode(t *testing.T) *standInNode {
	t.Helper()
	s := newTerminal(t)
	consul := cluster.NewStandIn(t, cluster.StandInOptions{DataDir: t.TempDir(), Version: "1.16.4"})
	n := &standInNode{
		terminal: s, consul: consul, consulURL: cluster.ServeStandIn(t, consul),
		tokenFile: s.Path("token"), stateDir: s.Path("state"),
	}
	n.token = n.mint()
	n.WriteFile(n.tokenFile, n.token.Secret+"\n")
	return n
}

func (n *standInNode) mint() cluster.Token {
	token := cluster.Token{Secret: n.Secret("a Consul token", cluster.UUID())}
	n.consul.Mint(token.Secret)
	return token
}

func (n *standInNode) put(path string, body cluster.JSON) {
	n.t.Helper()
	text, err := json.Marshal(body)
	if err != nil {
		n.t.Fatal(err)
	}
	if status, answer := n.consul.Do(n.token.Secret, http.MethodPut, path, string(text)); status != http.StatusOK {
		n.t.Fatalf("%s: %s", path, answer)
	}
}

// startDaemon runs `regkeep agent` until the test ends, and returns its status once it is ready.
func (n *standInNode) startDaemon(flags ...string) cluster.Status {
	n.t.Helper()
	args := append([]string{
		"agent", "-state-dir", n.stateDir, "-consul-addr", n.consulURL, "-consul-data-dir", n.consul.DataDir,
		"-real-time=false",
	}, flags...)
	ended := make(chan int)
	go func() { ended <- run(n.t.Context(), args, console{&n.daemonLog, &n.daemonLog}) }()
	n.t.Cleanup(func() {
		if code := <-ended; code != exitOK || n.t.Failed() {
			n.t.Errorf("the daemon ended with exit code %d:\n%.5000s", code, &n.daemonLog)
		}
		n.ForbidSecrets("the daemon's log", n.daemonLog.String())
	})
	return n.waitStatus("regkeep is ready", func(s cluster.Status) bool { return s.Ready })
}

// ask runs a command against the daemon.
func (n *standInNode) ask(command string, flags ...string) cluster.Result {
	n.t.Helper()
	return n.regkeep(append([]string{command, "-state-dir", n.stateDir}, flags...)...)
}

func (n *standInNode) waitStatus(what string, ok func(cluster.Status) bool) (status cluster.Status) {
	n.t.Helper()
	cluster.Eventually(n.t, what, func() error {
		result := n.ask("status", "-json")
		status = cluster.Status{Code: result.Code}
		if json.Unmarshal([]byte(result.Stdout), &status) != nil || !ok(status) {
			return errors.New(result.String())
		}
		return nil
	})
	return status
}
