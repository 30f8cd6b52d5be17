// Package workloads decides whether a request to the gateway that comes with an expired
// token may have the service's own token instead. See docs/security.md for the threat model.
//
// It may, only if the controller has extended that token, the request touches that token's
// service and nothing else, it uses no right that the token lacked, and Nomad does not say
// that the allocation has ended. A stream may be for that service's own proxy, on the same conditions.
// An ID that the agent lacks needs Nomad's word that it runs.
package workloads

import (
	"context"
	"crypto/subtle"
	"errors"
	"slices"
	"time"

	"regkeep/reconcile"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/registry/intent"
	"regkeep/registry/nomad"
	"regkeep/tokens/secret"
)

const askNomadWithin = 2 * time.Second

// The reasons why a token is not swapped. None quotes the request.
var (
	// ErrNotExtended is the answer for nearly every token.
	ErrNotExtended = errors.New("the token is not extended")

	errOtherService = errors.New("the request is about another service")
	errOtherCheck   = errors.New("the request would replace another's check")
	errExcluded     = errors.New("the settings no longer extend the service")
	errReserved     = errors.New("the check's ID is one of Consul's own")
	errEnded        = errors.New("the allocation has ended")
	errNotRunning   = errors.New("the agent lacks the service, and Nomad does not say that it runs")
)

// Files reads the agent's data directory.
type Files interface {
	ReadSome(datadir.Selection) (datadir.Contents, error)
}

// Agent lists what the Consul agent holds.
type Agent interface {
	AgentView(context.Context, secret.Token) (*registry.View, error)
}

// Nomad says what has become of allocations. Its report has any failure.
type Nomad interface {
	Ask(ctx context.Context, consulNode, datacenter string, allocationIDs []string) *nomad.NodeReport
}

// Node is where the facts come from.
type Node struct {
	Log     *intent.Log
	Files   Files
	Consul  Agent
	Nomad   Nomad
	Exclude scope.Globs
	// Extends reports whether the service's block still extends it.
	Extends func(intent.WorkloadService) bool
	// Reader returns what is needed to read the whole node. It may wait for that, as after a start.
	Reader func(context.Context) (secret.Token, consul.Self, error)
}

// RoleFor returns the role whose token stands in for token, in a PUT of body to path.
func (n Node) RoleFor(ctx context.Context, token secret.Token, path string, body []byte) (string, error) {
	if _, extended := n.record(token); !extended {
		return "", ErrNotExtended
	}
	r, err := parse(path, body)
	if err != nil {
		return "", errOther
	}
	if check := n.stored(registry.CheckKey(r.checkID)); check != nil {
		r.serviceID = check.ServiceID
	}
	w, service, err := n.extendedFor(token, func(s intent.WorkloadService) bool { return covers(s, r.serviceID, r.name) })
	switch {
	case err != nil:
		return "", err
	case r.nests && r.serviceID != service.ID, slices.ContainsFunc(r.refersTo, func(id string) bool { return !covers(service, id, "") }):
		return "", errOtherService
	case r.registers:
		return service.Role, n.checkRegistration(ctx, w, service, r)
	}
	return service.Role, w.MayUse(service, n.writes(service, r))
}

func (n Node) record(token secret.Token) (w intent.Workload, extended bool) {
	w, _ = n.Log.Workloads.Get(token.Fingerprint())
	if _, leaked := n.Log.Withdrawn.Get(token.Fingerprint()); leaked {
		w.Revoked = true
	}
	return w, w.Extended && subtle.ConstantTimeCompare([]byte(w.Digest), []byte(intent.DigestOf(token))) == 1
}

// extendedFor returns the first of an extended token's services that matches, if the settings still extend it.
func (n Node) extendedFor(token secret.Token, matches func(intent.WorkloadService) bool) (w intent.Workload, s intent.WorkloadService, err error) {
	w, extended := n.record(token)
	switch i := slices.IndexFunc(w.Services, matches); {
	case !extended:
		return w, s, ErrNotExtended
	case i < 0:
		return w, s, errOtherService
	case n.Exclude.Match(w.Services[i].ID) || !n.Extends(w.Services[i]):
		return w, s, errExcluded
	default:
		return w, w.Services[i], nil
	}
}

// writes lists the rights to write that Consul would ask of a request's token.
func (n Node) writes(s intent.WorkloadService, r request) (uses []consul.Right) {
	names := append([]string{s.Name}, r.writes...)
	if r.serviceID != s.ID {
		names[0] = registry.SidecarID(s.Name)
	}
	for _, id := range r.serviceIDs() {
		if existing := n.stored(registry.ServiceKey(id)); existing != nil {
			names = append(names, existing.Name)
		}
	}
	for _, name := range names {
		uses = append(uses, consul.WriteOn(name))
	}
	return uses
}

// covers reports whether an ID, with its name if that is given, is a service or its sidecar.
func covers(s intent.WorkloadService, id, name string) bool {
	return id == s.ID && (name == "" || name == s.Name) || id == registry.SidecarID(s.ID) && (name == "" || name == registry.SidecarID(s.Name))
}

// stored returns nil for an entry that has no file.
func (n Node) stored(key registry.Key) *registry.Entry {
	if key.ID == "" {
		return nil
	}
	contents, _ := n.Files.ReadSome(datadir.Selection{Entries: []registry.Key{key}}) // the controller reports a failure
	return contents.Entries[key]
}

// checkRegistration asks the agent and Nomad afresh. Consul lets a registration replace any
// check, and the controller hears nothing of an allocation that Nomad has already forgotten.
// In a reload the agent lists nothing, so its files count too.
func (n Node) checkRegistration(ctx context.Context, w intent.Workload, s intent.WorkloadService, r request) error {
	if slices.ContainsFunc(r.checkIDs, reserved) {
		return errReserved
	}
	reader, self, err := n.Reader(ctx)
	if err != nil {
		return err
	}
	view, err := n.Consul.AgentView(ctx, reader)
	if err != nil {
		return err
	}
	uses := n.writes(s, r)
	for _, p := range r.proxies {
		uses = append(uses, reconcile.ProxyUses(p, self)...)
	}
	for _, id := range r.checkIDs {
		for _, owner := range n.ownersOf(id, view) {
			if !covers(s, owner, "") {
				return errOtherCheck
			}
			uses = append(uses, n.writes(s, request{serviceID: owner})...)
		}
	}
	if err := w.MayUse(s, uses); err != nil {
		return err
	}
	returns := slices.ContainsFunc(r.serviceIDs(), func(id string) bool {
		listed := view.Service(id)
		return (listed == nil || listed.ID != id) && n.stored(registry.ServiceKey(id)) == nil
	})
	return n.checkAllocation(ctx, self, nomad.AllocationOf(s.ID), returns)
}

// ownersOf returns the service IDs of the checks that one of this ID would replace; "" is the node.
func (n Node) ownersOf(checkID string, view *registry.View) (owners []string) {
	if listed := view.Check(checkID); listed != nil {
		owners = append(owners, listed.ServiceID)
	}
	if stored := n.stored(registry.CheckKey(checkID)); stored != nil {
		owners = append(owners, stored.ServiceID)
	}
	return owners
}

// checkAllocation lets a service that the agent has go on while Nomad cannot be asked. One that
// the agent lacks may have been cut off, so it returns only on Nomad's word.
func (n Node) checkAllocation(ctx context.Context, self consul.Self, allocation string, returns bool) error {
	report := &nomad.NodeReport{}
	if allocation != "" {
		ctx, cancel := context.WithTimeout(ctx, askNomadWithin)
		defer cancel()
		report = n.Nomad.Ask(ctx, self.Node, self.Datacenter, []string{allocation})
	}
	switch {
	case report.Ended(allocation):
		return errEnded
	case returns && report.Allocations[allocation].Status != nomad.Running:
		return errNotRunning
	}
	return nil
}
