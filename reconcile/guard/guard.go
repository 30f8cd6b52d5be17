// Package guard makes a write to the Consul agent without undoing one by the entry's owner.
//
// The agent has no compare-and-swap. If the owner deregisters or updates an
// entry between our reading it and our replaying it, the replay revives or
// overwrites it. That cannot be prevented, but it can be seen, because the agent
// puts every write in its data directory, in order:
//
//  1. Read the entry's files and start a log of events at the same instant. If
//     the files are not what the caller planned from, do nothing.
//  2. Write.
//  3. For each file, mark one event as our own. The other events in the log are
//     the owner's, and the last for a file is what the owner wants.
//  4. If the files differ from that, let the owner finish, look again, and
//     repair. A repair is one more write of ours, so go to 2, within a bound.
//
// With no owner writing, this adds no request, and no wait unless it has to tell
// the agent's own repeat of a registration from a write that it could not read.
//
// It does not see an owner's request that leaves no file event, such as a
// deregistration refused while a repair had the entry removed. And if a write
// is replaced before its file can be opened, its content is lost; that is
// reported as ErrLost.
package guard

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"time"

	"regkeep/registry"
	"regkeep/registry/datadir"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// Agent is the writes that the guard makes. Deregister of a service also removes
// its checks and its nested sidecar; of an absent entry it may wrap
// consul.ErrUnknownID.
type Agent interface {
	Register(ctx context.Context, token secret.Token, kind registry.Kind, body json.RawMessage) error
	Deregister(ctx context.Context, token secret.Token, key registry.Key) error
	Maintain(ctx context.Context, token secret.Token, check *registry.Entry) error
}

var (
	// ErrChanged is returned, with nothing written, when the entry is no longer
	// what the caller saw.
	ErrChanged = errors.New("the entry changed meanwhile")
	// ErrLost is returned when a write of the owner's was overwritten before it
	// could be read.
	ErrLost = errors.New("an update by the entry's owner may have been overwritten; have the owner register it again")
	// ErrUnsettled is returned when the owner's last write could not be restored.
	ErrUnsettled = errors.New("the owner wrote at the same time, and its write could not be restored; have the owner repeat it")
)

// stopGrace is how long a guarded write may go on after its context ends. To
// abandon it at once would leave a race unrepaired.
const stopGrace = 2 * time.Second

// Guard is safe for concurrent use on different units.
type Guard struct {
	Agent  Agent
	Mirror *datadir.Mirror
	// Token is the token to write under.
	Token secret.Token
	// MarksSidecars is as for registry.Entry.NestsUnder.
	MarksSidecars bool
	// Echoes says that the agent repeats each registration of a proxy a moment
	// later, as it does with central service configuration.
	Echoes bool
	// Status returns the present status of a check that the agent holds.
	Status func(ctx context.Context, checkID string) (string, error)
	// Lend returns the token under which to repeat an owner's write whose own token the agent has come to
	// refuse, or why there is none. service is that of a check, or nil. Without Lend none is repeated so.
	Lend func(e, service *registry.Entry) (secret.Token, error)
	// Late, if set, takes over a write that times out. It needs Answered, which waits until
	// the agent has answered that write, as consul.Client.AwaitOverdue does.
	Late     *Late
	Answered func(context.Context) bool
}

// Replay registers put under the guard's token, provided that the agent's files
// are still those of was. It reports whether the owner wrote at the same time.
func (g *Guard) Replay(ctx context.Context, was, put *registry.Unit) (raced bool, err error) {
	status := registry.Critical
	if put.Head.Kind == registry.KindCheck {
		status, err = g.Status(ctx, put.Head.ID)
		if err != nil {
			return false, err
		}
	}
	return g.run(ctx, put, withFiles(was), status, true)
}

// Create registers a unit that the agent does not hold, with its checks critical.
func (g *Guard) Create(ctx context.Context, put *registry.Unit) (raced bool, err error) {
	return g.run(ctx, put, nil, registry.Critical, true)
}

// Flash registers a unit that the agent does not hold, and removes it again.
func (g *Guard) Flash(ctx context.Context, put *registry.Unit) (raced bool, err error) {
	return g.run(ctx, put, nil, registry.Critical, false)
}

// RemoveSidecar deregisters a sidecar, provided that its files are still those of was and
// that its parent has none. If the owner registers the two meanwhile, that stands.
func (g *Guard) RemoveSidecar(ctx context.Context, was *registry.Unit) (raced bool, err error) {
	parent := &registry.Entry{Key: registry.ServiceKey(was.Head.ProxyFor)}
	both := &registry.Unit{Head: parent, Sidecar: was}
	r, err := g.begin(ctx, both, withFiles(was), false)
	if err != nil {
		return false, err
	}
	clear(r.want)
	return r.finish(ctx, r.remove(was.Head.Key), was.Head.Key)
}

func withFiles(u *registry.Unit) []*registry.Entry {
	return slices.DeleteFunc(u.Entries(), func(e *registry.Entry) bool { return e.File == "" })
}

func (g *Guard) run(ctx context.Context, put *registry.Unit, expect []*registry.Entry, status string, keep bool) (bool, error) {
	put = put.Map(func(e *registry.Entry) *registry.Entry { return e.WithToken(g.Token) })
	first := g.register(put, func(*registry.Entry) string { return status })
	first.keep = func(*registry.Entry) bool { return keep }
	r, err := g.begin(ctx, put, expect, keep)
	if err != nil {
		return false, err
	}
	return r.finish(ctx, first, put.Head.Key)
}

// begin starts the log of a unit's events, if its files are as expected.
func (g *Guard) begin(ctx context.Context, u *registry.Unit, expect []*registry.Entry, keep bool) (*race, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	r := newRace(g, u)
	some := datadir.Selection{Units: []registry.Key{registry.UnitKey(u.Head.Key, u.Head.ServiceID)}, Entries: slices.Collect(maps.Keys(r.keys))}
	files, log, err := g.Mirror.Record(some, r.concerns)
	if err != nil {
		return nil, err
	}
	if !asExpected(files, expect, u, keep) {
		log.Close()
		return nil, ErrChanged
	}
	r.log, r.have, r.want = log, files, maps.Clone(files)
	for key := range files {
		r.keys[key] = true
	}
	return r, nil
}

// finish sends the first write, of the entry key, and settles the race.
func (r *race) finish(ctx context.Context, first write, key registry.Key) (raced bool, err error) {
	ctx, cancel := wait.Outlive(ctx, stopGrace)
	defer cancel()
	writeErr := first.send(ctx)
	if r.Late != nil && errors.Is(writeErr, context.DeadlineExceeded) {
		r.Late.takeOver(r, first, key)
		return false, writeErr
	}
	defer r.log.Close()
	r.readAfter(first, writeErr)
	settleErr := r.settle(ctx)
	return r.ownerWrote(), errors.Join(writeErr, settleErr)
}

// asExpected compares the files with what the caller planned from. A sidecar
// that is no part of the unit is ignored, unless the unit is about to be
// deregistered, which might remove the sidecar too.
func asExpected(files registry.Set, expect []*registry.Entry, put *registry.Unit, keep bool) bool {
	for _, e := range expect {
		if files[e.Key] != e {
			return false
		}
	}
	count := 0
	for _, e := range files {
		if !keep || put.Sidecar != nil || e.Owner() != registry.SidecarID(put.Head.ID) {
			count++
		}
	}
	return count == len(expect)
}
