package main

import (
	"cmp"
	"context"

	"github.com/urfave/cli/v3"

	"regkeep/agent/config"
	"regkeep/agent/control"
)

func statusCommand(c console) *cli.Command {
	bound := bindSettings(config.Client)
	var all bool
	return &cli.Command{
		Name: "status", Usage: "Show the running daemon's tokens, entries and problems",
		Description: `
Asks the daemon that owns the state directory. It prints a verdict, and then each
thing that needs a look, with its next step. Exits 3 if anything is wrong.

Examples:
  regkeep status
  regkeep status -all
  regkeep status -state-dir /var/lib/regkeep -json`,
		Flags: bound.with(switchFlag("all", &all, "also show every token, entry and proxy")),
		Action: bound.action(func(ctx context.Context, _ *cli.Command, settings *config.Settings) error {
			status, err := control.Client{StateDir: settings.StateDir}.Status(ctx)
			if err != nil {
				return err
			}
			describe := func(p printer, status *control.Status) { printStatus(p, status, all) }
			return cmp.Or(show(c, settings.JSON, status, describe), problemsIf(status.Troubled()))
		}),
	}
}
