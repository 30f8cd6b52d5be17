package tokens

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
	vaultapi "github.com/hashicorp/vault/api"
	"go.uber.org/goleak"

	"regkeep/tokens/internal/vault"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const year = 365 * 24 * time.Hour

// rig is a keeper on fake servers and a fake clock.
type rig struct {
	*servers
	*Keeper
	t     *testing.T
	dir   string
	opts  Options // a nil Source means Vault
	login VaultLogin
	creds string
	sink  string // the path of a FileSink, if any
	// command stands in for the shell, if it is set.
	command  func(context.Context) error
	store    *Store
	stop     func()
	inMemory bool // spares the disk in a test of many leases, and no restart
	file     manualFile
	// loginFileChanged stands in for the watch of the Vault login's files.
	loginFileChanged wait.Signal

	outputMu sync.Mutex
	output   bytes.Buffer
}

func (r *rig) Write(p []byte) (int, error) {
	r.outputMu.Lock()
	defer r.outputMu.Unlock()
	return r.output.Write(p)
}

func (r *rig) logged(text string) int {
	r.outputMu.Lock()
	defer r.outputMu.Unlock()
	return strings.Count(r.output.String(), text)
}

// rigged runs a test with leases of an hour that renewal does not extend.
// Afterwards it checks that no output held a secret.
func rigged(t *testing.T, test func(r *rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		r := &rig{
			t: t, dir: t.TempDir(), creds: credsPath, stop: func() {}, login: VaultLogin{Token: secret.New(givenToken)},
			opts: Options{Role: "registration", Overlap: time.Minute}, loginFileChanged: wait.NewSignal(),
			servers: &servers{
				leaseTTL: time.Hour, leaseMax: time.Hour, loginTTL: year, loginMax: year,
				logins: map[string]*grant{givenToken: newGrant(givenToken, year, year)},
				leases: map[string]*grant{}, known: map[string]bool{},
			},
		}
		defer func() {
			r.stop()
			time.Sleep(time.Hour) // requests that are waited for end
			if r.logged("SECRET") > 0 {
				t.Error("a secret reached the log, the history or a problem")
			}
			if t.Failed() {
				t.Log(r.output.String())
			}
		}()
		test(r)
	})
}

func (r *rig) path(name string) string { return filepath.Join(r.dir, name) }

func (r *rig) newVault(store *Store) *Vault {
	client, err := vaultapi.NewClient(&vaultapi.Config{Address: "http://127.0.0.1:1", HttpClient: &http.Client{Transport: r.servers}, MaxRetries: 2, DisableRedirects: true})
	must(r.t, err)
	config := vaultConfig(client, r.login, store, hclog.New(&hclog.LoggerOptions{Output: r}))
	config.WatchFile = func(ctx context.Context, _ string, changed func()) { relay(ctx, r.loginFileChanged, changed) }
	return &Vault{vault.NewSession(config)}
}

// reopen ends the process, and opens the store as the next one does.
func (r *rig) reopen() {
	r.stop()
	if r.store != nil {
		r.store.Close()
	}
	if r.inMemory {
		r.store = memoryStore()
		return
	}
	var err error
	r.store, err = OpenStore(r.path("state"), hclog.New(&hclog.LoggerOptions{Output: r}))
	must(r.t, err)
}

// start starts, or restarts from what is on disk.
func (r *rig) start() {
	r.reopen()
	r.reload()
}

// reload replaces the keeper and the Vault session, and keeps the store.
func (r *rig) reload() {
	r.stop()
	log := hclog.New(&hclog.LoggerOptions{Output: r})
	ctx, cancel := context.WithCancel(r.t.Context())
	var running sync.WaitGroup
	opts := r.opts
	opts.Inspector, opts.Store, opts.Log = cmp.Or[Inspector](opts.Inspector, r.servers), r.store, log
	if r.sink != "" {
		opts.Sinks = append([]Sink{FileSink{Path: r.sink}}, opts.Sinks...)
	}
	opts.Record = func(e Event) { _, _ = fmt.Fprintf(r, "history %s %v\n", e.Action, e) }
	opts.Changed = func() {
		for _, p := range r.State().Problems {
			_, _ = fmt.Fprintln(r, "problem", p.Code, p.Message)
		}
	}
	if opts.Source == nil {
		v := r.newVault(r.store)
		opts.Source = v.Creds(r.creds)
		running.Go(func() { v.Run(ctx) })
	}
	r.Keeper = NewKeeper(opts)
	if r.command != nil {
		r.runCommand = func(ctx context.Context, _ string, _ time.Duration, _ []secret.Token) error { return r.command(ctx) }
	}
	running.Go(func() { r.Run(ctx) })
	r.stop = func() { cancel(); running.Wait() }
	synctest.Wait()
}

func (r *rig) pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

// live lets time pass as under a daemon, which releases tokens at once. The
// current token must be alive throughout.
func (r *rig) live(d, tick time.Duration) {
	r.t.Helper()
	for end := time.Now().Add(d); time.Now().Before(end); r.pass(tick) {
		if s := r.State(); !s.Ready || !r.alive(s.Current) {
			r.t.Fatalf("no living token, %s before the end: %+v", time.Until(end), s)
		}
		r.releaseAll()
	}
}

func (r *rig) releaseAll() {
	for _, old := range r.State().Retiring {
		r.SetInUse(old.Token.Fingerprint(), false)
	}
	synctest.Wait()
}

// rotate returns the token that was replaced.
func (r *rig) rotate(revokeNow bool) secret.Token {
	r.t.Helper()
	old := r.State().Current
	if changed, err := r.Rotate(r.t.Context(), revokeNow); !changed || err != nil || r.State().Current == old {
		r.t.Fatalf("Rotate = %v, %v", changed, err)
	}
	synctest.Wait()
	return old
}

func (r *rig) useAppRole() {
	r.login = VaultLogin{RoleIDFile: r.path("role"), SecretIDFile: r.path("id")}
	write(r.t, r.login.RoleIDFile, "SECRET-role")
	write(r.t, r.login.SecretIDFile, "SECRET-id")
}

// setFile writes the token file, and makes it the source for the next start.
func (r *rig) setFile(content string, known bool) secret.Token {
	if r.file.Source == nil {
		r.file = manualFile{File(r.path("token")), wait.NewSignal()}
	}
	r.opts.Source = r.file
	r.with(func() { r.known[content] = known })
	write(r.t, r.path("token"), content+"\n")
	r.file.changes.Notify()
	synctest.Wait()
	return secret.New(content)
}

func (r *rig) wantProblems(codes ...problem.Code) {
	r.t.Helper()
	var have []problem.Code
	for _, p := range r.State().Problems {
		have = append(have, p.Code)
	}
	slices.Sort(have)
	slices.Sort(codes)
	if !slices.Equal(have, codes) {
		r.t.Fatalf("problems = %v, want %v", r.State().Problems, codes)
	}
}

func (r *rig) wantCurrent(token secret.Token) {
	r.t.Helper()
	if s := r.State(); !s.Ready || s.Current != token {
		r.t.Fatalf("current = %s, ready = %v; want %s", s.Current.Fingerprint(), s.Ready, token.Fingerprint())
	}
}

func (r *rig) wantAlive(token secret.Token, want bool, when string) {
	r.t.Helper()
	if r.alive(token) != want {
		r.t.Fatalf("%s: alive = %v, want %v", when, !want, want)
	}
}

func (r *rig) wantCount(what string, field *int, least, most int) {
	r.t.Helper()
	if n := r.count(field); n < least || n > most {
		r.t.Fatalf("%s = %d, want %d to %d", what, n, least, most)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t *testing.T, path, content string) {
	t.Helper()
	must(t, os.WriteFile(path, []byte(content), 0o600))
}

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return string(data)
}

// untouched returns a check that the file has been neither written nor replaced.
func untouched(t *testing.T, path string) func() {
	t.Helper()
	must(t, os.Chtimes(path, time.Unix(1, 0), time.Unix(1, 0)))
	return func() {
		t.Helper()
		if info, err := os.Stat(path); err != nil || info.ModTime().Unix() != 1 {
			t.Fatalf("%s was written (%v)", filepath.Base(path), err)
		}
	}
}
