package agent

import (
	"cmp"
	"maps"
	"slices"

	"regkeep/agent/control"
	"regkeep/agent/fleet"
	"regkeep/reconcile"
	"regkeep/reconcile/orphan"
	"regkeep/reconcile/report"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// lookForFleet returns where to publish the node's summary, and the summary; or false while the
// node's name or the cleanup token is missing. A dry run has no target, so the fleet shows it as missing.
func (d *daemon) lookForFleet() (fleet.Target, fleet.Summary, bool) {
	s := d.settings()
	if s.FleetPrefix == "" || s.DryRun {
		return fleet.Target{}, fleet.Summary{}, true
	}
	last, cleanup := d.reports.read(), d.keepers.Verified().Cleanup()
	if last.Self.Node == "" || cleanup == nil {
		return fleet.Target{}, fleet.Summary{}, false
	}
	target := fleet.Target{
		Consul: d.consul(), Token: *cleanup, Prefix: s.FleetPrefix, Node: last.Self.Node, TTL: s.FleetTTL,
	}
	return target, d.summarize(d.Status(), last.Report), true
}

func (d *daemon) summarize(status *control.Status, step reconcile.Report) fleet.Summary {
	// A summary that has been written shows that this problem is over.
	isOver := func(p problem.Problem) bool { return p.Code == problem.Fleet }
	status.Problems = slices.DeleteFunc(status.Problems, isOver)
	s := fleet.Summary{
		Version: cmp.Or(status.Version, "unknown"), Well: !status.Troubled(), Ready: status.Ready, Unprotected: status.Unprotected,
		Incomplete: !status.Adopting || !step.Complete, Problems: []fleet.Problem{}, Tokens: []fleet.Token{},
	}
	dead, others := map[secret.Fingerprint]bool{}, map[secret.Fingerprint]int{}
	for token := range step.TokensInUse() {
		others[token]++
	}
	for _, e := range status.Entries {
		others[e.Token]++
		switch e.State {
		case report.StateStranded:
			s.Stranded++
			dead[e.Token] = true
		case report.StateDrift:
			s.Drift++
		}
	}
	for _, o := range status.Orphans {
		if o.Result != orphan.Waiting {
			s.Orphans++
		}
	}
	for _, p := range status.Problems {
		s.Problems = append(s.Problems, fleet.Problem{Code: string(p.Code), Role: p.Role})
		s.Incomplete = s.Incomplete || p.Code == problem.DataDir
	}
	slices.SortFunc(s.Problems, func(a, b fleet.Problem) int {
		return cmp.Or(cmp.Compare(a.Code, b.Code), cmp.Compare(a.Role, b.Role))
	})
	s.Problems = slices.Compact(s.Problems)

	for _, t := range status.Tokens {
		s.Tokens = append(s.Tokens, fleet.Token{Role: t.Role, Fingerprint: t.Fingerprint, Accessor: t.Accessor})
		delete(others, t.Fingerprint)
	}
	for _, token := range slices.Sorted(maps.Keys(others)) {
		if accessor := d.log.AccessorOf(token); accessor != "" {
			s.Tokens = append(s.Tokens, fleet.Token{Fingerprint: token, Accessor: accessor})
		} else if token != "" && !dead[token] {
			s.Incomplete = true // it is yet to be asked about
		}
	}
	d.addAgentTokens(&s)
	return s
}

// addAgentTokens adds those that the Consul agent itself uses. No stored entry shows them.
func (d *daemon) addAgentTokens(s *fleet.Summary) {
	accessors := cmp.Or(d.surveys.last.Load(), &agentAccessors{})
	s.Incomplete = s.Incomplete || !accessors.complete
	for _, accessor := range accessors.sorted {
		if i := slices.IndexFunc(s.Tokens, func(t fleet.Token) bool { return t.Accessor == accessor }); i >= 0 {
			s.Tokens[i].InAgent = true
		} else {
			s.Tokens = append(s.Tokens, fleet.Token{Accessor: accessor, InAgent: true})
		}
	}
}

func (d *daemon) fleetProblems() []problem.Problem {
	if failure := d.publisher.Failure(); failure != "" {
		return []problem.Problem{{Code: problem.Fleet, Message: failure}}
	}
	return nil
}
