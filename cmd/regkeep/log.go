package main

import (
	"cmp"
	"context"
	"math"
	"strings"
	"time"

	"github.com/urfave/cli/v3"

	"regkeep/agent/config"
	"regkeep/agent/control"
	"regkeep/registry/intent"
)

func logCommand(c console) *cli.Command {
	bound := bindSettings(config.Client)
	return &cli.Command{
		Name: "log", Usage: "Show what regkeep did, and why",
		Description: `
Prints the history, oldest first: through the daemon if it runs, else from the file.

Examples:
  regkeep log -n 20
  regkeep log -state-dir /var/lib/regkeep -json`,
		Flags: bound.with(&cli.UintFlag{Name: "n", Usage: "print only the last `N` events"}),
		Action: bound.action(func(ctx context.Context, cmd *cli.Command, settings *config.Settings) error {
			n := min(cmp.Or(cmd.Uint("n"), math.MaxInt32), math.MaxInt32)
			events, err := control.Client{StateDir: settings.StateDir}.History(ctx, int(n))
			if err != nil {
				return err
			}
			return show(c, settings.JSON, history{append([]intent.Event{}, events...)}, printHistory)
		}),
	}
}

type history struct {
	Events []intent.Event `json:"events"`
}

func printHistory(p printer, h history) {
	p.row("TIME", "ACTION", "SUBJECT", "ROLE", "TOKEN", "ACCESSOR", "REASON")
	for _, e := range h.Events {
		subject := strings.TrimSpace(e.Kind + " " + e.ID)
		p.row(e.Time.Format(time.RFC3339), e.Action, subject, e.Role, string(e.Token), e.Accessor, e.Reason)
	}
}
