package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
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
	"regkeep/registry"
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
			textFlag("agent-port", parsePort(&options.AgentPort),
				"with -ask-agents, the agents' HTTP or HTTPS `PORT`; by default that of -consul-addr"),
		),
		Action: bound.action(func(ctx context.Context, cmd *cli.Command, settings *config.Settings) error {
			if options.AgentPort != 0 && !options.AskAgents {
				return usagef("-agent-port needs -ask-agents")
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
			describe := func(p printer, report *audit.Report) { printAudit(p, report, cmd) }
			if err := cmp.Or(show(c, settings.JSON, report, describe), problemsIf(report.Found())); err != nil {
				return err
			}
			if len(report.Unchecked) > 0 {
				return errors.New("nothing was found, but not everything could be seen; the output says what would show it")
			}
			return nil
		}),
	}
}

// withFlagsOf adds to a command those of some flags that another was given, so that it asks the same servers.
func withFlagsOf(given *cli.Command, command string, names ...string) string {
	for _, name := range names {
		if value := given.String(name); given.IsSet(name) {
			command += " -" + name + " " + registry.ShellWord(withoutPassword(value))
		}
	}
	return command
}

func printAudit(p printer, r *audit.Report, given *cli.Command) {
	cleanup := withFlagsOf(given, "regkeep cleanup", "config", "consul-addr", "nomad-addr")
	t := r.Totals
	troubled := slices.DeleteFunc(slices.Clone(r.Nodes), func(n *audit.Node) bool { return n.State != audit.StateProblem })
	switch {
	case r.Found():
		p.verdict(true, false, "found on %s of %s, and %s.", strconv.Itoa(len(troubled)), counted(t.Nodes, "node", "nodes"),
			counted(t.LeakedTokens, "token is leaked", "tokens are leaked"))
	case len(r.Unchecked) > 0:
		p.verdict(false, true, "nothing was found on %s, but not everything could be seen.", counted(t.Nodes, "node", "nodes"))
	default:
		p.verdict(false, false, "nothing is wrong on %s.", counted(t.Nodes, "node", "nodes"))
	}
	p.line("")
	p.line("Nodes:    %s", fmt.Sprintf("%d in all, %d protected, %d failed, %d not fully seen", t.Nodes, t.Protected, t.FailedNodes, t.Unknown))
	p.line("Services: %s", fmt.Sprintf("%d frozen, %d orphaned, %d missing, %d on a token that ends, %d left out by regkeep",
		t.Frozen, t.Orphans, t.Missing, t.EndingTokens, t.Unprotected))
	p.line("Tokens:   %s", fmt.Sprintf("%d leaked, %d young or maybe in use, %d static, %d not judged",
		t.LeakedTokens, t.KeptTokens, t.StaticTokens, t.UnknownTokens))

	const mostNodes = 10
	for _, n := range troubled[:min(len(troubled), mostNodes)] {
		printAuditedNode(p, n, cleanup)
	}
	if more := len(troubled) - mostNodes; more > 0 {
		p.line("\n%s a problem too; -json lists them.", counted(more, "more node has", "more nodes have"))
	}
	printTokenGroups(p, "Leaked tokens:", r.Tokens, audit.Leaked)
	if t.LeakedTokens > 0 {
		p.next(2, "list them, and then delete them by adding -apply: "+
			withFlagsOf(given, cleanup+" -tokens", "vault-addr", "vault-mount", "min-age"))
	}
	printTokenGroups(p, "Static tokens, which nothing will end:", r.Tokens, audit.Static)
	printUnchecked(p, "Not seen:", r.Unchecked)
	printNotes(p, r.Notes)
}

// printAuditedNode shows the first few findings of each kind, with that kind's next step.
func printAuditedNode(p printer, n *audit.Node, cleanup string) {
	const mostOfKind = 3
	p.line("\nNode %s:", n.Node)
	for _, alike := range groupBy(n.Findings, func(f inspect.Finding) [2]string { return [2]string{string(f.Kind), f.Next} }) {
		for _, f := range alike[:min(len(alike), mostOfKind)] {
			p.wrap(2, "%s: %s", strings.TrimSpace(string(f.Kind)+" "+f.ID), f.Detail)
		}
		if more := len(alike) - mostOfKind; more > 0 {
			p.line("  and %s more", strconv.Itoa(more))
		}
		next := alike[0].Next
		if !alike[0].OnNode {
			next = strings.Replace(next, "regkeep cleanup", cleanup, 1)
		}
		p.next(4, next)
	}
}

// printTokenGroups gives a line for each kind among the tokens that have a result. They are oldest first.
func printTokenGroups(p printer, title string, tokens []*leaked.Token, result orphan.Result) {
	tokens = slices.DeleteFunc(slices.Clone(tokens), func(t *leaked.Token) bool { return t.Result != result })
	if len(tokens) > 0 {
		p.line("\n%s", title)
	}
	for _, ofKind := range groupBy(tokens, func(t *leaked.Token) leak.Kind { return t.Kind }) {
		oldest := ofKind[0]
		p.line("  %s %s; the oldest is %s, made %s ago", strconv.Itoa(len(ofKind)), string(oldest.Kind),
			oldest.Accessor, roughly(time.Since(oldest.Created)))
	}
}
