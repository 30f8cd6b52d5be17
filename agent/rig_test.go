package agent

import (
	"context"
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"regkeep/agent/config"
	"regkeep/agent/control"
	"regkeep/integration/cluster"
	"regkeep/registry"
	"regkeep/registry/datadir"
	"regkeep/tokens/problem"
	"regkeep/tokens/wait"
)

// node is a Consul and a Vault in memory, and the files of a daemon beside them.
// Vault's tokens are lease-1, lease-2 and so on. The token "owner" is someone else's.
type node struct {
	*cluster.StandIn
	vault   *cluster.StandInVault
	t       *testing.T
	dir     string
	hangups chan os.Signal
	// flags and env are given to the daemon beside its settings file.
	flags []string
	env   map[string]string
}

func newNode(t *testing.T, o cluster.StandInOptions) *node {
	o.Version = "1.16.4"
	n := &node{StandIn: cluster.NewStandIn(t, o), t: t, dir: t.TempDir(), hangups: make(chan os.Signal)}
	n.vault = cluster.NewStandInVault(n.StandIn)
	n.flags = []string{"-config", n.path("regkeep.hcl"), "-state-dir", n.path("state"), "-real-time=false"}
	n.env = map[string]string{"VAULT_ADDR": "http://vault.test", "VAULT_TOKEN": "vault-token"}
	n.Mint("owner")
	return n
}

// rig is a daemon without listeners, on a test's own clock.
type rig struct {
	*node
	daemon *daemon
	mirror *datadir.Mirror
	wake   wait.Signal
	stop   func()
	// agentDown has the Consul agent refuse connections.
	agentDown atomic.Bool
	// hidesName has it answer as an old agent does to a token without agent:read.
	hidesName atomic.Bool
}

// fromVault is the settings of a node with one token.
const fromVault = "vault_creds = \"consul/creds/web\"\n"

// withRig runs a test in a bubble. The mirror is made outside, since its threads wait in the kernel.
func withRig(t *testing.T, settings string, test func(*rig)) {
	t.Helper()
	mirror, err := datadir.Dir{Path: t.TempDir(), NoRealTime: true}.Follow(func() {})
	if err != nil {
		t.Fatal(err)
	}
	defer mirror.Close()
	synctest.Test(t, func(t *testing.T) {
		r := &rig{mirror: mirror, wake: wait.NewSignal()}
		r.node = newNode(t, cluster.StandInOptions{
			DataDir: mirror.Path, WriteTime: 8 * time.Millisecond, FilesChanged: r.wake.Notify,
		})
		r.flags = append(r.flags, "-consul-data-dir", mirror.Path)
		r.writeSettings(settings)
		r.start()
		defer func() { r.stop() }()
		test(r)
	})
}

// start starts a daemon on the state that an earlier one has left, and gives it a second.
func (r *rig) start() {
	d := newDaemon(r.options())
	d.network.StandIn, d.wake, d.dataDir.given = r, r.wake, r.mirror.Dir
	d.dataDir.current.Store(r.mirror)
	if err := d.open(); err != nil {
		r.t.Fatal(err)
	}
	stopRunning := inBackground(r.t.Context(), func(ctx context.Context) { r.must(d.run(ctx)) })
	r.daemon, r.stop = d, sync.OnceFunc(func() {
		stopRunning()
		time.Sleep(time.Minute) // for writes that outlive their caller
		d.dataDir.current.Store(nil)
		d.close()
	})
	time.Sleep(time.Second)
}

func (n *node) options() Options {
	return Options{
		Version: "test", Load: n.load, Reload: n.hangups, Logs: io.Discard,
		Resume: func(host string) (*config.Settings, bool) { return n.loader().Resume(n.getenv, host) },
	}
}

func (n *node) must(err error) {
	n.t.Helper()
	if err != nil {
		n.t.Error(err)
	}
}

// wantError expects an error that has some words.
func (n *node) wantError(err error, words string) {
	n.t.Helper()
	if err == nil || !strings.Contains(err.Error(), words) {
		n.t.Errorf("got %v, want an error with %q", err, words)
	}
}

func (n *node) path(name string) string { return filepath.Join(n.dir, name) }

// readFile returns "" for a file that is missing.
func (n *node) readFile(name string) string {
	text, _ := os.ReadFile(n.path(name))
	return string(text)
}

func (n *node) writeFile(name, text string) { n.must(os.WriteFile(n.path(name), []byte(text), 0o600)) }

// writeSettings puts the node's directory in place of DIR.
func (n *node) writeSettings(text string) {
	n.writeFile("regkeep.hcl", strings.ReplaceAll(text, "DIR", n.dir))
}

func (n *node) loader() *config.Loader {
	fs := flag.NewFlagSet("", flag.ContinueOnError)
	loader := config.Bind(fs, config.Agent)
	n.must(fs.Parse(n.flags))
	return loader
}

func (n *node) getenv(name string) string { return n.env[name] }

func (n *node) load() (*config.Settings, error) { return n.loader().Load(n.getenv) }

// reload returns when the daemon has taken up the settings.
func (r *rig) reload(settings string) {
	r.writeSettings(settings)
	r.hangups <- syscall.SIGHUP
	synctest.Wait()
}

// RoundTrip takes each of the daemon's requests to its server.
func (r *rig) RoundTrip(request *http.Request) (*http.Response, error) {
	switch {
	case request.URL.Host == "vault.test":
		return r.vault.RoundTrip(request)
	case request.URL.Host == "hangs.test:8500":
		wait.Sleep(request.Context(), 30*time.Second)
		return nil, context.DeadlineExceeded
	case r.agentDown.Load():
		return nil, &net.OpError{Op: "dial", Err: syscall.ECONNREFUSED}
	case request.URL.Host == "other.test:8500" && request.URL.Path == "/v1/agent/self":
		_, self := r.Do("owner", http.MethodGet, request.URL.Path, "")
		w := httptest.NewRecorder()
		_, _ = w.WriteString(strings.ReplaceAll(self, cluster.StandInNode, "other"))
		return w.Result(), nil
	case r.hidesName.Load() && request.URL.Path == "/v1/agent/self":
		w := httptest.NewRecorder()
		http.Error(w, "Permission denied", http.StatusForbidden)
		return w.Result(), nil
	}
	return r.StandIn.RoundTrip(request)
}

func (r *rig) current() string {
	return r.daemon.keepers.Now().StateOf(registry.RegistrationRole).Current.Reveal()
}

// register registers a service with a passing TTL check.
func (n *node) register(token, id string) {
	n.t.Helper()
	n.put(token, "/v1/agent/service/register", fmt.Sprintf(`{"Name":%q,"Check":{"TTL":"24h","Status":"passing"}}`, id))
}

// strand registers a service under the token "dead", and revokes that. Its health is then frozen.
func (n *node) strand(id string) {
	n.t.Helper()
	n.Mint("dead")
	n.register("dead", id)
	n.Revoke("dead")
	n.put("owner", "/v1/agent/check/fail/service:"+id, "")
}

func (n *node) put(token, path, body string) {
	n.t.Helper()
	if status, answer := n.Do(token, http.MethodPut, path, body); status != http.StatusOK {
		n.t.Fatalf("%s: %s", path, answer)
	}
}

// wantOn expects a service to be on a token.
func (n *node) wantOn(id, token string) {
	n.t.Helper()
	if got := n.Entries()["service/"+id].Token; got != token {
		n.t.Errorf("%s is on %q, want %q", id, got, token)
	}
}

// wantRevoked expects a lease to be alive, or to have been revoked with no entry on it.
func (n *node) wantRevoked(token string, want bool) {
	n.t.Helper()
	if entries, revoked := n.vault.Revocation(token); revoked != want || len(entries) > 0 {
		n.t.Errorf("%s is revoked: %t, under %v", token, revoked, entries)
	}
}

func (r *rig) wantWell() {
	r.t.Helper()
	if status := r.daemon.Status(); status.Troubled() {
		r.t.Errorf("the status is %+v", status)
	}
}

func (r *rig) wantProblem(code problem.Code) {
	r.t.Helper()
	if problems := r.daemon.Status().Problems; !code.In(problems) {
		r.t.Errorf("no problem is %s: %v", code, problems)
	}
}

// within returns the context of a request that may take so long.
func (r *rig) within(limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(r.t.Context(), limit)
	r.t.Cleanup(cancel)
	return ctx
}

// get asks the listener of -http.
func (r *rig) get(path string) (int, string) {
	w := httptest.NewRecorder()
	r.daemon.httpHandler().ServeHTTP(w, httptest.NewRequestWithContext(r.t.Context(), http.MethodGet, path, nil))
	return w.Code, w.Body.String()
}

func (r *rig) rotate(asked control.RotateOptions) *control.Rotation {
	r.t.Helper()
	rotation, err := r.daemon.Rotate(r.within(30*time.Second), asked)
	if err != nil {
		r.t.Fatalf("rotate: %v", err)
	}
	return rotation
}
