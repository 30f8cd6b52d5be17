package main

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/urfave/cli/v3"

	"regkeep/agent/config"
	"regkeep/agent/fleet"
	"regkeep/agent/oneshot"
)

func fleetCommand(c console) *cli.Command {
	bound := bindSettings(config.Fleet)
	var query fleet.Query
	var all bool
	return &cli.Command{
		Name: "fleet", Usage: "Show how every node stands, from any machine",
		Description: `
Prints a verdict, and each node that needs a look. It needs no daemon, only the daemons'
-fleet-prefix and a token with the rules of regkeep init policy-fleet. A node without
a living daemon is missing, and so is one that has left, until Consul reaps it. Exits 3
unless every node that it lists is ok, and with -accessor also if a node cannot say
whether it holds the token.

Examples:
  regkeep fleet -fleet-prefix regkeep/fleet -skip 'server-*'
  regkeep fleet -config /etc/regkeep/regkeep.hcl -node 'web-*' -json
  regkeep fleet -fleet-prefix regkeep/fleet -accessor 6a1253d2-1785-24fd-91c2-f8e78c745511`,
		Flags: bound.with(
			textFlag("node", collect(&query.Nodes), "only nodes whose name matches `GLOB`; repeatable"),
			textFlag("skip", collect(&query.Skip), "leave out nodes whose name matches `GLOB`, such as the servers; repeatable"),
			textFlag("accessor", parseAccessor(&query.Accessor), "only nodes that hold the token with this accessor `ID`"),
			switchFlag("all", &all, "also list the nodes that are ok"),
		),
		Action: bound.action(func(ctx context.Context, _ *cli.Command, settings *config.Settings) error {
			query.Prefix = settings.FleetPrefix
			if query.Prefix == "" {
				return usagef("give the daemons' -fleet-prefix, or their -config")
			}
			report, err := readFleet(ctx, c, settings, query)
			if err != nil {
				return err
			}
			describe := func(p printer, report fleet.Report) {
				printFleet(p, report, query.Accessor, all || query.Accessor != "")
			}
			troubled := slices.ContainsFunc(report.Nodes, func(n fleet.Node) bool { return n.State != fleet.StateOK })
			return cmp.Or(show(c, settings.JSON, report, describe), problemsIf(troubled || len(report.Unknown) > 0))
		}),
	}
}

func readFleet(ctx context.Context, c console, settings *config.Settings, query fleet.Query) (fleet.Report, error) {
	borrowed, err := oneshot.Borrow(ctx, settings, true, c.logger(settings))
	if err != nil {
		return fleet.Report{}, err
	}
	defer borrowed.Release()
	return fleet.Read(ctx, borrowed.Consul, borrowed.Registration, query)
}

func printFleet(p printer, report fleet.Report, accessor string, all bool) {
	if len(report.Nodes) == 0 && len(report.Unknown) == 0 {
		p.wrap(0, "No node reports a token with that accessor.")
		p.next(2, "check it with consul acl token read -id "+accessor)
		return
	}
	counts, unprotected := map[fleet.State]int{}, 0
	for _, n := range report.Nodes {
		counts[n.State]++
		if n.Summary != nil {
			unprotected += n.Unprotected
		}
	}
	p.verdict(counts[fleet.StateOK] < len(report.Nodes), len(report.Unknown) > 0, "of %s, %s ok, %s with a problem, %s missing. %s unprotected.",
		counted(len(report.Nodes), "node", "nodes"), strconv.Itoa(counts[fleet.StateOK]), strconv.Itoa(counts[fleet.StateProblem]),
		strconv.Itoa(counts[fleet.StateMissing]), counted(unprotected, "entry is", "entries are"))
	steps := map[fleet.State]string{
		fleet.StateProblem: "run regkeep status on each",
		fleet.StateMissing: "run systemctl status regkeep on each, and check its fleet_prefix; -skip leaves out a node that should have no daemon",
	}
	for _, alike := range groupBy(report.Nodes, func(n fleet.Node) fleet.State { return n.State }) {
		state := alike[0].State
		if state == fleet.StateOK && !all {
			continue
		}
		p.line("\n%s:", string(state))
		for _, n := range alike {
			p.wrap(2, "%s", strings.TrimSuffix(n.Node+": "+describeNode(n, accessor), ": "))
		}
		if steps[state] != "" {
			p.next(4, steps[state])
		}
	}
	if len(report.Unknown) > 0 {
		p.line("\nThese cannot say whether they hold it:")
	}
	for _, node := range report.Unknown {
		p.line("  %s", node)
	}
}

// describeNode adds, for a search by accessor, which of the node's tokens that is.
func describeNode(n fleet.Node, accessor string) string {
	if accessor == "" {
		return n.Detail
	}
	held := "holds it"
	for _, t := range n.Tokens {
		switch {
		case !strings.EqualFold(t.Accessor, accessor):
		case t.Role != "":
			held = "has it as its " + t.Role + " token, " + string(t.Fingerprint)
		case t.InAgent:
			held = "has it in Consul's own slots or configuration, or in a check's header"
			if t.Fingerprint != "" {
				held += ", and has entries on it"
			}
		default:
			held = "has entries on it, as " + string(t.Fingerprint)
		}
	}
	return strings.TrimSuffix(held+"; "+n.Detail, "; ")
}
