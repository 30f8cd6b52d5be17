package main

import (
	"cmp"
	"context"
	"flag"
	"strconv"

	"regkeep/agent/config"
	"regkeep/agent/control"
	"regkeep/reconcile/report"
	"regkeep/tokens/problem"
)

func statusCommand() command {
	return command{
		name: "status", summary: "Show the running daemon's tokens, entries and problems",
		help: `
Asks the daemon that owns the state directory. Exits 3 if anything is wrong.

Examples:
  regkeep status
  regkeep status -state-dir /var/lib/regkeep -json`,
		bind: func(fs *flag.FlagSet) func(context.Context, console) error {
			loader := config.Bind(fs, config.Client)
			return func(ctx context.Context, c console) error {
				settings, err := load(loader)
				if err != nil {
					return err
				}
				status, err := control.Client{StateDir: settings.StateDir}.Status(ctx)
				switch {
				case err != nil:
				case settings.JSON:
					err = printJSON(c.out, status)
				default:
					err = printStatus(newPrinter(c.out), status)
				}
				if err == nil && status.Troubled() {
					return errProblems
				}
				return err
			}
		},
	}
}

func printStatus(p printer, s *control.Status) error {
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
	printOrphans(p, s.Orphans)
	if len(s.Problems) > 0 {
		p.line("\nProblems:")
		for _, problem := range s.Problems {
			p.line("  %s: %s", string(problem.Code), problem.Message)
		}
	}
	return p.flush()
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
