// Package standin is a Consul agent and its servers in memory, and a Vault for them. They serve unit
// tests, also under testing/synctest. The agent writes a real data directory, with times from the test's clock.
//
// It has what regkeep depends on: each entry syncs with the token that registered it, lists can be
// filtered, and catalog queries block. It has slots, keys and sessions, but no policies,
// sidecars, probes or anti-entropy. TestStandInBehavesLikeConsul holds it to the real one.
package standin

import (
	"maps"
	"slices"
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

// Consul is an http.Handler and an http.RoundTripper. It is safe for concurrent use.
type Consul struct {
	Options
	front
	writer chan struct{} // the agent's lock; a mutex would stop synctest's clock

	mu       sync.Mutex
	tokens   map[string]bool
	services map[string]*heldService
	checks   map[string]*heldCheck
	catalog  catalog
	denials  map[denial]bool
	slots    map[string]string
	keys     map[string]key
	sessions map[string]session
	staged   int
}

// New returns a node without services.
func New(o Options) (*Consul, error) {
	c := &Consul{
		Options: o, front: newFront("X-Consul-Token"), writer: make(chan struct{}, 1),
		tokens: map[string]bool{}, denials: map[denial]bool{}, slots: map[string]string{},
		keys: map[string]key{}, sessions: map[string]session{},
		services: map[string]*heldService{}, checks: map[string]*heldCheck{}, catalog: newCatalog(),
	}
	c.routeAgent()
	c.routeCatalog()
	c.routeACL()
	c.routeKeys()
	return c, c.makeDataDir()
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

// EntriesOn lists the keys of the Entries that the agent has on a token, in order.
func (c *Consul) EntriesOn(token string) (keys []string) {
	for key, e := range c.Entries() {
		if e.Token == token {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	return keys
}

func sortedValues[T any](m map[string]T) []T {
	values := make([]T, 0, len(m))
	for _, key := range slices.Sorted(maps.Keys(m)) {
		values = append(values, m[key])
	}
	return values
}
