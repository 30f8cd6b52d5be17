package integration

import (
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"regkeep/integration/cluster"
)

// reloadedNode is a daemon with a token from Vault, a sink, a command and a gateway.
type reloadedNode struct {
	*cluster.Cluster
	daemon *cluster.Daemon
	vault  *cluster.Proxy
	gate   *gate
}

// The command notes its start and its end, and waits between them while there is a file "hold".
const reloadedSettings = `
vault_creds = "consul/creds/web"
token_sink  = "DIR/sink"
on_rotate   = "cd DIR; echo start >>runs; while [ -e hold ]; do sleep 0.05; done; echo end >>runs"
overlap     = "2s"
grace       = "2s"
`

func startReloadedNode(t *testing.T) *reloadedNode {
	c := cluster.Start(t, cluster.Options{AgentPolicy: cluster.BlindCleanupPolicy}) // so the agent removes no orphan
	vault := c.StartVault()
	vault.AddRole("web", cluster.NodeChecksPolicy(c.Agent.Node), time.Hour, time.Hour)
	n := &reloadedNode{Cluster: c, vault: c.StartProxy(vault.URL), gate: newGate(t, c.Sandbox)}
	n.daemon = c.Agent.StartDaemon(append(n.gate.flags(),
		"-config", c.WriteFile("regkeep.hcl", strings.ReplaceAll(reloadedSettings, "DIR", c.Dir)),
		"-vault-addr", n.vault.URL, "-vault-token-file", c.WriteFile("vault-token", vault.NewToken(time.Hour, "web")),
	)...)
	n.daemon.WaitEvent("on-rotate", "registration")
	c.Agent.RegisterPassing(n.current(), "web-1", "web-2")
	n.daemon.WaitPass()
	return n
}

func (n *reloadedNode) current() cluster.Token { return n.ReadToken(n.Path("sink")) }

// repeat calls f at each tick until the test ends.
func repeat(t *testing.T, tick time.Duration, f func()) {
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() {
		for ticks := time.Tick(tick); t.Context().Err() == nil; <-ticks {
			f()
		}
	})
}

// keepReloading sends SIGHUP every 100 ms until the test ends. Meanwhile the daemon must be ready,
// and its gateway must answer.
func (n *reloadedNode) keepReloading(t *testing.T) {
	repeat(t, 100*time.Millisecond, func() { n.daemon.Signal(syscall.SIGHUP) })
	var failed sync.Once
	repeat(t, 25*time.Millisecond, func() {
		ready := n.gate.askAt(n.gate.metricsAt, "", http.MethodGet, "/readyz", "")
		passed := n.gate.ask(http.MethodGet, "/v1/agent/service/web-1", "")
		if ready.status != http.StatusOK || passed.status != http.StatusOK {
			failed.Do(func() { t.Errorf("/readyz says %q, and the gateway %.100q", ready.body, passed.body) })
		}
	})
}

func (n *reloadedNode) waitReloads(t *testing.T, more int) {
	count := func() int { return strings.Count(n.daemon.Stderr(), "settings reloaded") }
	want := count() + more
	cluster.Eventually(t, "the daemon has reloaded", func() error {
		if got := count(); got < want {
			return fmt.Errorf("it has %d times, of %d", got, want)
		}
		return nil
	})
}

// traces lists every write to Consul and every request to Vault, and when each file was last written.
func (n *reloadedNode) traces(t *testing.T) (traces []string) {
	for _, request := range slices.Concat(n.daemon.Consul.Writes(), n.vault.Requests("")) {
		traces = append(traces, request.Method+" "+request.Path)
	}
	for _, root := range []string{n.daemon.StateDir, n.Path("sink"), n.Path("runs")} {
		err := filepath.Walk(root, func(path string, info fs.FileInfo, err error) error {
			if err == nil {
				traces = append(traces, fmt.Sprint(path, " ", info.ModTime()))
			}
			return err
		})
		if err != nil {
			t.Fatal(err)
		}
	}
	return traces
}

func (n *reloadedNode) succeed(t *testing.T, command string, flags ...string) {
	t.Helper()
	if result := n.daemon.Run(command, append(flags, "-timeout", "20s")...); result.Code != 0 {
		t.Fatalf("%s: %s", command, result)
	}
}

func TestReloadsDisturbNothing(t *testing.T) {
	t.Parallel()
	n := startReloadedNode(t)
	t.Run("nothing is written", n.writesNothing)
	t.Run("rotate", n.rotates)
	t.Run("evict", n.evicts)
	t.Run("graces go on", n.gracesGoOn)
	t.Run("the command runs on", n.commandRunsOn)
	t.Run("notices stay", n.noticesStay)
}

func (n *reloadedNode) writesNothing(t *testing.T) {
	before := n.traces(t)
	n.keepReloading(t)
	n.waitReloads(t, 10)
	if diff := cmp.Diff(before, n.traces(t)); diff != "" {
		t.Error(diff)
	}
}

// reloadInNextMove makes sure that a reload comes while an entry moves.
func (n *reloadedNode) reloadInNextMove(t *testing.T) {
	var once sync.Once
	n.daemon.Consul.Before("/v1/agent/service/register", func(cluster.Request) {
		once.Do(func() { n.daemon.Signal(syscall.SIGHUP) })
	})
	n.daemon.Consul.Delay("/v1/agent/service/register", 250*time.Millisecond)
	t.Cleanup(n.daemon.Consul.Heal)
}

func (n *reloadedNode) rotates(t *testing.T) {
	n.reloadInNextMove(t)
	for rotation := range 3 {
		if rotation == 1 {
			n.keepReloading(t)
		}
		old := n.current()
		n.succeed(t, "rotate", "-revoke-now")
		mints := len(n.vault.Requests("/v1/consul/creds/"))
		if err := n.Agent.AllOn(n.current()); err != nil || n.Alive(old) || mints != rotation+2 {
			t.Errorf("rotation %d: %d mints so far; the old token lives: %t; %v", rotation+1, mints, n.Alive(old), err)
		}
	}
}

func (n *reloadedNode) evicts(t *testing.T) {
	n.reloadInNextMove(t)
	for eviction, id := range []string{"db-1", "db-2", "db-3"} {
		if eviction == 1 {
			n.keepReloading(t)
		}
		leaked := n.Mint(`service "db" { policy = "write" }`)
		n.Agent.Register(leaked, object{"ID": id, "Name": "db"})
		n.succeed(t, "evict", "-accessor", leaked.Accessor, "-to", "registration")
		if err := n.Agent.StoredOn(n.current(), "service/"+id); err != nil {
			t.Error(err)
		}
	}
}

// gracesGoOn has the grace of an orphan and the overlap of a lease, each as long as twenty reloads.
func (n *reloadedNode) gracesGoOn(t *testing.T) {
	old := n.current()
	n.succeed(t, "rotate")
	n.keepReloading(t)
	n.Agent.WriteCatalog("Service", object{"ID": "orphan", "Service": "web"})
	cluster.Eventually(t, "both are over", func() error {
		if _, listed := n.Agent.Catalog().Services["orphan"]; listed || n.Alive(old) {
			return fmt.Errorf("the orphan is listed: %t; the old lease lives: %t", listed, n.Alive(old))
		}
		return nil
	})
}

func (n *reloadedNode) commandRunsOn(t *testing.T) {
	waitRuns := func(ending string) {
		cluster.Eventually(t, "the command has noted its "+ending, func() error {
			if runs := n.ReadFile(n.Path("runs")); !strings.HasSuffix(runs, ending+"\n") {
				return fmt.Errorf("it has noted %q", runs)
			}
			return nil
		})
	}
	n.WriteFile("runs", "")
	hold := n.WriteFile("hold", "")
	n.succeed(t, "rotate")
	waitRuns("start")
	n.keepReloading(t)
	n.waitReloads(t, 3)
	if err := os.Remove(hold); err != nil {
		t.Fatal(err)
	}
	waitRuns("end")
	if runs := n.ReadFile(n.Path("runs")); runs != "start\nend\n" {
		t.Errorf("the command has noted %q", runs)
	}
}

// noticesStay has the agent lose its data. A service without a check is then not restored,
// and the restoring of another overwrites its owner.
func (n *reloadedNode) noticesStay(t *testing.T) {
	const register = "/v1/agent/service/register"
	d, owner := n.daemon, n.Agent.As(n.Mint(cluster.RegistrationPolicy(n.Agent.Node)).Secret)
	n.Agent.Register(n.current(), object{"ID": "unchecked", "Name": "web"})
	d.WaitPass()
	var once sync.Once
	d.Consul.Before(register, func(r cluster.Request) {
		if strings.Contains(r.Body, `"web-1"`) {
			once.Do(func() {
				_ = owner.Do(http.MethodPut, register, object{"ID": "web-1", "Name": "web", "Port": 1}, nil)
				d.Consul.Answer(register, http.StatusInternalServerError, "no repair")
			})
		}
	})
	n.Agent.Wipe()
	n.Agent.Start()
	d.WaitProblem("race")
	d.WaitProblem("restore")

	n.WriteFile("regkeep.hcl", n.ReadFile(n.Path("regkeep.hcl"))+`exclude = "other"`)
	reloads := strings.Count(d.Stderr(), "settings reloaded")
	d.Signal(syscall.SIGHUP)
	d.WaitStatus("the daemon has reloaded", func(cluster.Status) bool {
		return strings.Count(d.Stderr(), "settings reloaded") > reloads
	})
	problems := d.WaitPass().Problems
	for _, code := range []string{"race", "restore"} {
		if !slices.ContainsFunc(problems, func(p cluster.Problem) bool { return p.Code == code }) {
			t.Errorf("the %s notice is gone: %v", code, problems)
		}
	}
}
