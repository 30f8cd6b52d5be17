package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/urfave/cli/v3"

	"regkeep/agent/audit"
	"regkeep/agent/config"
	"regkeep/agent/leaked"
	"regkeep/reconcile/inspect"
	"regkeep/reconcile/leak"
	"regkeep/reconcile/orphan"
)

func auditCommand(c console) *cli.Command {
	bound := bindSettings(config.Audit)
	var options audit.Options
	return &cli.Command{
		Name: "audit", Usage: "Find frozen health, orphans and leaked tokens in the whole cluster",
		Description: `
Runs on any machine, needs nothing installed, and writes nothing. It shows what its
tokens let it see, and says which right or flag would show the rest.
regkeep init policy-audit prints the rights. Exits 3 if it finds anything, and
otherwise 1 if there is something that it could not see.

Examples:
  regkeep audit
  regkeep audit -ask-agents
  regkeep audit -ask-agents -nomad-addr nomad.example.com:4646 -vault-mount consul -json`,
		Flags: bound.with(
			switchFlag("ask-agents", &options.AskAgents,
				"ask each living agent for its own view, which alone shows frozen health; the token must only read"),
			&cli.Uint16Flag{Name: "agent-port", Destination: &options.AgentPort, HideDefault: true,
				Usage: "with -ask-agents, the agents' HTTP or HTTPS `PORT`; by default that of -consul-addr"},
		),
		Action: bound.action(func(ctx context.Context, cmd *cli.Command, settings *config.Settings) error {
			if cmd.IsSet("agent-port") && (!options.AskAgents || options.AgentPort == 0) {
				return usagef("-agent-port needs -ask-agents, and a port from 1 to 65535")
			}
			bar := newProgress(c.err)
			options.Settings, options.Logger, options.Progress = settings, c.logger(settings), bar.update
			report, err := audit.Run(ctx, options)
			bar.clear()
			if ctx.Err() != nil {
				return errors.New("interrupted")
			} else if err != nil {
				return err
			}
			if err := cmp.Or(show(c, settings.JSON, report, printAudit), problemsIf(report.Found())); err != nil {
				return err
			}
			if len(report.Unchecked) > 0 {
				return errors.New("nothing was found, but not everything could be seen; the output says what would show it")
			}
			return nil
		}),
	}
}

func printAudit(p printer, r *audit.Report) {
	t := r.Totals
	troubled := slices.DeleteFunc(slices.Clone(r.Nodes), func(n *audit.Node) bool { return n.State != audit.StateProblem })
	switch {
	case r.Found():
		p.line("PROBLEM: found on %s of %s, and %s.", strconv.Itoa(len(troubled)), counted(t.Nodes, "node", "nodes"),
			counted(t.LeakedTokens, "token is leaked", "tokens are leaked"))
	case len(r.Unchecked) > 0:
		p.line("UNKNOWN: nothing was found on %s, but not everything could be seen.", counted(t.Nodes, "node", "nodes"))
	default:
		p.line("OK: nothing is wrong on %s.", counted(t.Nodes, "node", "nodes"))
	}
	p.line("")
	p.line("Nodes:    %s", fmt.Sprintf("%d in all, %d protected, %d failed, %d not fully seen", t.Nodes, t.Protected, t.FailedNodes, t.Unknown))
	p.line("Services: %s", fmt.Sprintf("%d frozen, %d orphaned, %d missing, %d on a token that ends, %d left out by regkeep",
		t.Frozen, t.Orphans, t.Missing, t.EndingTokens, t.Unprotected))
	p.line("Tokens:   %s", fmt.Sprintf("%d leaked, %d static, %d not judged", t.LeakedTokens, t.StaticTokens, t.UnknownTokens))

	const mostNodes = 10
	for _, n := range troubled[:min(len(troubled), mostNodes)] {
		printAuditedNode(p, n)
	}
	if more := len(troubled) - mostNodes; more > 0 {
		p.line("\n%s a problem too; -json lists them.", counted(more, "more node has", "more nodes have"))
	}
	printTokenGroups(p, "Leaked tokens:", r.Tokens, audit.Leaked)
	if t.LeakedTokens > 0 {
		p.next(2, "list them with regkeep cleanup -tokens and the same addresses, and delete them with -apply")
	}
	printTokenGroups(p, "Static tokens, which nothing will end:", r.Tokens, audit.Static)
	printUnchecked(p, "Not seen:", r.Unchecked)
	printNotes(p, r.Notes)
}

// printAuditedNode shows the first few findings of each kind, with that kind's next step.
func printAuditedNode(p printer, n *audit.Node) {
	const mostOfKind = 3
	p.line("\nNode %s:", n.Node)
	for findings := n.Findings; len(findings) > 0; {
		first, shown := findings[0], 0
		findings = slices.DeleteFunc(slices.Clone(findings), func(f inspect.Finding) bool {
			alike := f.Kind == first.Kind && f.Next == first.Next
			if alike && shown < mostOfKind {
				p.wrap(2, "%s: %s", strings.TrimSpace(string(f.Kind)+" "+f.ID), f.Detail)
			}
			if alike {
				shown++
			}
			return alike
		})
		if shown > mostOfKind {
			p.line("  and %s more", strconv.Itoa(shown-mostOfKind))
		}
		p.next(4, first.Next)
	}
}

// printTokenGroups gives a line for each kind among the tokens that have a result. They are oldest first.
func printTokenGroups(p printer, title string, tokens []*leaked.Token, result orphan.Result) {
	byKind := map[leak.Kind][]*leaked.Token{}
	for _, t := range tokens {
		if t.Result == result {
			byKind[t.Kind] = append(byKind[t.Kind], t)
		}
	}
	if len(byKind) > 0 {
		p.line("\n%s", title)
	}
	for _, kind := range slices.Sorted(maps.Keys(byKind)) {
		oldest := byKind[kind][0]
		p.line("  %s %s; the oldest is %s, made %s ago", strconv.Itoa(len(byKind[kind])), string(kind),
			oldest.Accessor, roughly(time.Since(oldest.Created)))
	}
}
