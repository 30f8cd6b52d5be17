package main

import (
	"context"
	"flag"
	"math"
	"strings"
	"time"

	"regkeep/agent/config"
	"regkeep/agent/control"
	"regkeep/registry/intent"
)

func logCommand() command {
	return command{
		name: "log", summary: "Show what regkeep did, and why",
		help: `
Prints the history, oldest first: through the daemon if it runs, else from the file.

Examples:
  regkeep log -n 20
  regkeep log -state-dir /var/lib/regkeep -json`,
		bind: func(fs *flag.FlagSet) func(context.Context, console) error {
			loader := config.Bind(fs, config.Client)
			last := fs.Uint("n", 0, "print only the last `N` events")
			return func(ctx context.Context, c console) error {
				settings, err := load(loader)
				if err != nil {
					return err
				}
				n := math.MaxInt32
				if *last > 0 {
					n = int(min(*last, math.MaxInt32))
				}
				events, err := control.Client{StateDir: settings.StateDir}.History(ctx, n)
				if err != nil {
					return err
				}
				if settings.JSON {
					return printJSON(c.out, struct {
						Events []intent.Event `json:"events"`
					}{append([]intent.Event{}, events...)})
				}
				p := newPrinter(c.out)
				p.row("TIME", "ACTION", "SUBJECT", "ROLE", "TOKEN", "ACCESSOR", "REASON")
				for _, e := range events {
					p.row(e.Time.Format(time.RFC3339), e.Action, strings.TrimSpace(e.Kind+" "+e.ID), e.Role, string(e.Token), e.Accessor, e.Reason)
				}
				return p.flush()
			}
		},
	}
}
