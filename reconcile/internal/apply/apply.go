// Package apply carries out planned steps: move, repair, register, deregister and
// restore. Each is recorded in the intent log before it is sent.
package apply

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"regkeep/reconcile/guard"
	"regkeep/reconcile/internal/intentlog"
	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/observe"
	"regkeep/reconcile/internal/plan"
	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/internal/ttl"
	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// movesAtOnce keeps the agent, which registers serially, from idling between
// requests. More would only queue there, and widen the race with owners.
const movesAtOnce = 2

// Applier has what every write needs. Nothing may change the Cache or the Facts while it runs.
type Applier struct {
	intentlog.History
	Consul   *consul.Client
	Mirror   *datadir.Mirror
	Watchdog *ttl.Watchdog // nil without a Mirror
	Late     *guard.Late
	Notices  *problem.Notices
	Cache    *node.Cache
	Facts    *plan.Facts
	// Latest has a copy of the newest Facts, since a late write is settled while the loop goes on.
	Latest *atomic.Pointer[plan.Facts]
	// Reader is the token that the agent is read with.
	Reader secret.Token
}

// Outcome is how one step went.
type Outcome struct {
	plan.Step
	Err error
	// Raced is set if the owner wrote during a move.
	Raced bool
	// Written has the entries that the agent was sent.
	Written []registry.Key
	At      time.Time
}

// Announce records steps. The caller flushes the log before it takes them. A retry is
// the same action, and is not recorded again.
func (a Applier) Announce(steps []plan.Step) {
	for _, s := range steps {
		if s.Action == task.Move {
			a.Watchdog.BeforeMove(s.Put)
		}
		if s.Unties != nil {
			a.Log.Untied.Put(s.Key, *s.Unties)
		}
		if s.Declaration != nil {
			a.recordPending(s)
		}
		if a.Facts.Retries.Of(s.Task).Err == nil {
			a.History.Announce(s.Task, s.Reason, s.Token.Fingerprint(), s.Role)
		}
	}
}

// Repair writes the agent's view to the catalog. seen is the reading that the steps were planned from.
func (a Applier) Repair(ctx context.Context, seen *node.Observation, steps []plan.Step) []Outcome {
	return run(ctx, steps, observe.Parallel, func(ctx context.Context, o *Outcome) error {
		if o.Row != nil {
			return writeRow(ctx, a.Consul, seen, o.Step)
		}
		return WriteRows(ctx, a.Consul, o.Role, o.Token, seen, o.Keys)
	})
}

// Move replays units under their new token.
func (a Applier) Move(ctx context.Context, steps []plan.Step) []Outcome {
	m := &mover{Applier: a, steps: steps}
	outcomes := run(ctx, steps, movesAtOnce, m.move)
	for _, s := range steps {
		a.Watchdog.AfterMove(s.Put, false, nil) // for those that were never replayed
	}
	return outcomes
}

// Node takes the steps of the node's plan, in order.
func (a Applier) Node(ctx context.Context, steps []plan.Step) []Outcome {
	return run(ctx, steps, 1, func(ctx context.Context, o *Outcome) error {
		switch o.Action {
		case task.Register:
			return a.register(ctx, o)
		case task.Deregister:
			return a.undeclare(ctx, o.Step)
		default:
			return a.restore(ctx, o.Step)
		}
	})
}

// run returns the outcomes of the steps that it began. It begins none under a token that has turned out dead.
func run(ctx context.Context, steps []plan.Step, atOnce int, do func(context.Context, *Outcome) error) []Outcome {
	var dead sync.Map
	outcomes := make([]Outcome, len(steps))
	task.ForEach(steps, atOnce, func(i int, s plan.Step) {
		if _, isDead := dead.Load(s.Token); isDead || ctx.Err() != nil {
			return
		}
		o := &outcomes[i]
		o.Step = s
		o.Err = do(ctx, o)
		o.At = time.Now()
		if errors.Is(o.Err, secret.ErrDead) {
			dead.Store(o.Token, true)
		}
	})
	return slices.DeleteFunc(outcomes, func(o Outcome) bool { return o.At.IsZero() })
}

// Guard returns a race guard that writes under a token.
func (a Applier) Guard(token secret.Token) *guard.Guard {
	g := NewGuard(a.Consul, a.Mirror, a.Facts.Self, token, a.Reader)
	g.Late, g.Answered = a.Late, a.Consul.AwaitOverdue
	g.Lend = func(e, service *registry.Entry) (secret.Token, error) {
		return a.Latest.Load().TokenToRepeat(e, service)
	}
	return g
}

// NewGuard makes a guard that writes under one token and reads under another.
func NewGuard(client *consul.Client, mirror *datadir.Mirror, self consul.Self, write, read secret.Token) *guard.Guard {
	return &guard.Guard{
		Agent: client, Mirror: mirror, Token: write, MarksSidecars: self.MarksSidecars(), Echoes: self.CentralConfig,
		Status: func(ctx context.Context, checkID string) (string, error) {
			failing, err := client.NotPassing(ctx, read)
			if status, listed := failing[checkID]; listed {
				return status.Status, err
			}
			return registry.Passing, err
		},
	}
}

// NoteRace reports a race that the guard could not settle.
func (a Applier) NoteRace(key registry.Key, err error) {
	if errors.Is(err, guard.ErrLost) || errors.Is(err, guard.ErrUnsettled) {
		a.Notices.Add(problem.New(problem.Race, "%s: %v", key, err))
	}
}

// rulesFor names the rules that registering a unit needs.
func (a Applier) rulesFor(u *registry.Unit) string {
	name := u.Head.Name
	if u.Head.Kind == registry.KindCheck {
		name = ""
		if service := a.Cache.Service(u.Head.ServiceID); service != nil {
			name = service.Name
		}
	}
	rules := report.WriteRule(name, a.Facts.Self.Node)
	if u.Sidecar != nil {
		rules += " and " + report.WriteRule(u.Sidecar.Head.Name, "")
	}
	return rules
}

// WriteRows writes the agent's view of one service's entries, or of one
// node-level check, to the catalog.
func WriteRows(ctx context.Context, client *consul.Client, role string, token secret.Token, seen *node.Observation, keys []registry.Key) error {
	if !seen.FromLeader() {
		return node.ErrStale
	}
	agent := seen.Local.Agent
	var service json.RawMessage
	var checks []json.RawMessage
	for _, key := range keys {
		if key.Kind == registry.KindService {
			service = agent.Service(key.ID).CatalogForm(seen.Catalog.Service(key.ID))
		} else {
			checks = append(checks, agent.Check(key.ID).Raw)
		}
	}
	err := client.Repair(ctx, token, seen.Node, service, checks)
	return report.Needs(err, role, report.WriteRule(node.ServiceName(agent, keys[0]), seen.Node))
}

// writeRow writes the check's row that a step carries, and nothing of the agent's view.
func writeRow(ctx context.Context, client *consul.Client, seen *node.Observation, s plan.Step) error {
	if !seen.FromLeader() {
		return node.ErrStale
	}
	err := client.Repair(ctx, s.Token, seen.Node, nil, []json.RawMessage{s.Row.Raw})
	return report.Needs(err, s.Role, report.WriteRule(s.Row.ServiceName, seen.Node))
}
