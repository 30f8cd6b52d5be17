// Package servers makes, changes and removes the objects that a fleet needs in Consul and Vault.
//
// A run asks the servers what they have, has package model work out what they should have, and plans the
// difference. Nothing is written until the whole plan is known, no name in it is taken, and the tokens have
// the rights for it. The writes then go kind by kind, so that an object never exists before what it uses.
// Each can be told from its result, so the next run finishes one that was killed. The exceptions are what
// Vault does not show again: see secret_id.go and engine.go.
//
// Nothing is removed while something that stays uses it, or while it has living leases: see sweep.go.
package servers

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"regkeep/agent/config"
	"regkeep/agent/connect"
	"regkeep/agent/setup"
	"regkeep/agent/setup/model"
	"regkeep/tokens/secret"
)

// Concurrency is the most requests that a run has under way.
const Concurrency = 16

// Setup is one run of regkeep setup servers.
type Setup struct {
	// Fleet is the nodes' settings, from config.Describe. Admin is the way to the servers, loaded as config.Admin.
	Fleet, Admin *config.Settings
	Network      connect.Network

	model.Options
	Datacenter string       // of the nodes; by default that of the Consul agent that is asked
	Reviewer   secret.Token // the JWT with which a new login asks Kubernetes
	Out        string       // the directory for the nodes' folders, or ""

	Apply, Force bool
	NewSecretID  bool // make a secret ID for each folder that has no good one, even if its role has others
	RemoveShared bool // the nodes are the last, so the logins that nodes share can go too

	// Progress may be nil. It is called from several goroutines.
	Progress func(phase string, done, total int)
}

// run has what one run has learned.
type run struct {
	Setup
	consul, vault *api // vault is nil if no token comes from there
	servers       model.Servers
	vaultID       string // tells this Vault from another that uses the same Consul
	client        string // the node of the Consul agent that is asked, or "" if that is a server
	model         *model.Model
	wanted        objects
	asked         map[ref]bool // has been read, whether or not it exists
	notes         []string

	// mu guards these while requests are under way.
	mu     sync.Mutex
	found  objects
	tokens map[ref]tokenAnswer       // that this run has written
	labels map[string]secretIDLabels // by the accessor of a secret ID
}

// Model returns the objects that the nodes need. It changes nothing.
func (s Setup) Model(ctx context.Context) (*model.Model, error) {
	r, err := s.begin(ctx)
	if err != nil {
		return nil, interrupted(ctx, err)
	}
	return r.model, nil
}

// Run returns the plan, and with Apply carries it out. After an error, the plan says what was done.
func (s Setup) Run(ctx context.Context) (setup.Plan, error) {
	if s.Apply && s.Out != "" {
		release, err := lockOut(s.Out)
		if err != nil {
			return setup.Plan{}, err
		}
		defer release()
	}
	r, err := s.begin(ctx)
	if err != nil {
		return setup.Plan{}, interrupted(ctx, err)
	}
	steps, err := r.plan(ctx)
	if err == nil && s.Apply {
		steps, err = r.apply(ctx, steps)
	}
	plan := setup.Plan{Notes: r.notes}
	for _, step := range steps {
		plan.Changes = append(plan.Changes, step.Change)
	}
	return plan, interrupted(ctx, err)
}

func interrupted(ctx context.Context, err error) error {
	if err != nil && ctx.Err() != nil {
		return errors.New("interrupted; run this again to finish")
	}
	return err
}

// begin connects, and works out the model.
func (s Setup) begin(ctx context.Context) (*run, error) {
	r := &run{
		Setup: s, wanted: objects{}, found: objects{},
		asked: map[ref]bool{}, tokens: map[ref]tokenAnswer{}, labels: map[string]secretIDLabels{},
	}
	if err := cmp.Or(r.connectConsul(), r.connectVault()); err != nil {
		return nil, err
	}
	if err := r.survey(ctx); err != nil {
		return nil, err
	}
	options, err := r.completeOptions(ctx)
	if err != nil {
		return nil, err
	}
	r.model, err = model.Build(r.Fleet, options, r.servers)
	if err != nil {
		return nil, config.BadSetup("%w", err)
	}
	if err := r.checkEngineAddr(options.EngineAddr); err != nil {
		return nil, err
	}
	return r, r.keepTTLs(ctx)
}

func (r *run) note(sentence string) { r.notes = append(r.notes, sentence) }

func (r *run) apiOf(k kind) *api {
	if k.inVault() {
		return r.vault
	}
	return r.consul
}

// counter reports the progress of one phase.
type counter struct {
	report func(phase string, done, total int)
	phase  string
	total  int
	done   atomic.Int64
}

func (r *run) count(phase string, total int) *counter {
	return &counter{report: r.Progress, phase: phase, total: total}
}

// each calls do for the items, some at once. After an error it begins no more, and waits for those under way.
func each[T any](ctx context.Context, progress *counter, items []T, do func(T) error) error {
	group, stopped := errgroup.WithContext(ctx)
	group.SetLimit(Concurrency)
	for _, item := range items {
		group.Go(func() error {
			if stopped.Err() != nil {
				return stopped.Err()
			}
			err := do(item)
			if progress.report != nil {
				progress.report(progress.phase, int(progress.done.Add(1)), progress.total)
			}
			return err
		})
	}
	return group.Wait()
}
