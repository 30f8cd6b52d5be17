package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"regkeep/agent/control"
	"regkeep/agent/internal/tokenset"
	"regkeep/reconcile"
	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// chooseRoles returns the roles of one name or one service, or all for "". A request holds on to
// roles and not to keepers, since a reload may restart those.
func (d *daemon) chooseRoles(name string) ([]string, error) {
	keepers := d.keepers.Now()
	roles := rolesOf(keepers.All(), func(k tokenset.Keeper) bool {
		return name == "" || strings.EqualFold(k.Role(), name) || strings.EqualFold(k.Settings.Name, name)
	})
	switch {
	case d.settings().DryRun:
		return nil, errDryRun
	case !keepers.Started():
		return nil, errors.New("the daemon is starting; try again")
	case len(roles) == 0:
		return nil, fmt.Errorf("the daemon holds no token named %q; its names are %s",
			name, strings.Join(keepers.Names(), ", "))
	}
	return roles, nil
}

var errDryRun = errors.New("the daemon runs with -dry-run, and would move nothing")

func rolesOf(keepers []tokenset.Keeper, matches func(tokenset.Keeper) bool) (roles []string) {
	for _, k := range keepers {
		if matches(k) {
			roles = append(roles, k.Role())
		}
	}
	return roles
}

func (d *daemon) keepersOf(roles []string) []tokenset.Keeper { return d.keepers.Now().OfAll(roles) }

// rotation is one request to rotate, from when its roles have their new tokens.
type rotation struct {
	*daemon
	asked control.RotateOptions
	// roles has those that did not fail, and changed those of them that have another token than before.
	roles   []string
	changed map[string]bool
	// old has the role of each lease that is to go at once.
	old map[secret.Fingerprint]string
}

// replaceTokens has the roles rotate side by side, so that one that fails holds up no other.
// It returns the first failure.
func (d *daemon) replaceTokens(ctx context.Context, roles []string, asked control.RotateOptions) (*rotation, error) {
	changed, failures := make([]bool, len(roles)), make([]error, len(roles))
	var running sync.WaitGroup
	for i, role := range roles {
		running.Go(func() { changed[i], failures[i] = d.keepers.Rotate(ctx, role, asked.RevokeNow) })
	}
	running.Wait()
	r := &rotation{daemon: d, asked: asked, changed: map[string]bool{}, old: map[secret.Fingerprint]string{}}
	for i, role := range roles {
		if failures[i] != nil {
			failures[i] = fmt.Errorf("rotate the %s token: %w", role, failures[i])
		} else {
			r.roles, r.changed[role] = append(r.roles, role), changed[i]
		}
	}
	return r, cmp.Or(failures...)
}

// Rotate replaces the tokens, and finishes the rotation of each name that has got one.
func (d *daemon) Rotate(ctx context.Context, asked control.RotateOptions) (*control.Rotation, error) {
	roles, err := d.chooseRoles(asked.Name)
	if err != nil {
		return nil, err
	}
	before := tokensOf(d.keepersOf(roles))
	r, failure := d.replaceTokens(ctx, roles, asked)
	replaced := d.noLongerCurrent(before)
	var unrecorded error
	if asked.RevokeNow {
		unrecorded, failure = d.withdraw(replaced...), stillCurrent(failure)
	}
	if len(r.roles) == 0 {
		return nil, failure
	}
	result, err := r.finish(ctx)
	switch {
	case failure != nil && err != nil:
		return nil, fmt.Errorf("%w; for the other names %w", failure, err)
	case failure != nil:
		return nil, fmt.Errorf("%w (%d of %d names were rotated; regkeep status shows the rest)",
			failure, len(r.roles), len(roles))
	case err == nil && asked.RevokeNow && (!result.AgentDown || len(result.Kept) == 0):
		result.Alive, err = d.stillAlive(ctx, replaced, result.Kept)
	}
	return result, cmp.Or(err, unrecorded)
}

// finish waits until the catalog has confirmed the moves and, with RevokeNow, the old leases
// that are no longer needed are gone. With Force the other old leases go too.
func (r *rotation) finish(ctx context.Context) (*control.Rotation, error) {
	if r.asked.RevokeNow {
		for _, k := range r.keepersOf(r.roles) {
			for _, lease := range k.State().OldLeases() {
				r.old[lease] = k.Role()
			}
		}
	}
	if _, err := r.consul().NotPassing(ctx, secret.Token{}); errors.Is(err, secret.ErrNoAnswer) && !r.asked.Force {
		if secret.IsExplained(err) { // the agent is up, as when TLS fails
			return nil, fmt.Errorf("the token was rotated, but its entries cannot be moved: %w", err)
		}
		return r.finishWithoutAgent(ctx)
	}
	step, moved := r.awaitSettled(ctx, func(reconcile.Report) bool { return true })
	if r.asked.Force {
		for lease, role := range r.old {
			r.keepers.Tell([]string{role}, func(k tokenset.Keeper) { k.Force(lease) })
		}
	}
	switch {
	case !moved && r.asked.Force:
		return nil, r.timedOut("the entries to move, and the old token is being revoked all the same")
	case !moved:
		return nil, r.timedOut("the entries to move")
	}
	if r.asked.RevokeNow {
		var revoked bool
		step, revoked = r.reports.await(ctx, r.owesNoRevocation)
		if !revoked {
			return nil, r.timedOut("the old token to be revoked")
		}
	}
	entries := r.controller.Entries()
	result := r.describe(entries)
	held := slices.DeleteFunc(slices.Collect(maps.Keys(r.old)), func(lease secret.Fingerprint) bool {
		return !step.Use(lease).Held()
	})
	result.Holding = r.entriesOn(entries, held...)
	return result, nil
}

// owesNoRevocation is true when each old lease has ended, or is kept for what is on it.
func (r *rotation) owesNoRevocation(step reconcile.Report) bool {
	for lease, role := range r.old {
		kept := step.Use(lease).Held() && !r.asked.Force
		if !kept && !r.hasEnded(lease, role) {
			return false
		}
	}
	return step.Observed
}

// finishWithoutAgent waits until the agent's next start would find the new tokens. The old
// leases stay, since the agent's entries will come back on them.
func (r *rotation) finishWithoutAgent(ctx context.Context) (*control.Rotation, error) {
	behind := func(k tokenset.Keeper) bool {
		inFile, err := r.slots().InFile()
		token, belongs := inFile[k.Role()]
		return err != nil || belongs && token != k.State().Current
	}
	for file := r.settings().AgentTokensFile; file != "" && slices.ContainsFunc(r.keepersOf(r.roles), behind); {
		if !wait.Sleep(ctx, lookEvery) {
			return nil, r.timedOut(file + " to be written")
		}
	}
	result := r.describe(nil)
	result.AgentDown, result.Holding = true, []report.EntryStatus{}
	return result, nil
}

func (r *rotation) timedOut(waitingFor string) error {
	cause := ""
	if problems := r.Status().Problems; len(problems) > 0 {
		cause = " (" + problems[0].Message + ")"
	}
	return fmt.Errorf("the token was rotated, but time ran out waiting for %s%s; "+
		"the daemon goes on, see regkeep status", waitingFor, cause)
}

func (r *rotation) isCurrent(e report.EntryStatus) bool {
	return slices.ContainsFunc(r.keepersOf([]string{e.Role}), func(k tokenset.Keeper) bool {
		return k.State().Current.Fingerprint() == e.Token
	})
}

// describe says where the entries are, and which old leases were kept.
func (r *rotation) describe(entries []report.EntryStatus) *control.Rotation {
	result := &control.Rotation{
		Tokens: []control.RotatedToken{}, Stranded: []report.EntryStatus{},
		Kept: []secret.Fingerprint{}, Alive: []control.LivingToken{},
	}
	onToken := map[secret.Fingerprint]int{}
	for _, e := range entries {
		concerned := e.InScope && (len(r.roles) > 1 || e.Role == r.roles[0])
		switch {
		case concerned && e.State == report.StateStranded:
			result.Stranded = append(result.Stranded, e)
		case concerned && e.State == report.StateMoving && !r.isCurrent(e):
			result.Waiting++
		case e.Origin == report.OriginUnknown:
			result.Unseen++
		case e.Token != "":
			onToken[e.Token]++
		}
	}
	for _, k := range r.keepersOf(r.roles) {
		state := k.State()
		for _, old := range state.Retiring {
			lease, mayWork := old.Token.Fingerprint(), !old.Dead || old.Expired
			if mayWork && r.old[lease] != "" && k.Role() != registry.CleanupRole {
				result.Kept = append(result.Kept, lease)
			}
		}
		if k.Former || !k.Wanted() {
			continue
		}
		token := state.Current.Fingerprint()
		one := control.RotatedToken{Role: k.Role(), Changed: r.changed[k.Role()], Token: token, Entries: onToken[token]}
		if len(result.Tokens) == 0 || k.Role() == registry.RegistrationRole {
			result.Token, result.Entries = one.Token, one.Entries
		}
		result.Tokens, result.Changed = append(result.Tokens, one), result.Changed || one.Changed
	}
	return result
}
