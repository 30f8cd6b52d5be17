package node

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"regkeep/agent/control"
	"regkeep/agent/internal/slots"
	"regkeep/agent/setup"
	"regkeep/tokens/problem"
	"regkeep/tokens/wait"
)

// until repeats a check until it passes, or returns its last error.
func (p *planner) until(ctx context.Context, check operation) error {
	const every = 250 * time.Millisecond
	for end := time.Now().Add(p.Patience); ; {
		if err := check(ctx); err == nil || time.Until(end) < every || !wait.Sleep(ctx, every) {
			return err
		}
	}
}

func (p *planner) awaitTokens(ctx context.Context) error {
	if err := p.until(ctx, p.checkTokens); err != nil {
		return fmt.Errorf("%w; see regkeep status and journalctl -u regkeep, then run this again", err)
	}
	return nil
}

// gated has each step that a stage plans begin by making sure of regkeep's tokens. They may have died
// since an earlier run saw them.
func (p *planner) gated(stage operation) operation {
	return func(ctx context.Context) error {
		first := len(p.steps)
		err := stage(ctx)
		for i := first; i < len(p.steps) && !p.isImage(); i++ {
			if s := &p.steps[i]; len(s.operations) > 0 {
				s.operations = slices.Insert(s.operations, 0, p.awaitTokens)
			}
		}
		return err
	}
}

// checkTokens returns nil if Consul and Nomad could do without their static tokens now. While Consul is
// down, or stuck in its start, nothing can confirm a token, and one that its source has just given will do.
func (p *planner) checkTokens(ctx context.Context) error {
	s := p.settings
	agent, err := p.Machine.Unit(ctx, consulUnit)
	if err != nil {
		return err
	}
	canConfirm := agent.isUp() || !p.consul.hasUnit
	status, err := p.Machine.Status(ctx, s)
	if err != nil {
		return err
	}
	if err := p.checkStatus(status, canConfirm); err != nil || s.DryRun {
		return err
	}
	if s.AgentTokensFile != "" {
		inFile, err := p.Machine.TokensFile(ctx, s)
		if err != nil {
			return err
		}
		for _, token := range inFile.Tokens {
			if canConfirm && token.Basis != control.BasisConsul {
				return fmt.Errorf("the %s token is not confirmed by Consul: %s", token.Name, token.Reason)
			}
		}
	}
	if t, ok := p.nomadsToken(); ok && canConfirm && p.nomad.hasUnit {
		keys, err := p.readGatewayKeys(t)
		if err != nil {
			return err
		}
		if err := p.Machine.CallGateway(ctx, s, keys[len(keys)-1]); err != nil {
			return fmt.Errorf("the gateway does not serve Nomad: %w", err)
		}
	}
	return nil
}

func (p *planner) checkStatus(status *control.Status, canConfirm bool) error {
	for _, found := range status.Problems {
		if found.Code == problem.Config { // it runs on other settings than these
			return errors.New(found.Message)
		}
	}
	for _, t := range p.settings.Tokens() {
		isCurrent := func(held control.TokenStatus) bool { return held.Role == t.Name && held.State == "current" }
		if t.HasSource() && !t.PerService() && !slices.ContainsFunc(status.Tokens, isCurrent) {
			return explain(status, t.Name, "regkeep has no "+t.Name+" token")
		}
		for _, slot := range t.AgentSlots {
			isSet := func(held slots.Held) bool { return held.Slot == slot && held.Role == t.Name }
			if canConfirm && !p.settings.DryRun && !slices.ContainsFunc(status.Slots, isSet) {
				return explain(status, t.Name, "the Consul agent has not taken the "+t.Name+" token in its slot "+slot)
			}
		}
	}
	if canConfirm && !status.Ready {
		return explain(status, "", "regkeep is not ready")
	}
	return nil
}

// explain adds the problem of a token, or else the first of any.
func explain(status *control.Status, name, what string) error {
	if len(status.Problems) == 0 {
		return errors.New(what)
	}
	i := slices.IndexFunc(status.Problems, func(found problem.Problem) bool { return found.Role == name })
	return fmt.Errorf("%s: %s", what, status.Problems[max(i, 0)].Message)
}

// isOutdated reports whether a program runs on files that have changed since it started.
func (p *planner) isOutdated(unit string, state UnitState) bool {
	invocation, changed := p.record.Outdated[unit]
	return state.runs() && changed && invocation == state.Invocation
}

// planRestarts restarts Consul and then Nomad, or leaves that to the operator.
func (p *planner) planRestarts(context.Context) error {
	p.planReload()
	var order string
	for _, g := range []*program{p.consul, p.nomad} {
		switch changes := g.state.runs() && p.due[g.unit]; {
		case !changes && !p.isOutdated(g.unit, g.state):
		case p.Restart:
			p.add(setup.Restart, kindUnit, g.unit, "", p.restart(g.unit))
		default:
			p.add(setup.Restart, kindUnit, g.unit, "only with -restart")
			order += "; systemctl restart " + g.unit
		}
	}
	if order != "" {
		p.note("Give -restart, or when the other changes are made, run in this order: %s", order[len("; "):])
	}
	p.waitsForRestart = order != ""
	return nil
}

func (p *planner) restart(unit string) operation {
	return func(ctx context.Context) error {
		// A Nomad that requires Consul has restarted with it.
		state, err := p.Machine.Unit(ctx, unit)
		if err != nil || !p.isOutdated(unit, state) {
			return err
		}
		return p.Machine.Systemctl(ctx, "restart", unit)
	}
}
