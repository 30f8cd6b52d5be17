package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/urfave/cli/v3"

	"regkeep/agent/config"
	"regkeep/agent/connect"
	"regkeep/agent/control"
	"regkeep/agent/oneshot"
	"regkeep/cmd/regkeep/internal/undofile"
	"regkeep/reconcile/leak"
	"regkeep/reconcile/orphan"
	"regkeep/registry/datadir"
	"regkeep/registry/intent"
	"regkeep/tokens/wait"
)

func cleanupCommand(c console) *cli.Command {
	bound := bindSettings(config.Cleanup)
	var sel orphan.Selection
	return &cli.Command{
		Name: "cleanup", Usage: "List orphans in the catalog with their evidence; -apply removes them",
		Description: `
Needs no daemon, only a token with node:write, service:read and
agent:read. Without -apply it changes nothing, and exits 3 if it finds orphans.
With NOMAD_ADDR or -nomad-addr it also finds the services of dead allocations.
It first records what it removes in a file, which regkeep undo -from takes.
If it can write no such file, it removes nothing.
With -tokens it looks for the tokens that Nomad and Vault have leaked instead. That
needs the rights of regkeep init policy-audit, and with -apply also acl:write.

Examples:
  regkeep cleanup
  regkeep cleanup -apply
  regkeep cleanup -all-nodes -kind dead-alloc -service 'web*' -apply
  regkeep cleanup -dead-nodes -node worker-7 -apply
  regkeep cleanup -force -node worker-7 -id web-1 -apply
  regkeep cleanup -tokens -vault-mount consul -apply`,
		Flags: bound.with(
			&cli.BoolFlag{Name: "apply", Usage: "remove the orphans, instead of only listing them"},
			&cli.BoolFlag{Name: "tokens", Usage: "look for leaked ACL tokens, instead of orphans in the catalog"},
			&cli.DurationFlag{Name: "splay",
				Usage: "first wait a random time of up to `DURATION`, so that a fleet does not start at once"},
			switchFlag("all-nodes", &sel.AllNodes,
				"cover every node of the datacenter; others than this one are judged from Nomad alone"),
			switchFlag("dead-nodes", &sel.DeadNodes,
				"also remove failed nodes that -node names, or that Nomad has had down for an hour"),
			switchFlag("force", &sel.Force, "take the one entry that -node and -id name as an orphan, without evidence"),
			textFlag("node", collect(&sel.Nodes), "look at the nodes whose name matches `GLOB` instead of this one; repeatable"),
			textFlag("service", collect(&sel.Services), "only services, or tokens of a service, task or Vault role, whose name matches `GLOB`; repeatable"),
			textFlag("id", collect(&sel.IDs), "only entries whose ID, or tokens whose accessor, matches `GLOB`; repeatable"),
			textFlag("kind", collectKinds(&sel.Kinds), "only orphans of `KIND`: "+kindNames+"; repeatable"),
		),
		Action: bound.action(func(ctx context.Context, cmd *cli.Command, settings *config.Settings) error {
			run, err := cleanup, checkSelection(sel)
			if cmd.Bool("tokens") {
				run, err = cleanupTokens, checkTokenSelection(sel, settings)
			} else if cmd.IsSet("vault-mount") || cmd.IsSet("min-age") || cmd.IsSet("auth-method") {
				err = usagef("-vault-mount, -min-age and -auth-method are for leaked tokens; add -tokens")
			}
			if err != nil {
				return err
			}
			splay := cmd.Duration("splay")
			if splay < 0 {
				return usagef("-splay cannot be negative; give a duration such as 30s")
			}
			if splay > 0 && !wait.Sleep(ctx, rand.N(splay)) {
				return errors.New("interrupted; nothing was removed")
			}
			return run(ctx, c, cmd, settings, sel)
		}),
	}
}

const kindNames = "catalog-only, dead-alloc, parentless-sidecar or dead-node; with -tokens, leaked-login or leaseless"

func collectKinds(kinds *[]orphan.Kind) func(string) error {
	return func(value string) error {
		for name := range strings.SplitSeq(value, ",") {
			switch kind := orphan.Kind(strings.ToLower(strings.TrimSpace(name))); kind {
			case orphan.CatalogOnly, orphan.DeadAlloc, orphan.ParentlessSidecar, orphan.DeadNode,
				orphan.Kind(leak.LeakedLogin), orphan.Kind(leak.Leaseless):
				*kinds = append(*kinds, kind)
			default:
				return errors.New("expected " + kindNames)
			}
		}
		return nil
	}
}

func checkSelection(sel orphan.Selection) error {
	switch {
	case sel.Force && (len(sel.Nodes) != 1 || len(sel.IDs) != 1):
		return usagef("-force removes one entry; name it with exactly one -node and one -id")
	case sel.Force && (sel.AllNodes || sel.DeadNodes || len(sel.Services)+len(sel.Kinds) > 0):
		return usagef("-force takes only -node and -id; drop -all-nodes, -dead-nodes, -service and -kind")
	case slices.ContainsFunc(sel.Kinds, isTokenKind):
		return usagef("-kind leaked-login and leaseless find nothing without -tokens; add it")
	case slices.Contains(sel.Kinds, orphan.DeadNode) && !sel.DeadNodes:
		return usagef("-kind dead-node finds nothing without -dead-nodes; add it")
	}
	return nil
}

func cleanup(ctx context.Context, c console, cmd *cli.Command, settings *config.Settings, sel orphan.Selection) error {
	apply := cmd.Bool("apply")
	nomadClient, err := connect.Network{}.Nomad(settings.Nomad)
	if err != nil {
		return err
	}
	borrowed, err := oneshot.Borrow(ctx, settings, !apply, c.logger(settings))
	if err != nil {
		return err
	}
	defer borrowed.Release()

	undofile.Forget(settings.StateDir)
	bar, daemon := newProgress(c.err), control.Client{StateDir: settings.StateDir}
	found, err := orphan.Sweep{
		Consul: borrowed.Consul, Nomad: nomadClient, Registration: borrowed.Registration, Cleanup: borrowed.Cleanup,
		DataDir: settings.DataDir(), Rules: settings.Rules, Select: sel, Apply: apply, Progress: bar.update,
		Record: func(deletes []intent.Deleted) (string, error) {
			daemon.NoteNames(ctx, deletes)
			return undofile.Record(settings.StateDir, undofile.Content{Orphans: deletes})
		},
		ClearTombstones: daemon.ClearTombstones,
	}.Run(ctx)
	bar.clear()
	switch {
	case err != nil && ctx.Err() != nil:
		return errors.New("interrupted; nothing was removed")
	case errors.Is(err, datadir.ErrForeign):
		return usageError{err}
	case err != nil:
		return fmt.Errorf("%w; nothing was removed", err)
	}
	describe := func(p printer, found orphan.Findings) { printFindings(p, found, apply, cmd.Root().Args().Slice()) }
	left := len(found.Orphans) - countResults(found.Orphans, orphan.Removed, orphan.Kept)
	return cmp.Or(show(c, settings.JSON, found, describe),
		cleanupOutcome(counted(left, "orphan", "orphans"), left, found.Unchecked, apply, ctx.Err() != nil))
}

// cleanupOutcome takes what is left both in words and as a number.
func cleanupOutcome(words string, left int, unchecked []orphan.Unchecked, apply, interrupted bool) error {
	switch {
	case interrupted:
		return fmt.Errorf("interrupted, with %s left; run it again to finish", words)
	case apply && left == 1:
		return fmt.Errorf("%s was not removed; the output says why, and it is safe to run again", words)
	case apply && left > 1:
		return fmt.Errorf("%s were not removed; the output says why, and it is safe to run again", words)
	}
	for _, gap := range unchecked {
		if gap.Failure {
			return fmt.Errorf("not everything could be checked: %s", gap.Reason)
		}
	}
	return problemsIf(left > 0)
}

func countResults(orphans []*orphan.Orphan, results ...orphan.Result) int {
	return countIf(orphans, func(o *orphan.Orphan) bool { return slices.Contains(results, o.Result) })
}
