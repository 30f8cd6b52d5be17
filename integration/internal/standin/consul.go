// Package standin is a Consul agent and its servers in memory, for unit tests under
// testing/synctest. It writes a real data directory, with times from the test's clock.
//
// It has what regkeep's core depends on: each entry syncs with the token that
// registered it, lists can be filtered, and catalog queries block. It has no policies,
// sidecars, probes or anti-entropy. TestStandInBehavesLikeConsul holds it to the real one.
package standin

import (
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"time"
)

// The names of the one node.
const (
	Node   = "node-1"
	NodeID = "11111111-2222-3333-4444-555555555555"
)

// Options shape a Consul.
type Options struct {
	// DataDir must exist.
	DataDir string
	// Version is what the agent says of itself. The agent's own token counts as dead,
	// so in every version a deregistration needs the entry's token.
	Version string
	// WriteTime is how long each registration takes. The agent makes one at a time.
	WriteTime time.Duration
	// FilesChanged, if set, is called after each change to the data directory.
	FilesChanged func()
}

// Request is one request that was received.
type Request struct {
	Time         time.Time
	Method, Path string
	Query, Token string
	Body         string
}

// Consul is an http.Handler and an http.RoundTripper. It is safe for concurrent use.
type Consul struct {
	Options
	mux    *http.ServeMux
	writer chan struct{} // the agent's lock; a mutex would stop synctest's clock

	mu       sync.Mutex
	tokens   map[string]bool
	services map[string]*heldService
	checks   map[string]*heldCheck
	catalog  catalog
	failures map[string]int
	requests []Request
	staged   int
}

// New returns a node without services.
func New(o Options) (*Consul, error) {
	c := &Consul{
		Options: o, mux: http.NewServeMux(), writer: make(chan struct{}, 1), tokens: map[string]bool{}, failures: map[string]int{},
		services: map[string]*heldService{}, checks: map[string]*heldCheck{}, catalog: newCatalog(),
	}
	c.routeAgent()
	c.routeCatalog()
	return c, c.makeDataDir()
}

// Mint makes a secret a living token with every right.
func (c *Consul) Mint(secret string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.tokens[secret] = true
}

// Revoke ends a token at once.
func (c *Consul) Revoke(secret string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.tokens, secret)
}

// Fail answers every request under a path with a status. The status 0 ends that.
func (c *Consul) Fail(pathPrefix string, status int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.failures[pathPrefix] = status
}

// Requests returns the requests under a path, oldest first.
func (c *Consul) Requests(pathPrefix string) []Request {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(c.requests), func(r Request) bool { return !strings.HasPrefix(r.Path, pathPrefix) })
}

// Entry is one service or check as all sides have it.
type Entry struct {
	// Token is empty if the agent does not hold the entry.
	Token string
	// AtAgent and InCatalog are a check's status, or a service's port. They are empty where it is absent.
	AtAgent, InCatalog string
}

// Entries describes the node but for serfHealth, by "service/ID" and "check/ID".
func (c *Consul) Entries() map[string]Entry {
	c.mu.Lock()
	defer c.mu.Unlock()
	entries := map[string]Entry{}
	for id, held := range c.services {
		entries["service/"+id] = Entry{Token: held.token, AtAgent: held.port()}
	}
	for id, held := range c.checks {
		entries["check/"+id] = Entry{Token: held.token, AtAgent: held.Status}
	}
	inCatalog := func(key, value string) {
		entry := entries[key]
		entry.InCatalog = value
		entries[key] = entry
	}
	for _, row := range c.catalog.services {
		inCatalog("service/"+row.ID, row.port())
	}
	for _, row := range c.catalog.checks {
		inCatalog("check/"+row.CheckID, row.Status)
	}
	delete(entries, "check/serfHealth")
	return entries
}

// Do sends one request, and returns the answer's status and body.
func (c *Consul) Do(token, method, path, body string) (int, string) {
	request, w := httptest.NewRequest(method, path, strings.NewReader(body)), httptest.NewRecorder()
	request.Header.Set("X-Consul-Token", token)
	c.ServeHTTP(w, request)
	return w.Code, w.Body.String()
}

// RoundTrip implements http.RoundTripper.
func (c *Consul) RoundTrip(r *http.Request) (*http.Response, error) {
	w := httptest.NewRecorder()
	c.ServeHTTP(w, r.Clone(r.Context()))
	if err := r.Context().Err(); err != nil {
		return nil, err
	}
	response := w.Result()
	response.Request = r
	return response, nil
}

func sortedValues[T any](m map[string]T) []T {
	values := make([]T, 0, len(m))
	for _, key := range slices.Sorted(maps.Keys(m)) {
		values = append(values, m[key])
	}
	return values
}
