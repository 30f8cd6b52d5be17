package reconcile_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"

	"regkeep/reconcile"
	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
)

type object = map[string]any

// canned answers a pass's reads with fixed rows, for proxies and for what needs a Consul
// that cannot be had. It records writes, and they change nothing.
type canned struct {
	t   *testing.T
	dir string

	mu               sync.Mutex
	services, checks map[string]object // at the agent
	rows, checkRows  []object
	dead             map[string]bool
	probes           int
	writes           []string
	writeTimes       []time.Time
	writeStatus      int
}

func newCanned(t *testing.T) *canned {
	s := &canned{
		t: t, dir: t.TempDir(), services: map[string]object{}, checks: map[string]object{}, dead: map[string]bool{}, writeStatus: http.StatusOK,
		checkRows: []object{{"CheckID": "serfHealth", "Status": "passing", "Namespace": "default"}},
	}
	writeFile(t, s.dir, "node-id", "id")
	return s
}

func writeFile(t *testing.T, dir, name, content string) {
	path := filepath.Join(dir, name)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
}

func (s *canned) store(token string, service object) {
	file, _ := json.Marshal(object{"Token": token, "Service": service})
	writeFile(s.t, s.dir, filepath.Join("services", fmt.Sprint(service["ID"])), string(file))
}

// add registers a service, and gives it its row.
func (s *canned) add(token string, service object) {
	s.store(token, service)
	s.services[fmt.Sprint(service["ID"])] = service
	s.rows = append(s.rows, service)
}

func (s *canned) with(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

func (s *canned) RoundTrip(r *http.Request) (*http.Response, error) {
	if index := r.URL.Query().Get("index"); index != "" && index != "0" {
		wait, _ := time.ParseDuration(r.URL.Query().Get("wait"))
		select {
		case <-r.Context().Done():
			return nil, r.Context().Err()
		case <-time.After(wait):
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	w := httptest.NewRecorder()
	w.Header().Set("X-Consul-Index", "7")
	var answer any
	switch path := r.URL.Path; {
	case s.dead[r.Header.Get("X-Consul-Token")]:
		s.probes++
		http.Error(w, "ACL not found", http.StatusForbidden)
	case path == "/v1/acl/token/self":
		s.probes++
		answer = object{}
	case path == "/v1/internal/acl/authorize":
		var rights []object
		_ = json.NewDecoder(r.Body).Decode(&rights)
		answer = slices.Repeat([]object{{"Allow": true}}, len(rights))
	case r.Method != http.MethodGet:
		body, _ := io.ReadAll(r.Body)
		s.writes, s.writeTimes = append(s.writes, path+" "+string(body)), append(s.writeTimes, time.Now())
		w.WriteHeader(s.writeStatus)
	case path == "/v1/agent/self":
		answer = object{"Config": object{"NodeName": "n", "NodeID": "id", "Datacenter": "dc1", "Version": "1.22.0"}}
	case path == "/v1/agent/services":
		answer = s.services
	case path == "/v1/agent/checks":
		answer = s.checks
	case strings.HasPrefix(path, "/v1/catalog/node-services/"):
		answer = object{"Node": object{"ID": "id", "Node": "n"}, "Services": s.rows}
	case strings.HasPrefix(path, "/v1/health/node/"):
		namespace := r.URL.Query().Get("ns")
		answer = slices.DeleteFunc(slices.Clone(s.checkRows), func(row object) bool {
			return namespace != "" && namespace != "*" && row["Namespace"] != namespace
		})
	default:
		s.t.Errorf("unexpected request %s", r.URL)
	}
	if answer != nil {
		_ = json.NewEncoder(w).Encode(answer)
	}
	return w.Result(), nil
}

// start returns a function that runs passes for a while, and gives the last report.
func (s *canned) start(namespace string) func(time.Duration) reconcile.Report {
	client, err := consul.New(consul.Options{URL: &url.URL{Scheme: "http", Host: "agent"}, Transport: s, Namespace: namespace})
	if err != nil {
		s.t.Fatal(err)
	}
	r := reconcile.New(reconcile.Options{
		Consul: client, DataDir: datadir.Dir{Path: s.dir, Namespace: namespace}, Log: intent.InMemory(), Logger: hclog.NewNullLogger(), Wake: func() {},
	})
	s.t.Cleanup(r.Close)
	current := secret.New("current")
	name := reconcile.Name{Role: registry.RegistrationRole, Current: &current}
	name.Held = []secret.Token{current, secret.New("replaced")}
	return func(d time.Duration) reconcile.Report {
		for end := time.Now().Add(d); ; {
			pass := r.Pass(s.t.Context(), reconcile.Input{Names: []reconcile.Name{name}, Cleanup: &current})
			if !time.Now().Before(end) {
				return pass
			}
			<-time.After(max(min(time.Until(pass.Next), time.Until(end)), time.Millisecond))
		}
	}
}

func stateOf(step reconcile.Report, id string) report.State {
	for _, entry := range step.Entries {
		if entry.ID == id {
			return entry.State
		}
	}
	return ""
}

func TestTokenThatExistsAgainIsNoticedByRareQuestions(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		s := newCanned(t)
		s.add("theirs", object{"ID": "web", "Service": "web"})
		s.dead["theirs"] = true
		run := s.start("")
		if state := stateOf(run(time.Hour), "web"); state != report.StateStranded {
			t.Fatalf("on a dead token it is %q", state)
		}
		s.with(func() {
			delete(s.dead, "theirs")
			if s.probes > 200 {
				t.Errorf("%d requests about tokens in an hour", s.probes)
			}
		})
		if state := stateOf(run(2*time.Minute), "web"); state != report.StateOK {
			t.Errorf("two minutes after the token came back it is %q", state)
		}
	})
}

func TestProxysDeadTokenIsNoticedAmongAHundredOthers(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		s := newCanned(t)
		for i := range 100 {
			s.add(fmt.Sprint("token-", i), object{"ID": fmt.Sprint("web-", i), "Service": "web"})
		}
		for i := range 3 {
			s.add(fmt.Sprint("proxy-", i), object{"ID": fmt.Sprint("proxy-", i), "Service": "proxy", "Kind": "connect-proxy"})
		}
		run := s.start("")
		run(time.Minute)
		s.with(func() { s.dead = map[string]bool{"proxy-0": true, "proxy-1": true, "proxy-2": true} })

		last := run(2*time.Minute + time.Second)

		for i := range 3 {
			if state := stateOf(last, fmt.Sprint("proxy-", i)); state != report.StateStranded {
				t.Errorf("proxy-%d is %q", i, state)
			}
		}
	})
}

func TestPassWithoutAMirrorMovesNothingAndSaysSo(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		s := newCanned(t)
		s.add("replaced", object{"ID": "web", "Service": "web"})
		if last := s.start("")(time.Minute); stateOf(last, "web") != report.StateStranded || len(s.writes) > 0 {
			t.Errorf("got %+v and the writes %v", last.Entries, s.writes)
		}
	})
}

// From Consul 1.22 some reads fill in Port beside Ports, and a write may not have both.
func TestServiceWithSeveralPortsNeitherDriftsNorIsWrittenWithBoth(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		s := newCanned(t)
		ports := []object{{"Name": "http", "Port": 80, "Default": true}, {"Name": "admin", "Port": 81}}
		s.add("current", object{"ID": "web", "Service": "web", "Port": 80, "Ports": ports})
		s.rows = []object{{"ID": "web", "Service": "web", "Port": 0, "Ports": ports}}
		run := s.start("")
		if last := run(time.Minute); stateOf(last, "web") != report.StateOK || len(s.writes) > 0 {
			t.Fatalf("got %+v and the writes %v", last.Entries, s.writes)
		}

		s.with(func() { s.rows = []object{{"ID": "web", "Service": "web", "Ports": ports[:1]}} })
		run(3 * time.Minute)

		var write struct{ Service object }
		if len(s.writes) == 0 || json.Unmarshal([]byte(strings.TrimPrefix(s.writes[0], "/v1/catalog/register ")), &write) != nil ||
			write.Service["Ports"] == nil || write.Service["Port"] != nil {
			t.Errorf("the repair of a lost port is %v", s.writes)
		}
	})
}

func TestInANamespaceRowsAreRepairedAndOtherNamespacesKeepTheirToken(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		s := newCanned(t)
		s.add("current", object{"ID": "web", "Service": "web", "Namespace": "team"})
		s.rows = nil
		s.store("replaced", object{"ID": "db", "Service": "db", "Namespace": "other"})
		s.checkRows = append(s.checkRows, object{"CheckID": "theirs", "ServiceID": "web", "ServiceName": "web", "Namespace": "other"})

		report := s.start("team")(time.Minute)

		if len(s.writes) == 0 || len(report.Orphans) > 0 {
			t.Errorf("got the writes %v and the orphans %v", s.writes, report.Orphans)
		}
		if !report.Use(secret.New("replaced").Fingerprint()).Held() || !strings.Contains(fmt.Sprint(report.Problems), `db in the namespace "other"`) {
			t.Errorf("the other namespace's entry is not counted and reported: %v", report.Problems)
		}
	})
}

func TestNodesThatFailTogetherRetryApart(t *testing.T) {
	t.Parallel()
	const nodes = 10
	gaps := map[time.Duration]bool{}
	for range nodes {
		synctest.Test(t, func(t *testing.T) {
			s := newCanned(t)
			s.add("current", object{"ID": "web", "Service": "web"})
			s.rows, s.writeStatus = nil, http.StatusInternalServerError
			s.start("")(10 * time.Minute)
			if len(s.writes) < 10 || len(s.writes) > 50 {
				t.Fatalf("%d tries in ten minutes", len(s.writes))
			}
			gaps[s.writeTimes[9].Sub(s.writeTimes[0])] = true
		})
	}
	if len(gaps) < nodes-1 {
		t.Errorf("%d nodes made their tenth try at only these times: %v", nodes, gaps)
	}
}
