// Package node works out, and makes, all that follows from the settings on one machine or in its image.
//
// A run reads what is there, and lists the steps that are missing. Their order keeps the node in service
// after each of them: regkeep is started first, and Consul's and Nomad's configuration changes only once
// regkeep has living tokens for them. The way back is the reverse: they get lasting tokens and restart,
// and only then regkeep stops.
//
// A record that only root can read says which files setup has written, what they replaced, and which
// restarts are still due. It is written before each change, so the next run finishes one that was killed.
// Every file is reached through [tree], which follows no link that another user could have made.
package node

import (
	"context"
	"fmt"
	"time"

	"regkeep/agent/config"
	"regkeep/agent/setup"
)

// Options say what a run is to do, and where.
type Options struct {
	// Root is "/", or the directory of an image. Config and every path in the settings are below it.
	Root, Config string
	// From is a node's directory from regkeep setup servers, or "".
	From string
	// FromUser may own From besides root, as the user who has run sudo does.
	FromUser int

	Apply, Remove, Force, Restart bool

	// Bin is the program that the units run if the machine has none that names it.
	Bin string
	// HostName is empty for an image.
	HostName  string
	Documents Documents
	// Machine is nil for an image, in which nothing is run.
	Machine Machine
	// Patience is how long a step waits for regkeep.
	Patience time.Duration
}

// Documents prints what regkeep init prints.
type Documents interface {
	// Print takes the arguments of regkeep init.
	Print(args ...string) ([]byte, error)
	// PrintSinks is regkeep init systemd-tokens, for settings that may not be in their file yet.
	PrintSinks(*config.Settings) ([]byte, error)
}

// The actions that only a node has.
const (
	enable  setup.Action = "enable"
	disable setup.Action = "disable"
	start   setup.Action = "start"
	stop    setup.Action = "stop"
	reload  setup.Action = "reload"
	await   setup.Action = "wait"
)

// operation is the smallest part of a step. A run may be killed before or after any.
type operation func(context.Context) error

// step is a change, and how it is made.
type step struct {
	setup.Change
	// operations is empty if this run does not make the change.
	operations []operation
}

// planner collects the steps. It writes nothing until they are carried out.
type planner struct {
	Options
	tree   tree
	record *record

	settings      *config.Settings
	user          account // of Consul, and so of regkeep
	consul, nomad *program
	// fragment is the file that puts Nomad behind the gateway, if one will be in force.
	fragment string
	// hadTokensFile is the file that regkeep kept for Consul before this run, or "".
	hadTokensFile string
	// edited has, for Consul's and Nomad's unit, the files that the way back leaves because they have changed.
	edited map[string][]string
	// waitsForRestart is set if a restart of Consul or Nomad is left to the operator.
	waitsForRestart bool
	handOver

	steps []step
	notes []string
	// lacking has the credentials that the node would be without. If there is one, no step is carried out.
	lacking []setup.Change
	// planned has what the steps so far will have made of a path. It is nil for a file that will be gone.
	planned map[string]*file
	// wanted has the files of the record that the settings still call for.
	wanted map[string]bool
	// due has what the steps so far, or those of an earlier run, call for: see [made.Affects].
	due map[string]bool
}

// Run returns what differs. With Apply it makes the changes, up to the first that fails.
func Run(ctx context.Context, o Options) (setup.Plan, error) {
	p := &planner{
		Options: o, tree: newTree(o.Root),
		planned: map[string]*file{}, wanted: map[string]bool{}, due: map[string]bool{},
		edited: map[string][]string{},
	}
	stages := p.wayThere()
	if o.Remove {
		stages = p.wayBack()
	}
	if err := inTurn(ctx, append([]operation{p.readRecord}, stages...)...); err != nil {
		return setup.Plan{}, err
	}
	if len(p.lacking) > 0 {
		return setup.Plan{Changes: p.lacking}, nil
	}
	err := p.carryOut(ctx)
	plan := setup.Plan{Notes: p.notes}
	for _, s := range p.steps {
		plan.Changes = append(plan.Changes, s.Change)
	}
	return plan, err
}

func inTurn(ctx context.Context, operations ...operation) error {
	for _, do := range operations {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := do(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (p *planner) carryOut(ctx context.Context) error {
	if !p.Apply || !p.hasWork() {
		return nil
	}
	unlock, err := p.lock()
	if err != nil {
		return err
	}
	defer unlock()
	for i, s := range p.steps {
		if err := inTurn(ctx, s.operations...); err != nil {
			return fmt.Errorf("%s %s %s: %w", s.Action, s.Kind, s.Name, err)
		}
		p.steps[i].Done = len(s.operations) > 0
	}
	return nil
}

func (p *planner) hasWork() bool {
	for _, s := range p.steps {
		if len(s.operations) > 0 {
			return true
		}
	}
	return false
}

func (p *planner) add(action setup.Action, kind, name, detail string, operations ...operation) {
	p.steps = append(p.steps, step{setup.Change{Action: action, Kind: kind, Name: name, Detail: detail}, operations})
}

func (p *planner) leave(kind, name, why string) { p.add(setup.Leave, kind, name, why) }

func (p *planner) note(format string, args ...any) {
	p.notes = with(p.notes, fmt.Sprintf(format, args...))
}

func (p *planner) isImage() bool { return p.Machine == nil }
