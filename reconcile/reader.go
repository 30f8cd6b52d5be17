package reconcile

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/tokens/secret"
)

const (
	// parallel is the number of requests in flight, well below the 200
	// connections that an agent allows all of loopback.
	parallel = 16
	// manyLookups is the number of suspects above which one that the agent has
	// twice called unknown is not asked for by ID again, only looked for in lists.
	manyLookups = 64
)

// fileReader is a data directory, or its mirror.
type fileReader interface {
	Read() (datadir.Contents, error)
}

// errDataDir marks a failure to read the agent's files.
var errDataDir = errors.New("read the Consul data directory")

// reader takes readings of the local agent.
type reader struct {
	consul *consul.Client
	files  fileReader // nil without a data directory

	last    *localScene
	lookups map[string]int // how often in a row the agent called a service unknown
}

// read completes a scene whose catalog has been read already, under the same
// token. The catalog may be nil.
func (r *reader) read(ctx context.Context, token secret.Token, self consul.Self, s *scene) error {
	agent, err := r.consul.AgentView(ctx, token)
	if err != nil {
		return err
	}
	l := &localScene{nodeID: self.NodeID, agent: agent}
	if r.files != nil {
		contents, err := r.files.Read()
		if err != nil {
			return fmt.Errorf("%w: %w", errDataDir, err)
		}
		l.files, l.broken, l.otherNamespaces = contents.Entries, contents.Broken, contents.OtherNamespaces
		l.files.AddImpliedChecks(agent)
		l.filed = make(map[registry.Key]bool, len(l.files))
		for key := range l.files {
			l.filed[key.Folded()] = true
			l.unsettled = l.unsettled || r.last != nil && r.last.agent.Has(key) && !agent.Has(key)
		}
	}
	s.now, s.local, r.last = time.Now(), l, l
	if s.catalog == nil {
		return nil
	}
	r.lookUp(ctx, token, s)
	if slices.ContainsFunc(s.catalog.ChecksOf(""), func(c *registry.Check) bool {
		return c.ID != registry.SerfCheckID && !l.knows(registry.CheckKey(c.ID))
	}) {
		// The agent filters its members by the same rule as node-level checks.
		members, err := r.consul.Members(ctx, token)
		_, listed := members[strings.ToLower(s.node)]
		l.seesNode = err == nil && listed
	}
	return nil
}

// lookUp asks by ID for each service whose absence would be evidence.
func (r *reader) lookUp(ctx context.Context, token secret.Token, s *scene) {
	var ids []string
	for _, service := range s.services() {
		for _, id := range []string{service.ID, nomadParent(service)} {
			if id != "" && id != registry.ServerServiceID && !s.local.knows(registry.ServiceKey(id)) {
				ids = append(ids, id)
			}
		}
	}
	held, errs := make([]bool, len(ids)), make([]error, len(ids))
	var group errgroup.Group
	group.SetLimit(parallel)
	for i, id := range ids {
		if len(ids) <= manyLookups || r.lookups[id] < 2 {
			group.Go(func() error { held[i], errs[i] = r.consul.Holds(ctx, token, id); return nil })
		}
	}
	_ = group.Wait()

	lookups := make(map[string]int, len(ids))
	s.local.absent = make(map[string]error, len(ids))
	for i, id := range ids {
		if held[i] {
			continue
		}
		if s.local.absent[id] = errs[i]; errs[i] == nil {
			lookups[id] = r.lookups[id] + 1
		}
	}
	r.lookups = lookups
}
