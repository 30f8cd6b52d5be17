package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/urfave/cli/v3"

	"regkeep/agent/config"
	"regkeep/agent/leaked"
	"regkeep/agent/oneshot"
	"regkeep/cmd/regkeep/internal/undofile"
	"regkeep/reconcile/leak"
	"regkeep/reconcile/orphan"
	"regkeep/reconcile/undo"
	"regkeep/registry"
)

func isTokenKind(kind orphan.Kind) bool {
	return leak.Kind(kind) == leak.LeakedLogin || leak.Kind(kind) == leak.Leaseless
}

func checkTokenSelection(sel orphan.Selection, settings *config.Settings) error {
	switch {
	case sel.Force || sel.AllNodes || sel.DeadNodes || len(sel.Nodes) > 0:
		return usagef("-tokens looks at tokens, which belong to no node; drop -node, -all-nodes, -dead-nodes and -force")
	case slices.ContainsFunc(sel.Kinds, func(kind orphan.Kind) bool { return !isTokenKind(kind) }):
		return usagef("-kind: with -tokens, give leaked-login or leaseless")
	case settings.Nomad.Addr == "" && settings.Leaks.VaultMount == "":
		return usagef("-tokens needs evidence; set NOMAD_ADDR for Nomad's logins, -vault-mount for Vault's tokens, or both")
	case settings.Nomad.Addr == "" && slices.Contains(sel.Kinds, orphan.Kind(leak.LeakedLogin)):
		return usagef("-kind leaked-login needs Nomad's word; set -nomad-addr or NOMAD_ADDR")
	case settings.Leaks.VaultMount == "" && slices.Contains(sel.Kinds, orphan.Kind(leak.Leaseless)):
		return usagef("-kind leaseless needs Vault's word; name its Consul engine with -vault-mount")
	}
	return nil
}

func cleanupTokens(ctx context.Context, c console, cmd *cli.Command, settings *config.Settings, sel orphan.Selection) error {
	apply := cmd.Bool("apply")
	borrowed, err := oneshot.Borrow(ctx, settings, !apply, c.logger(settings))
	if err != nil {
		return err
	}
	defer borrowed.Release()
	bar := newProgress(c.err)
	collection := leaked.Collection{
		Names: sel.Services, Accessors: sel.IDs, Apply: apply, Progress: bar.update,
		Record: func(tokens []json.RawMessage) (string, error) {
			return undofile.Record(settings.StateDir, undofile.Content{WholeTokens: tokens})
		},
	}
	for _, kind := range sel.Kinds {
		collection.Kinds = append(collection.Kinds, leak.Kind(kind))
	}
	collection.Reader, err = leaked.NewReader(settings, borrowed.Consul, borrowed.Cleanup)
	if err != nil {
		return err
	}
	undofile.Forget(settings.StateDir)
	found, err := collection.Run(ctx)
	bar.clear()
	switch {
	case err != nil && ctx.Err() != nil:
		return errors.New("interrupted; nothing was removed")
	case err != nil:
		return fmt.Errorf("%w; nothing was removed", err)
	}
	describe := func(p printer, found leaked.Findings) { printLeaks(p, found, apply, cmd.Root().Args().Slice()) }
	left := len(tokensWithout(found.Tokens, leaked.Unchecked, orphan.Removed, orphan.Kept))
	return cmp.Or(show(c, settings.JSON, found, describe),
		cleanupOutcome(counted(left, "leaked token", "leaked tokens"), left, found.Unchecked, apply, ctx.Err() != nil))
}

func tokensWithout(tokens []*leaked.Token, results ...orphan.Result) []*leaked.Token {
	return slices.DeleteFunc(slices.Clone(tokens), func(t *leaked.Token) bool { return slices.Contains(results, t.Result) })
}

// printLeaks takes the arguments that the command was run with.
func printLeaks(p printer, found leaked.Findings, applied bool, args []string) {
	leaks := tokensWithout(found.Tokens, leaked.Unchecked)
	removed := len(leaks) - len(tokensWithout(leaks, orphan.Removed))
	p.verdict(len(tokensWithout(leaks, orphan.Removed, orphan.Kept)) > 0, hasFailure(found.Unchecked),
		"looked at %s that Nomad or Vault made, and found %s leaked.", counted(len(found.Tokens), "token", "tokens"), strconv.Itoa(len(leaks)))
	heading := func(t *leaked.Token) string {
		return string(t.Kind) + ", " + string(t.Result) + ": " + withDetail(t.Evidence, t.Detail)
	}
	for _, alike := range groupBy(leaks, heading) {
		p.paragraph("%s", heading(alike[0]))
		for _, t := range alike {
			p.row("  "+t.Accessor, roughly(time.Since(t.Created))+" old", t.Name)
		}
	}
	printUnchecked(p, "Not checked, so left alone:", found.Unchecked)
	printNotes(p, found.Notes)
	planned := len(found.Tokens) - len(tokensWithout(found.Tokens, orphan.Planned))
	switch {
	case found.UndoFile != "":
		p.line("\nRemoved %s. To put them back, run:", counted(removed, "token", "tokens"))
		p.command("regkeep undo -from " + registry.ShellWord(found.UndoFile))
	case !applied && planned > 0:
		if slices.ContainsFunc(leaks, func(t *leaked.Token) bool { return t.Kind == leak.Leaseless }) {
			printNotes(p, []string{"Vault meant its leaseless tokens to have ended. Consul does not show whether a service is " +
				"still registered under one, and its health would freeze; regkeep audit -ask-agents shows that afterwards"})
		}
		p.line("\nNothing was changed. To remove %s, run:", counted(planned, "token", "tokens"))
		p.command(applyCommand(args))
	}
}

type undoneTokens struct {
	undoneList
	Tokens []leaked.Outcome `json:"tokens"`
}

func undoTokens(ctx context.Context, c console, settings *config.Settings, records []json.RawMessage) error {
	borrowed, err := oneshot.Borrow(ctx, settings, false, c.logger(settings))
	if err != nil {
		return err
	}
	defer borrowed.Release()
	result := undoneTokens{undoneList{[]undo.Outcome{}}, leaked.PutBack(ctx, borrowed.Consul, borrowed.Cleanup, records)}
	failed := countIf(result.Tokens, func(one leaked.Outcome) bool { return one.Result == undo.Failed })
	err = show(c, settings.JSON, result, func(p printer, result undoneTokens) {
		heading := func(one leaked.Outcome) string { return withDetail(string(one.Result), one.Detail) }
		for _, alike := range groupBy(result.Tokens, heading) {
			for _, one := range alike {
				p.row(one.Accessor, string(one.Result))
			}
			if alike[0].Detail != "" {
				p.wrap(2, "%s", alike[0].Detail)
			}
		}
		if failed < len(result.Tokens) {
			printNotes(p, []string{"neither Nomad nor Vault ends a token that was put back. regkeep audit lists it as restored, " +
				"for you to delete when nothing uses it"})
		}
	})
	if err == nil && failed > 0 {
		return fmt.Errorf("%s not put back; the output says why, and it is safe to run again",
			counted(failed, "token was", "tokens were"))
	}
	return err
}
