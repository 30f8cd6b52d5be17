package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v3"

	"regkeep/agent/config"
	"regkeep/agent/control"
	"regkeep/agent/oneshot"
	"regkeep/cmd/regkeep/internal/undofile"
	"regkeep/reconcile/undo"
)

func undoCommand(c console) *cli.Command {
	bound := bindSettings(config.Cleanup)
	var file string
	return &cli.Command{
		Name: "undo", ArgsUsage: "[ID]", Usage: "Put back what the daemon or a cleanup deleted",
		Description: `
Without arguments it lists what the daemon has deleted. With the ID of a service
or check, the daemon puts that back, and leaves it alone for an hour. With -from it
takes the tokens of a cleanup. It never replaces what is registered.
The file of a cleanup -tokens makes each token again, with the same secret.

Only the daemon registers at the agent, on the token that the entry was on. Anything
else goes to the catalog alone, where Consul removes it again, and gives exit code 3.

Examples:
  regkeep undo
  regkeep undo web-1
  regkeep undo -to payments web-1
  regkeep undo -from cleanup.json`,
		Flags: bound.with(
			textFlag("from", once(&file),
				"put back what `FILE` lists: the output of cleanup -json, or the file that a cleanup has named"),
			&cli.StringFlag{Name: "to", Usage: "register on the token `NAME`, whichever token the entry was on"},
		),
		Action: bound.action(func(ctx context.Context, cmd *cli.Command, settings *config.Settings) error {
			id, to, daemon := cmd.Args().First(), cmd.String("to"), control.Client{StateDir: settings.StateDir}
			switch {
			case cmd.Args().Present() && strings.TrimSpace(id) == "":
				return usagef("give one ID that is not empty, one -from, or both")
			case file != "":
				return undoFrom(ctx, c, settings, file, id, to)
			case id != "":
				outcome, err := daemon.Undo(ctx, control.UndoOptions{ID: id, To: to})
				if errors.Is(err, control.ErrNotRunning) {
					return fmt.Errorf("%w; to undo a cleanup, give -from with the file that it named", err)
				} else if err != nil {
					return err
				}
				return showUndone(c, settings.JSON, outcome)
			case to != "":
				return usagef("-to says where to put something back; give an ID or -from with it")
			}
			deletes, err := daemon.Deletes(ctx)
			if err != nil {
				return err
			}
			return show(c, settings.JSON, deleteList{deletes}, printDeletes)
		}),
	}
}

func undoFrom(ctx context.Context, c console, settings *config.Settings, path, id, to string) error {
	deleted, err := undofile.Read(path, id)
	switch {
	case err != nil:
		return usagef("-from: %w", err)
	case len(deleted.WholeTokens) > 0 && to != "":
		return usagef("-to is for services, and %s has tokens; drop it", path)
	case len(deleted.WholeTokens) > 0:
		return undoTokens(ctx, c, settings, deleted.WholeTokens)
	}
	undone, err := oneshot.UndoAll(ctx, settings, c.logger(settings), deleted.Orphans, to)
	if err != nil {
		return err
	}
	return showUndone(c, settings.JSON, undone...)
}

type deleteList struct {
	Deletes []control.DeleteSummary `json:"deletes"`
}

func printDeletes(p printer, list deleteList) {
	p.row("TIME", "ID", "NAME", "EVIDENCE")
	for _, d := range list.Deletes {
		p.row(d.Time.UTC().Format(time.RFC3339), cmp.Or(d.ServiceID, d.CheckID), d.Name, d.Evidence)
	}
	p.line("\n%s. To put one back: regkeep undo ID",
		counted(len(list.Deletes), "delete is recorded", "deletes are recorded"))
}

type undoneList struct {
	Undone []undo.Outcome `json:"undone"`
}

func printUndone(p printer, list undoneList) {
	for _, one := range list.Undone {
		p.wrap(0, "%s on %s: %s", orphanSubject(one.ServiceID, one.CheckID), one.Node, string(one.Result))
		if one.Detail != "" {
			p.wrap(2, "%s", one.Detail)
		}
	}
}

func showUndone(c console, asJSON bool, undone ...undo.Outcome) error {
	if err := show(c, asJSON, undoneList{undone}, printUndone); err != nil {
		return err
	}
	failed := slices.DeleteFunc(slices.Clone(undone), func(one undo.Outcome) bool { return one.Result != undo.Failed })
	if len(failed) > 0 {
		return fmt.Errorf("%s not put back; the output says why, and it is safe to run again",
			counted(len(failed), "orphan was", "orphans were"))
	}
	return problemsIf(slices.ContainsFunc(undone, func(one undo.Outcome) bool { return one.Transient }))
}
