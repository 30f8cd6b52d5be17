package agent

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
	vaultapi "github.com/hashicorp/vault/api"

	"regkeep/agent/config"
	"regkeep/agent/fleet"
	"regkeep/agent/internal/metrics"
	"regkeep/integration/cluster"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/registry/intent"
	"regkeep/tokens"
	"regkeep/tokens/secret"
)

// rig is a daemon's session, without listeners, beside a Consul and a Vault in memory.
// Vault's leases are named like their tokens: lease-1, lease-2 and so on.
type rig struct {
	*cluster.StandIn
	t       *testing.T
	daemon  *daemon
	session *session

	mu    sync.Mutex
	mints int
	// revoked has the entries that were still on each token when it was revoked.
	revoked map[string][]string
}

// withRig runs a test in a bubble. The mirror is made outside, since its threads wait in the kernel.
func withRig(t *testing.T, change func(*config.Settings), test func(*rig)) {
	t.Helper()
	dir := datadir.Dir{Path: t.TempDir(), NoRealTime: true}
	mirror, err := dir.Follow(func() {})
	if err != nil {
		t.Fatal(err)
	}
	synctest.Test(t, func(t *testing.T) {
		settings := &config.Settings{ConsulAddr: "agent:8500", Overlap: time.Minute, MaxDeletes: 100, GC: true}
		if change != nil {
			change(settings)
		}
		r := &rig{t: t, revoked: map[string][]string{}}
		r.makeSession(settings)
		r.StandIn = cluster.NewStandIn(t, cluster.StandInOptions{
			DataDir: dir.Path, Version: "1.16.4", WriteTime: 8 * time.Millisecond, FilesChanged: r.session.wake.Notify,
		})
		r.Mint("owner")
		r.connect()
		r.session.dataDir.mirrors = []*datadir.Mirror{mirror}

		ctx, cancel := context.WithCancel(t.Context())
		var running sync.WaitGroup
		running.Go(func() { r.must(r.session.run(ctx, true)) })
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

func (r *rig) makeSession(settings *config.Settings) {
	d := &daemon{logger: hclog.NewNullLogger(), log: intent.InMemory()}
	var err error
	d.store, err = tokens.OpenStore(r.t.TempDir(), d.logger)
	r.must(err)
	d.publisher = fleet.NewPublisher(d.lookForFleet)
	d.metrics, d.health = metrics.New(d.gauges), d.newHealth()
	r.session, err = d.newSession(settings)
	r.must(err)
	d.session.Store(r.session)
	r.daemon = d
}

// connect replaces the session's clients.
func (r *rig) connect() {
	s := r.session
	var err error
	s.consul, err = consul.New(consul.Options{URL: &url.URL{Scheme: "http", Host: "agent"}, Transport: r.StandIn, ReadOnly: s.settings.DryRun})
	r.must(err)
	client, err := vaultapi.NewClient(&vaultapi.Config{Address: "http://vault", HttpClient: &http.Client{Transport: vault{r}}})
	r.must(err)
	s.sources.Vault = tokens.NewVault(client, tokens.VaultLogin{Token: secret.New("vault-token")}, s.store, nil)
	for _, t := range s.settings.Tokens() {
		s.sources.ByName[t.Name] = s.sources.Vault.Creds("consul/creds/web")
	}
}

// vault mints leases of an hour that can be renewed for ever.
type vault struct{ *rig }

func (v vault) RoundTrip(request *http.Request) (*http.Response, error) {
	var body struct {
		Lease string `json:"lease_id"`
	}
	if request.Body != nil {
		_ = json.NewDecoder(request.Body).Decode(&body)
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	answer := `{"data":{"ttl":0}}`
	path := request.URL.Path
	if lease, inPath := strings.CutPrefix(path, "/v1/sys/leases/revoke/"); inPath {
		path, body.Lease = "/v1/sys/leases/revoke", lease
	}
	switch path {
	case "/v1/consul/creds/web":
		v.mints++
		body.Lease = fmt.Sprint("lease-", v.mints)
		v.Mint(body.Lease)
		fallthrough
	case "/v1/sys/leases/renew":
		answer = fmt.Sprintf(`{"lease_id":%[1]q,"lease_duration":3600,"renewable":true,"data":{"token":%[1]q}}`, body.Lease)
	case "/v1/sys/leases/revoke":
		v.revoked[body.Lease] = v.entriesOn(body.Lease)
		v.Revoke(body.Lease)
	}
	w := httptest.NewRecorder()
	_, _ = io.WriteString(w, answer)
	response := w.Result()
	response.Request = request
	return response, nil
}

func (r *rig) entriesOn(token string) (keys []string) {
	for key, e := range r.Entries() {
		if e.Token == token {
			keys = append(keys, key)
		}
	}
	return keys
}

func (r *rig) current() string {
	return r.session.keepers.Load().Get(registry.RegistrationRole).State().Current.Reveal()
}

// revocation reports whether a token has been revoked, and which entries were on it then.
func (r *rig) revocation(token string) (entries []string, revoked bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	entries, revoked = r.revoked[token]
	return entries, revoked
}

func (r *rig) register(token, id string) {
	r.t.Helper()
	body := fmt.Sprintf(`{"Name":%q,"Check":{"TTL":"24h","Status":"passing"}}`, id)
	if status, answer := r.Do(token, http.MethodPut, "/v1/agent/service/register", body); status != http.StatusOK {
		r.t.Fatalf("register %s: %s", id, answer)
	}
}

// ask calls the control socket's handler or, for other paths, that of -http.
func (r *rig) ask(method, path string) (int, string) {
	handler := r.daemon.controlHandler()
	if strings.HasSuffix(path, "z") || path == "/metrics" {
		handler = r.daemon.httpHandler()
	}
	w := httptest.NewRecorder()
	handler.ServeHTTP(w, httptest.NewRequestWithContext(r.t.Context(), method, path, nil))
	return w.Code, w.Body.String()
}
