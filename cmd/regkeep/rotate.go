package main

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/urfave/cli/v3"

	"regkeep/agent/config"
	"regkeep/agent/control"
	"regkeep/reconcile/report"
	"regkeep/registry"
)

func rotateCommand(c console) *cli.Command {
	bound := bindSettings(config.Client)
	var asked control.RotateOptions
	return &cli.Command{
		Name: "rotate", Usage: "Rotate now, and wait until the entries have moved",
		Description: `
Has the daemon get new tokens from Vault, or read its token files again. An entry
that cannot move is listed, holds up nothing, and keeps its old token alive. With
-revoke-now that is an error, unless -force revokes the token all the same. So is
an old token that Consul still knows at the end, such as one from a file.
An entry that was moved a moment ago waits for its check's next probe, and is counted.

Examples:
  regkeep rotate
  regkeep rotate -name payments
  regkeep rotate -revoke-now -timeout 2m
  regkeep rotate -revoke-now -force`,
		Flags: bound.with(
			textFlag("name", once(&asked.Name), "rotate only the token `NAME`"),
			switchFlag("revoke-now", &asked.RevokeNow,
				"skip the overlap: revoke the old token as soon as its entries have moved"),
			switchFlag("force", &asked.Force,
				"with -revoke-now, revoke the old token even if entries are still on it; their health then freezes"),
			timeoutFlag("stop waiting after `DURATION`; the daemon goes on"),
		),
		Action: bound.action(func(ctx context.Context, cmd *cli.Command, settings *config.Settings) error {
			if asked.Force && !asked.RevokeNow {
				return usagef("-force goes with -revoke-now; give both")
			}
			asked.Name = strings.TrimSpace(asked.Name)
			rotation, err := control.Client{StateDir: settings.StateDir}.Rotate(ctx, asked, cmd.Duration("timeout"))
			if err != nil {
				return err
			}
			switch err := show(c, settings.JSON, rotation, printRotation); {
			case err != nil:
				return err
			case len(rotation.Kept) > 0:
				return notRevoked(rotation)
			case len(rotation.Alive) > 0:
				return stillAlive(rotation.Alive)
			}
			return nil
		}),
	}
}

func printRotation(p printer, rotation *control.Rotation) {
	named := func(t control.RotatedToken) bool {
		return t.Role != registry.RegistrationRole && t.Role != registry.CleanupRole
	}
	switch entries := counted(rotation.Entries, "entry is", "entries are"); {
	case len(rotation.Tokens) == 0:
		p.line("The name has left the settings, and gets no new token.")
	case rotation.AgentDown && rotation.Changed:
		p.line("Rotated. The Consul agent is down, so its entries move when it is back.")
	case len(rotation.Tokens) > 1 && slices.ContainsFunc(rotation.Tokens, named):
		p.row("NAME", "TOKEN", "ENTRIES", "NEW")
		for _, t := range rotation.Tokens {
			p.row(t.Role, string(t.Token), strconv.Itoa(t.Entries), strconv.FormatBool(t.Changed))
		}
	case rotation.Changed && rotation.Entries == 0:
		p.line("Rotated: the token is now %s.", string(rotation.Token))
	case rotation.Changed:
		p.line("Rotated: %s on token %s.", entries, string(rotation.Token))
	default:
		p.line("The source has no new token: %s on token %s.", entries, string(rotation.Token))
	}
	if rotation.Waiting > 0 {
		p.wrap(0, "%s when Consul has probed again. Until then regkeep writes the health to the catalog itself.",
			counted(rotation.Waiting, "more entry moves", "more entries move"))
	}
	if rotation.Unseen > 0 {
		p.wrap(0, "%s not moved, and may be on an old token, for want of a readable file in Consul's data directory. See regkeep status.",
			counted(rotation.Unseen, "entry was", "entries were"))
	}
	if len(rotation.Holding) > 0 && len(rotation.Kept)+len(rotation.Alive) == 0 {
		p.line("The old token is gone, with %s still on it.", counted(len(rotation.Holding), "entry", "entries"))
	}
	left := slices.Concat(rotation.Stranded, rotation.Holding)
	slices.SortFunc(left, func(a, b report.EntryStatus) int { return a.Compare(b.Key) })
	printEntries(p, slices.CompactFunc(left, func(a, b report.EntryStatus) bool { return a.Key == b.Key }))
}

func stillAlive(alive []control.LivingToken) error {
	var commands []string
	for _, t := range alive {
		commands = append(commands, "consul acl token delete -id "+t.Accessor)
	}
	return fmt.Errorf("%s not revoked: regkeep has no lease by which to end what Consul still knows; "+
		"once regkeep evict says that it is safe, run %s",
		counted(len(alive), "old token is", "old tokens are"), strings.Join(commands, ", and "))
}

func notRevoked(rotation *control.Rotation) error {
	const most = 3
	var names []string
	for _, e := range rotation.Holding[:min(len(rotation.Holding), most)] {
		names = append(names, e.String())
	}
	if more := len(rotation.Holding) - most; more > 0 {
		names = append(names, fmt.Sprintf("%d more", more))
	}
	switch {
	case rotation.AgentDown:
		names = []string{"whatever the Consul agent, which is down, has on it"}
	case len(names) == 0:
		names = []string{"a slot, or an entry that regkeep cannot see (regkeep status says which)"}
	}
	return fmt.Errorf("the old token %s is not revoked, because it is held by %s; mend what regkeep status reports, "+
		"or else move or deregister what holds it, or add -force to revoke it all the same",
		rotation.Kept[0], strings.Join(names, ", "))
}
