package agent

import (
	"context"
	"flag"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"regkeep/agent/config"
	"regkeep/agent/control"
	"regkeep/integration/cluster"
	"regkeep/registry"
	"regkeep/registry/datadir"
)

// rig is a daemon, without listeners, beside a Consul and a Vault in memory.
// Vault's tokens are lease-1, lease-2 and so on.
type rig struct {
	*cluster.StandIn
	vault   *cluster.StandInVault
	t       *testing.T
	daemon  *daemon
	dir     string
	dataDir datadir.Dir
	hangups chan os.Signal
}

// fromVault is the settings of a node with one token.
const fromVault = "vault_creds = \"consul/creds/web\"\n"

// withRig runs a test in a bubble. The mirror is made outside, since its threads wait in the kernel.
func withRig(t *testing.T, settings string, test func(*rig)) {
	t.Helper()
	dataDir := datadir.Dir{Path: t.TempDir(), NoRealTime: true}
	mirror, err := dataDir.Follow(func() {})
	if err != nil {
		t.Fatal(err)
	}
	defer mirror.Close()
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, dir: t.TempDir(), dataDir: dataDir, hangups: make(chan os.Signal)}
		r.writeSettings(settings)
		r.daemon = newDaemon(Options{Load: r.load, Reload: r.hangups, Logs: io.Discard,
			Resume: func() (*config.Settings, bool) { return nil, false }})
		r.StandIn = cluster.NewStandIn(t, cluster.StandInOptions{
			DataDir: dataDir.Path, Version: "1.16.4", WriteTime: 8 * time.Millisecond, FilesChanged: r.daemon.wake.Notify,
		})
		r.vault = cluster.NewStandInVault(r.StandIn)
		r.Mint("owner")
		r.daemon.network.StandIn = r
		r.daemon.dataDir.given = dataDir
		r.daemon.dataDir.current.Store(mirror)
		if err := r.daemon.open(); err != nil {
			t.Fatal(err)
		}
		defer func() {
			r.daemon.dataDir.current.Store(nil)
			r.daemon.close()
		}()

		ctx, cancel := context.WithCancel(t.Context())
		var running sync.WaitGroup
		running.Go(func() { r.must(r.daemon.run(ctx)) })
		defer func() {
			cancel()
			running.Wait()
			time.Sleep(time.Minute) // for writes that outlive their caller
		}()
		time.Sleep(time.Second)
		test(r)
	})
}

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Error(err)
	}
}

func (r *rig) writeSettings(text string) {
	r.must(os.WriteFile(filepath.Join(r.dir, "regkeep.hcl"), []byte(text), 0o600))
}

func (r *rig) load() (*config.Settings, error) {
	fs := flag.NewFlagSet("", flag.ContinueOnError)
	loader := config.Bind(fs, config.Agent)
	r.must(fs.Parse([]string{
		"-config", filepath.Join(r.dir, "regkeep.hcl"), "-state-dir", filepath.Join(r.dir, "state"),
		"-consul-data-dir", r.dataDir.Path, "-real-time=false",
	}))
	env := map[string]string{"VAULT_ADDR": "http://vault.test", "VAULT_TOKEN": "vault-token"}
	return loader.Load(func(name string) string { return env[name] })
}

// reload returns when the daemon has taken up the settings.
func (r *rig) reload(settings string) {
	r.writeSettings(settings)
	r.hangups <- syscall.SIGHUP
	synctest.Wait()
}

// RoundTrip takes each of the daemon's requests to its server.
func (r *rig) RoundTrip(request *http.Request) (*http.Response, error) {
	if request.URL.Host == "vault.test" {
		return r.vault.RoundTrip(request)
	}
	return r.StandIn.RoundTrip(request)
}

func (r *rig) current() string {
	return r.daemon.keepers.Now().StateOf(registry.RegistrationRole).Current.Reveal()
}

func (r *rig) register(token, id string) {
	r.t.Helper()
	body := fmt.Sprintf(`{"Name":%q,"Check":{"TTL":"24h","Status":"passing"}}`, id)
	if status, answer := r.Do(token, http.MethodPut, "/v1/agent/service/register", body); status != http.StatusOK {
		r.t.Fatalf("register %s: %s", id, answer)
	}
}

// get asks the listener of -http.
func (r *rig) get(path string) (int, string) {
	w := httptest.NewRecorder()
	r.daemon.httpHandler().ServeHTTP(w, httptest.NewRequestWithContext(r.t.Context(), http.MethodGet, path, nil))
	return w.Code, w.Body.String()
}

func (r *rig) rotate(asked control.RotateOptions) *control.Rotation {
	r.t.Helper()
	ctx, cancel := context.WithTimeout(r.t.Context(), 30*time.Second)
	defer cancel()
	rotation, err := r.daemon.Rotate(ctx, asked)
	if err != nil {
		r.t.Fatalf("rotate: %v", err)
	}
	return rotation
}
