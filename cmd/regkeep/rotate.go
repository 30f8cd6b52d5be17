package main

import (
	"context"
	"flag"
	"time"

	"regkeep/agent"
	"regkeep/agent/config"
)

func rotateCommand() command {
	return command{
		name: "rotate", summary: "Rotate now, and wait until the entries have moved",
		help: `
Has the daemon get new tokens from Vault, or read its token files again. An entry
that cannot move is listed, holds up nothing, and keeps its old token alive.

Examples:
  regkeep rotate
  regkeep rotate -revoke-now -timeout 2m`,
		bind: func(fs *flag.FlagSet) func(context.Context, console) error {
			loader := config.Bind(fs, config.Client)
			revokeNow := fs.Bool("revoke-now", false, "skip the overlap: revoke the old token as soon as its entries have moved")
			timeout := fs.Duration("timeout", time.Minute, "stop waiting after `DURATION`; the daemon goes on")
			return func(ctx context.Context, c console) error {
				settings, err := load(loader)
				if err != nil {
					return err
				}
				if *timeout <= 0 {
					return usagef("-timeout must be positive, such as 1m")
				}
				rotation, err := agent.Control{StateDir: settings.StateDir}.Rotate(ctx, *revokeNow, *timeout)
				if err != nil {
					return err
				}
				if settings.JSON {
					return printJSON(c.out, rotation)
				}
				p := newPrinter(c.out)
				entries := counted(rotation.Entries, "entry is", "entries are")
				if rotation.Changed {
					p.line("Rotated: %s on token %s.", entries, string(rotation.Token))
				} else {
					p.line("The source has no new token: %s on token %s.", entries, string(rotation.Token))
				}
				printEntries(p, rotation.Stranded)
				return p.flush()
			}
		},
	}
}
