package main

import (
	"cmp"
	"context"
	"strconv"

	"github.com/urfave/cli/v3"

	"regkeep/agent/config"
	"regkeep/agent/control"
	"regkeep/reconcile/report"
	"regkeep/tokens/problem"
)

func statusCommand(c console) *cli.Command {
	bound := bindSettings(config.Client)
	return &cli.Command{
		Name: "status", Usage: "Show the running daemon's tokens, entries and problems",
		Description: `
Asks the daemon that owns the state directory. Exits 3 if anything is wrong.

Examples:
  regkeep status
  regkeep status -state-dir /var/lib/regkeep -json`,
		Flags: bound.flags,
		Action: bound.action(func(ctx context.Context, _ *cli.Command, settings *config.Settings) error {
			status, err := control.Client{StateDir: settings.StateDir}.Status(ctx)
			if err != nil {
				return err
			}
			return cmp.Or(show(c, settings.JSON, status, printStatus), problemsIf(status.Troubled()))
		}),
	}
}

func printStatus(p printer, s *control.Status) {
	state := "not ready"
	if s.Ready {
		state = "ready"
	}
	if s.Node == "" {
		p.line("regkeep %s is %s: it has not read the Consul agent yet", s.Version, state)
	} else {
		p.line("Node %s in %s, Consul %s: %s, last pass %s", s.Node, s.Datacenter, s.ConsulVersion, state, relative(s.LastPass))
	}
	switch {
	case s.DryRun:
		p.line("Dry run: nothing is written to Consul.")
	case !s.GC:
		p.line("-gc=false: nothing is deleted.")
	}
	if !s.Adopting && problem.DataDir.In(s.Problems) {
		p.line("Consul's data directory is not being read, so only declared services move.")
	}
	if len(s.Tokens) > 0 {
		p.line("")
		p.row("TOKEN", "ROLE", "STATE", "ENTRIES", "EXPIRES", "ACCESSOR", "SOURCE")
		for _, t := range s.Tokens {
			p.row(string(t.Fingerprint), t.Role, t.State, strconv.Itoa(t.Entries), relative(t.Expires), cmp.Or(t.Accessor, "-"), t.Source)
		}
	}
	if len(s.Slots) > 0 {
		p.line("")
		p.row("SLOT", "ROLE", "TOKEN")
		for _, slot := range s.Slots {
			p.row(slot.Slot, slot.Role, string(slot.Token))
		}
	}
	printEntries(p, s.Entries)
	printProxies(p, s.Proxies)
	printOrphans(p, s.Orphans)
	if len(s.Problems) > 0 {
		p.line("\nProblems:")
		for _, problem := range s.Problems {
			p.line("  %s: %s", string(problem.Code), problem.Message)
		}
	}
}

func printEntries(p printer, entries []report.EntryStatus) {
	if len(entries) == 0 {
		return
	}
	p.line("")
	p.row("ENTRY", "ORIGIN", "SCOPE", "ROLE", "TOKEN", "ACCESSOR", "STATE")
	for _, e := range entries {
		scope, state := "out", string(e.State)
		if e.InScope {
			scope = "in"
		}
		if e.Detail != "" {
			state += ": " + e.Detail
		}
		p.row(e.String(), e.Origin, scope, cmp.Or(e.Role, "-"), cmp.Or(string(e.Token), "-"), cmp.Or(e.Accessor, "-"), state)
	}
}

func printProxies(p printer, proxies []control.ProxyStatus) {
	if len(proxies) == 0 {
		return
	}
	p.line("")
	p.row("PROXY", "STREAM", "TOKEN", "SINCE", "A ROTATION")
	for _, proxy := range proxies {
		rotation := "-"
		if proxy.AtRisk {
			rotation = "may cut it off"
		}
		p.row(proxy.ID, proxy.Stream, cmp.Or(string(proxy.Token), "-"), relative(proxy.Since), rotation)
	}
}
