package reconcile

import (
	"maps"
	"slices"
	"time"

	"regkeep/reconcile/internal/intentlog"
	"regkeep/reconcile/internal/observe"
	"regkeep/reconcile/internal/plan"
	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens/rolename"
	"regkeep/tokens/secret"
)

// inputState is the last Input, and what is made of it.
type inputState struct {
	Input
	requested time.Time // when SyncRequest last grew
	// held has the name of each token. One that two names hold counts for the first.
	held        map[secret.Token]string
	directories []plan.Directory

	// readers are the tokens to read with, and replaced the held ones that are not current.
	readers  observe.Tokens
	replaced []secret.Fingerprint
	// refused has our own tokens that Consul has just called dead, and until when they
	// are left out. By then their keeper has asked the servers.
	refused map[secret.Token]time.Time
}

func (in *inputState) usable(token *secret.Token) *secret.Token {
	if token == nil || !in.refused[*token].IsZero() {
		return nil
	}
	return new(*token)
}

// configuredRole returns the name whose token the agent syncs its configured entries with, or "".
func (in *inputState) configuredRole(self consul.Self) string {
	for _, slot := range []string{consul.SlotConfigFile, consul.SlotDefault} {
		i := slices.IndexFunc(in.Names, func(name Name) bool { return slices.Contains(name.Slots, slot) })
		if i >= 0 && self.CheckSlot(slot) == nil {
			return in.Names[i].Role
		}
	}
	return ""
}

func sameToken(a, b *secret.Token) bool { return a == b || a != nil && b != nil && *a == *b }

// takeInput turns what has changed in the Input into work.
func (r *Reconciler) takeInput(in Input) {
	old, oldEnded := r.input, r.facts.Ended
	r.input.Input = in
	r.input.held, r.input.directories, r.facts.Ended = map[secret.Token]string{}, nil, nil
	moreHeld, newlyEnded := false, map[secret.Token]bool{}
	for _, name := range r.input.Names {
		for _, token := range name.Held {
			if !token.IsZero() && r.input.held[token] == "" {
				r.input.held[token] = name.Role
				moreHeld = moreHeld || old.held[token] != name.Role
			}
		}
		for _, token := range name.Ended {
			r.facts.Ended = append(r.facts.Ended, token)
			if !slices.Contains(oldEnded, token) {
				newlyEnded[token] = true
			}
		}
		if name.Declared != nil {
			r.input.directories = append(r.input.directories, plan.Directory{Role: name.Role, Declarations: name.Declared})
		}
	}
	maps.DeleteFunc(r.input.refused, func(_ secret.Token, until time.Time) bool { return !time.Now().Before(until) })
	r.useTokens(moreHeld)
	r.units.replanOn(newlyEnded)
	if !slices.Equal(r.input.directories, old.directories) {
		r.pace.syncAtOnce()
	}
	if r.synced.observed && r.input.configuredRole(r.facts.Self) != r.facts.Policy.Configured {
		r.planAnew()
	}
	if in.SyncRequest > old.SyncRequest {
		r.input.requested = time.Now()
		r.pace.syncSoon()
	}
}

// useTokens has every unit planned anew if the tokens to work with have changed.
func (r *Reconciler) useTokens(moreHeld bool) {
	var names []scope.Name
	for _, name := range r.input.Names {
		if !name.Former {
			names = append(names, scope.Name{
				Role: name.Role, Current: r.input.usable(name.Current), AdoptServices: name.AdoptServices,
				PerService: name.PerService, ExtendWorkloads: name.ExtendWorkloads,
				Failing: name.Failing && name.Current == nil && (name.PerService || rolename.IsOfService(name.Role)),
			})
		}
	}
	policy, cleanup := &r.facts.Policy, r.input.usable(r.input.Cleanup)
	same := func(a, b scope.Name) bool { return sameRules(a, b) && sameToken(a.Current, b.Current) }
	changed := moreHeld || !slices.EqualFunc(names, policy.Names, same) || !sameToken(cleanup, r.facts.Cleanup)
	onlyServices := changed && len(r.synced.steps) == 0 && sameToken(cleanup, r.facts.Cleanup) &&
		!slices.EqualFunc(names, policy.Names, same) && slices.EqualFunc(ofSettings(names), ofSettings(policy.Names), same)
	var stayed map[secret.Token]bool
	if changed {
		stayed = stayedCurrent(policy.Names, names, sameToken(cleanup, r.facts.Cleanup))
		policy.Names, r.facts.Cleanup = names, cleanup
	}
	if changed || len(r.input.replaced) > 0 {
		r.findReplaced()
	}
	if !changed {
		return
	}
	r.input.readers = observe.Tokens{Registration: policy.Token(registry.RegistrationRole), Cleanup: cleanup}
	if r.synced.observed { // before that, the log may be another node's
		policy.Held = intentlog.SyncTokens(r.Log, r.input.held)
	}
	r.awaitSyncOfReplaced()
	r.facts.Retries.UseToken(func(_ task.Task, failedUnder secret.Token) *secret.Token { return policy.Successor(failedUnder) })
	r.cleaner.TokensChanged()
	r.synced.steps = nil // they name the old token
	r.units.replanUnsettled(stayed, *policy)
	r.syncAfterChange(onlyServices)
	r.wakeWatchdog()
}

// sameRules reports whether two names differ at most in their token.
func sameRules(a, b scope.Name) bool {
	return a.Role == b.Role && a.Failing == b.Failing && a.PerService == b.PerService &&
		a.ExtendWorkloads == b.ExtendWorkloads && slices.Equal(a.AdoptServices, b.AdoptServices)
}

// stayedCurrent returns the tokens that a change has left current. It returns none if more has
// changed than the names' tokens, since any plan may turn on that.
func stayedCurrent(before, after []scope.Name, sameCleanup bool) map[secret.Token]bool {
	if !sameCleanup || !slices.EqualFunc(before, after, sameRules) {
		return nil
	}
	stayed := map[secret.Token]bool{}
	for i, name := range after {
		if name.Current != nil && sameToken(name.Current, before[i].Current) {
			stayed[*name.Current] = true
		}
	}
	return stayed
}

func ofSettings(names []scope.Name) []scope.Name {
	return slices.DeleteFunc(slices.Clone(names), func(name scope.Name) bool { return rolename.IsOfService(name.Role) })
}

// serviceSyncEvery is how long a full sync may wait if only services' own tokens call for it.
// Hundreds of those rotate one after another, and each would have the leader read the whole node.
const serviceSyncEvery = 15 * time.Second

// syncAfterChange does not wait if an operator has lately asked for a sync, and may be waiting for the next.
func (r *Reconciler) syncAfterChange(onlyServices bool) {
	if onlyServices && time.Since(r.input.requested) > time.Minute {
		r.pace.syncAt(time.Now().Add(serviceSyncEvery))
		return
	}
	// Many names rotate one after another too. With a wait that grows with them, they take as few syncs as ten.
	const waitPerTen, longestWait = 25 * time.Millisecond, 500 * time.Millisecond
	r.pace.syncAt(time.Now().Add(min(time.Duration(len(r.input.Names)/10)*waitPerTen, longestWait)))
}

func (r *Reconciler) findReplaced() {
	current := map[secret.Token]bool{}
	for _, name := range r.facts.Policy.Names {
		if name.Current != nil {
			current[*name.Current] = true
		}
	}
	r.input.replaced = nil
	for token := range r.input.held {
		if !current[token] {
			r.input.replaced = append(r.input.replaced, token.Fingerprint())
		}
	}
}

// awaitSyncOfReplaced keeps the replaced tokens from being revoked before a consistent full sync.
func (r *Reconciler) awaitSyncOfReplaced() {
	for _, token := range r.input.replaced {
		r.awaitSync[token] = true
	}
}

// refuse leaves out those of our own tokens that Consul called dead, and tells the caller.
func (r *Reconciler) refuse(tokens []secret.Token) {
	if len(tokens) == 0 {
		return
	}
	for _, token := range tokens {
		r.input.refused[token] = time.Now().Add(retryEvery)
	}
	r.out.Dead = append(r.out.Dead, tokens...)
	r.useTokens(false)
}

func (r *Reconciler) wakeWatchdog() {
	if r.watchdog != nil {
		r.watchdog.Look(r.facts.Policy)
	}
}
