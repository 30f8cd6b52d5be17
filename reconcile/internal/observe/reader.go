package observe

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/task"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/tokens/secret"
)

const (
	// Parallel is the number of requests in flight, well below the 200
	// connections that an agent allows all of loopback.
	Parallel = 16
	// manyLookups is the number of suspects above which one that the agent has
	// twice called unknown is not asked for by ID again, only looked for in lists.
	manyLookups = 64
)

// Files is a data directory, or its mirror.
type Files interface {
	Read() (datadir.Contents, error)
}

// errDataDir marks a failure to read the agent's files.
var errDataDir = errors.New("read the Consul data directory")

// Reader takes readings of the local agent.
type Reader struct {
	Consul *consul.Client
	Files  Files // nil without a data directory
	// Listed, if set, tells of the entries that readings of single units have shown.
	Listed func(registry.Key) bool

	last *registry.View // of the last whole reading
	// configured has the catalog's rows for which the agent had no file at the last whole
	// reading, and whether it listed them.
	configured map[registry.Key]bool
	lookups    map[string]int          // how often in a row the agent called a service unknown
	answers    map[registry.Key]answer // of the entries that have a file and are not listed
}

// Read completes an observation whose catalog has been read already, under the same
// token. The catalog may be nil.
func (r *Reader) Read(ctx context.Context, token secret.Token, self consul.Self, o *node.Observation) error {
	agent, err := r.Consul.AgentView(ctx, token)
	if err != nil {
		return err
	}
	o.Local = &node.Local{NodeID: self.NodeID, Agent: agent}
	if r.Files != nil {
		contents, err := r.Files.Read()
		if err != nil {
			return fmt.Errorf("%w: %w", errDataDir, err)
		}
		r.addFiles(o.Local, contents)
		r.findLeftovers(ctx, token, o)
	}
	o.Now, r.last = time.Now(), agent
	if o.Catalog != nil {
		r.lookups = r.confirmAbsence(ctx, token, o, r.lookups)
		r.compareConfigured(o)
	}
	return nil
}

func (r *Reader) addFiles(local *node.Local, contents datadir.Contents) {
	local.Files, local.Broken, local.OtherNamespaces = contents.Entries, contents.Broken, contents.OtherNamespaces
	local.Files.AddImpliedChecks(local.Agent)
	local.OnDisk = make(map[registry.Key]bool, len(local.Files))
	for key := range local.Files {
		local.OnDisk[key.Folded()] = true
		local.Reloading = local.Reloading || !local.Agent.Has(key) && r.wasListed(key)
	}
}

func (r *Reader) compareConfigured(o *node.Observation) {
	if o.Local.Files == nil {
		return // a deregistration would look the same
	}
	before := r.configured
	r.configured = map[registry.Key]bool{}
	for _, row := range node.KeysOf(o.Catalog.View) {
		if o.Local.OnDisk[row.Folded()] {
			continue
		}
		listed := o.Local.Agent.Has(row)
		wasListed, seenBefore := before[row]
		r.configured[row] = listed
		o.Local.ConfigChanged = o.Local.ConfigChanged || seenBefore && listed != wasListed
	}
}

func (r *Reader) wasListed(key registry.Key) bool {
	return r.last != nil && r.last.Has(key) || r.Listed != nil && r.Listed(key)
}

// confirmAbsence asks what the agent's lists cannot tell, since they are filtered in
// silence. It takes and returns how often in a row each service was called unknown.
func (r *Reader) confirmAbsence(ctx context.Context, token secret.Token, o *node.Observation, before map[string]int) map[string]int {
	unknown := r.lookUpServices(ctx, token, o, before)
	if slices.ContainsFunc(o.Catalog.ChecksOf(""), func(c *registry.Check) bool {
		return c.ID != registry.SerfCheckID && !o.Local.Knows(registry.CheckKey(c.ID))
	}) {
		o.Local.SeesNode, _ = r.seesNode(ctx, token, o.Node)
	}
	return unknown
}

// seesNode reports whether the agent shows node-level checks to a token. It filters its members by the same rule.
func (r *Reader) seesNode(ctx context.Context, token secret.Token, name string) (bool, error) {
	members, err := r.Consul.Members(ctx, token)
	_, listed := members[strings.ToLower(name)]
	return err == nil && listed, err
}

// lookUpServices asks by ID for each service whose absence would be evidence.
func (r *Reader) lookUpServices(ctx context.Context, token secret.Token, o *node.Observation, before map[string]int) map[string]int {
	var ids []string
	for _, service := range o.Services() {
		for _, id := range []string{service.ID, node.NomadParent(service)} {
			if id != "" && id != registry.ServerServiceID && !o.Local.Knows(registry.ServiceKey(id)) {
				ids = append(ids, id)
			}
		}
	}
	held, errs := make([]bool, len(ids)), make([]error, len(ids))
	task.ForEach(ids, Parallel, func(i int, id string) {
		if len(ids) <= manyLookups || before[id] < 2 {
			held[i], errs[i] = r.Consul.Holds(ctx, token, id)
		}
	})

	unknown := make(map[string]int, len(ids))
	o.Local.Absent = make(map[string]error, len(ids))
	for i, id := range ids {
		if held[i] {
			continue
		}
		o.Local.Absent[id] = errs[i]
		if errs[i] == nil {
			unknown[id] = before[id] + 1
		}
	}
	return unknown
}
