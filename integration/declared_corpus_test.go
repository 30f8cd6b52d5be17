package integration

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"regkeep/integration/cluster"
	"regkeep/registry/definitions"
)

// probeTarget is an HTTP server for checks. It keeps the latest request to each path.
type probeTarget struct {
	host, addr string

	mu     sync.Mutex
	latest map[string]string
	count  int
}

func startProbeTarget(t *testing.T, c *cluster.Cluster) *probeTarget {
	t.Helper()
	p := &probeTarget{host: c.ClaimHost(), latest: map[string]string{}}
	listener, err := net.Listen("tcp", p.host+":0")
	if err != nil {
		t.Fatal(err)
	}
	p.addr = listener.Addr().String()
	server := &http.Server{Handler: p}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
	return p
}

func (p *probeTarget) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.latest[r.URL.Path] = fmt.Sprintf("%s ?%s %v %q", r.Method, r.URL.RawQuery, r.Header, body)
	p.count++
	if strings.HasSuffix(r.URL.Path, "/redirect") {
		http.Redirect(w, r, "followed", http.StatusFound)
	}
}

// under returns the latest requests below a path prefix.
func (p *probeTarget) under(prefix string) snapshot {
	p.mu.Lock()
	defer p.mu.Unlock()
	requests := snapshot{}
	for path, request := range p.latest {
		if rest, ok := strings.CutPrefix(path, prefix); ok {
			requests[rest] = request
		}
	}
	return requests
}

func (p *probeTarget) requests() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.count
}

// shown is what the agent's API and the catalog show of a node's entries.
func shown(a *cluster.Agent) snapshot {
	s := snapshot{}
	catalog := a.Catalog()
	var services, checks map[string]object
	a.Get("/v1/agent/services", &services)
	a.Get("/v1/agent/checks", &checks)
	for where, rows := range map[string]map[string]object{
		"catalog service": catalog.Services, "catalog check": catalog.Checks, "agent service": services, "agent check": checks,
	} {
		for id, row := range rows {
			s.add(where+"/"+id+" ", row)
		}
	}
	// The servers assign this address. An agent learns of it only at its next full sync.
	maps.DeleteFunc(s, func(path string, _ any) bool {
		return strings.HasPrefix(path, "agent ") && strings.Contains(path, ".consul-virtual.")
	})
	return s.without(".CreateIndex", ".ModifyIndex", ".Output", " .Node")
}

// checkSettings describes a check by the fields that the API never shows.
func checkSettings(check object, side string) string {
	s := snapshot{}
	s.add("", check)
	for _, field := range []string{".Interval", ".Timeout", ".TTL", ".DeregisterCriticalServiceAfter"} {
		if nanoseconds, ok := s[field].(float64); ok {
			s[field] = time.Duration(nanoseconds).String()
		}
	}
	if s[".FailuresBeforeWarning"] == s[".FailuresBeforeCritical"] { // the agent's default
		delete(s, ".FailuresBeforeWarning")
	}
	// A probe adds its default headers to the loaded configuration; the requests are compared instead.
	s = s.without(".Header.Accept[0]", ".Header.User-Agent[0]", ".ID", ".CheckID", ".ServiceID", ".Token")
	return strings.ReplaceAll(fmt.Sprint(s), "/"+side+"/", "/")
}

// loadedChecks returns the checks as Consul's own config loader understood them.
func loadedChecks(a *cluster.Agent) []object {
	var self struct {
		DebugConfig struct {
			Checks   []object
			Services []struct {
				Checks  []object
				Connect struct{ SidecarService struct{ Checks []object } }
			}
		}
	}
	a.Get("/v1/agent/self", &self)
	checks := self.DebugConfig.Checks
	for _, service := range self.DebugConfig.Services {
		checks = slices.Concat(checks, service.Checks, service.Connect.SidecarService.Checks)
	}
	return checks
}

func TestDeclaredFileRegistersAsInConsulsOwnDirectory(t *testing.T) {
	t.Parallel()
	const scripts = "enable_script_checks = true"
	c := cluster.Start(t, cluster.Options{Clients: 2, NoACLs: true, Config: map[string]string{"client-1": scripts, "client-2": scripts}})
	ours, theirs, target := c.Agent, c.Clients[1], startProbeTarget(t, c)
	files, err := filepath.Glob("testdata/definitions/*/*")
	if err != nil {
		t.Fatal(err)
	}
	for _, path := range files {
		if needs := filepath.Base(filepath.Dir(path)); !c.Version.AtLeast(needs) {
			t.Logf("%s is left out: it needs Consul %s", path, needs)
			continue
		}
		for side, dir := range map[string]string{"regkeep": c.Path("services"), "consul": c.Path(theirs.Node, "config")} {
			fill := strings.NewReplacer("@HOST@", target.host, "@PROBE@", target.addr, "@SIDE@", side)
			c.WriteFile(filepath.Join(dir, filepath.Base(path)), fill.Replace(c.ReadFile(path)))
		}
	}
	theirs.Stop() // After a reload, agent/self would still show the old configuration.
	theirs.Start()
	theirs.WaitSynced()
	items := definitions.Load(c.Path("services")).Items
	// Consul takes a minute to evaluate a local alias check from its own directory.
	apart := []string{"/follows single .Status", "/service:shop-sidecar-proxy:2 .Status"}
	for _, item := range items {
		if item.Kind == "check" { // From its own directory, it shows no type for these.
			apart = append(apart, " check/"+item.ID+" .Type")
		}
	}

	d := ours.StartDaemon("-services-dir", c.Path("services"))

	d.WaitHealthy()
	ours.WaitCheck("service:web-1:1", "passing")
	cluster.Eventually(t, "both agents show, and send, the same", func() error {
		sent := target.under("/regkeep")
		if sent["/post"] == nil || sent["/get"] == nil || sent["/put"] == nil {
			return fmt.Errorf("the probes so far are %v", sent)
		}
		return errors.Join(shown(ours).without(apart...).sameAs(shown(theirs).without(apart...)), sent.sameAs(target.under("/consul")))
	})

	stored := ours.Stored()
	var settings []string
	for _, file := range stored {
		if check, ok := file.Content["ChkType"].(object); ok {
			settings = append(settings, checkSettings(check, "regkeep"))
		}
	}
	loaded := loadedChecks(theirs)
	if want := len(settings) - 2; len(loaded) != want { // less one sidecar's default checks
		t.Errorf("Consul loaded %d checks, want %d", len(loaded), want)
	}
	for _, check := range loaded {
		if want := checkSettings(check, "consul"); !slices.Contains(settings, want) {
			t.Errorf("Consul loaded the check\n%s\nand regkeep registered only\n%s", want, strings.Join(settings, "\n"))
		}
	}

	var predicted []string
	for _, item := range items {
		for _, key := range append(item.Parts, item.Key) {
			predicted = append(predicted, string(key.Kind)+"/"+key.ID)
		}
	}
	slices.Sort(predicted)
	if got := slices.Sorted(maps.Keys(stored)); !slices.Equal(got, predicted) {
		t.Errorf("the agent holds\n%q\nand regkeep expects\n%q", got, predicted)
	}
}
