package main

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"slices"
	"strings"
	"time"

	"regkeep/agent/config"
	"regkeep/agent/control"
	"regkeep/agent/oneshot"
	"regkeep/cmd/regkeep/internal/undofile"
	"regkeep/reconcile/undo"
)

func undoCommand() command {
	return command{
		name: "undo", args: "[ID]", summary: "Put back what the daemon or a cleanup deleted",
		help: `
Without arguments it lists what the daemon has deleted. With the ID of a service
or check, the daemon puts that back, and leaves it alone for an hour. With -from it
takes the tokens of a cleanup. It never replaces what is registered.

Only the daemon registers at the agent, on the token that the entry was on. Anything
else goes to the catalog alone, where Consul removes it again, and gives exit code 3.

Examples:
  regkeep undo
  regkeep undo web-1
  regkeep undo -to payments web-1
  regkeep undo -from cleanup.json`,
		bind: func(fs *flag.FlagSet) func(context.Context, console) error {
			loader := config.Bind(fs, config.Cleanup)
			var files []string
			fs.Func("from", "put back what `FILE` lists: the output of cleanup -json, or the file that a cleanup has named", collect(&files))
			to := fs.String("to", "", "register on the token `NAME`, whichever token the entry was on")
			return func(ctx context.Context, c console) error {
				id, given, err := optionalArgument(fs)
				if err != nil {
					return err
				}
				if given && strings.TrimSpace(id) == "" || len(files) > 1 {
					return usagef("give one ID that is not empty, one -from, or both")
				}
				if *to != "" && !given && len(files) == 0 {
					return usagef("-to says where to put something back; give an ID or -from with it")
				}
				settings, err := load(loader)
				if err != nil {
					return err
				}
				daemon := control.Client{StateDir: settings.StateDir}
				var undone []undo.Outcome
				switch {
				case len(files) > 0:
					undone, err = undoFrom(ctx, c, settings, files[0], id, *to)
				case given:
					undone = make([]undo.Outcome, 1)
					undone[0], err = daemon.Undo(ctx, control.UndoOptions{ID: id, To: *to})
				default:
					return listDeletes(ctx, c, daemon, settings.JSON)
				}
				if err != nil {
					return err
				}
				return printUndone(c, undone, settings.JSON)
			}
		},
	}
}

func undoFrom(ctx context.Context, c console, settings *config.Settings, path, id, to string) ([]undo.Outcome, error) {
	deletes, err := undofile.Read(path, id)
	if err != nil {
		return nil, usagef("-from: %w", err)
	}
	return oneshot.UndoAll(ctx, settings, c.logger(settings), deletes, to)
}

func listDeletes(ctx context.Context, c console, daemon control.Client, asJSON bool) error {
	deletes, err := daemon.Deletes(ctx)
	if err != nil {
		return err
	}
	if asJSON {
		return printJSON(c.out, struct {
			Deletes []control.DeleteSummary `json:"deletes"`
		}{deletes})
	}
	p := newPrinter(c.out)
	p.row("TIME", "ID", "NAME", "EVIDENCE")
	for _, d := range deletes {
		p.row(d.Time.UTC().Format(time.RFC3339), cmp.Or(d.ServiceID, d.CheckID), d.Name, d.Evidence)
	}
	p.line("\n%s. To put one back: regkeep undo ID", counted(len(deletes), "delete is recorded", "deletes are recorded"))
	return p.flush()
}

func printUndone(c console, undone []undo.Outcome, asJSON bool) (err error) {
	failed := 0
	for _, one := range undone {
		if one.Result == undo.Failed {
			failed++
		}
	}
	if asJSON {
		err = printJSON(c.out, struct {
			Undone []undo.Outcome `json:"undone"`
		}{undone})
	} else {
		p := newPrinter(c.out)
		p.row("NODE", "ORPHAN", "RESULT", "DETAIL")
		for _, one := range undone {
			p.row(one.Node, orphanSubject(one.ServiceID, one.CheckID), string(one.Result), one.Detail)
		}
		err = p.flush()
	}
	if err == nil && failed > 0 {
		return fmt.Errorf("%s not put back; the output says why, and it is safe to run again", counted(failed, "orphan was", "orphans were"))
	}
	if err == nil && slices.ContainsFunc(undone, func(one undo.Outcome) bool { return one.Transient }) {
		return errProblems
	}
	return err
}
