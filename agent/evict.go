package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"regkeep/agent/control"
	"regkeep/agent/internal/tokenset"
	"regkeep/reconcile"
	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/registry/intent"
	"regkeep/tokens"
	"regkeep/tokens/secret"
)

// evictFor is how long an entry is moved again if its owner registers it under the old token.
const evictFor = time.Hour

// sortOut puts each unknown under Unknown or Vouched.
func sortOut(e *control.Eviction, unknowns []control.Dependent, vouch []control.Topic) {
	e.Unknown, e.Vouched = []control.Dependent{}, []control.Dependent{}
	for _, unknown := range unknowns {
		if slices.Contains(vouch, unknown.Topic) {
			e.Vouched = append(e.Vouched, unknown)
		} else {
			e.Unknown = append(e.Unknown, unknown)
		}
	}
}

// Evict moves the entries off the token with an accessor, waits until the catalog has confirmed
// that, and then looks for whatever else depends on the token.
func (d *daemon) Evict(ctx context.Context, asked control.EvictOptions) (*control.Eviction, error) {
	to, err := d.checkEviction(asked.To)
	if err != nil {
		return nil, err
	}
	accessor := strings.ToLower(asked.Accessor)
	token, err := d.findToken(ctx, accessor)
	if err != nil {
		return nil, err
	}
	result := &control.Eviction{
		Accessor: accessor, Token: token.Fingerprint(), Moved: []report.EntryStatus{}, Left: []report.EntryStatus{},
	}
	if !token.IsZero() {
		holdsIt := func(k tokenset.Keeper) bool { return k.State().Holds(result.Token) }
		holders := rolesOf(d.keepers.Verified().All(), holdsIt)
		if err := d.checkRevocation(ctx, result, holders, token, asked.Vouch); err != nil || result.Withheld {
			return result, err
		}
		if err := d.moveOff(ctx, result, holders, token, to); err != nil {
			return nil, err
		}
	}
	use, err := d.lookAtUse(ctx, accessor, token)
	if err != nil {
		return nil, err
	}
	result.Revoked, result.Heartbeats, result.Holders = use.dead, use.heartbeats(), use.holders()
	sortOut(result, use.unknowns(), asked.Vouch)
	if len(result.Left) == 0 {
		result.Holders = append(result.Holders, use.latecomers()...)
	}
	result.Safe = len(result.Left)+len(result.Holders)+len(result.Unknown) == 0
	for _, vouched := range result.Vouched {
		if vouched.Topic == control.TopicConfig {
			d.surveys.forgetFormer(accessor)
		}
		d.log.Append(intent.Event{Action: "evict", Kind: "token", ID: accessor, Token: result.Token,
			Reason: "an operator vouched for " + string(vouched.Topic) + ": " + vouched.Reason})
	}
	return result, nil
}

// checkRevocation sets Withheld if the token is a lease that the eviction would revoke under something
// that may need it. Only a sink shows a lease to other programs, and regkeep refills its own slots.
func (d *daemon) checkRevocation(
	ctx context.Context, result *control.Eviction, roles []string, token secret.Token, vouch []control.Topic,
) error {
	holders := d.keepersOf(roles)
	i := slices.IndexFunc(holders, func(k tokenset.Keeper) bool { return revokes(k, token) })
	if i < 0 || holders[i].Settings.TokenSink == "" && !holders[i].Former {
		return nil
	}
	use, err := d.lookAtUse(ctx, result.Accessor, token)
	if err != nil {
		return err
	}
	result.Heartbeats, result.Holders = use.heartbeats(), use.holdersOfLease(len(holders[i].Settings.AgentSlots) > 0)
	sortOut(result, slices.DeleteFunc(use.unknowns(), func(d control.Dependent) bool {
		return d.Topic != control.TopicHeartbeats && d.Topic != control.TopicProxies && d.Topic != control.TopicAgent
	}), vouch)
	result.Withheld = len(result.Holders)+len(result.Unknown) > 0
	return nil
}

// revokes reports whether a keeper will revoke one of its tokens, rather than only forget it.
func revokes(k tokenset.Keeper, token secret.Token) bool {
	state := k.State()
	isRevocable := func(old tokens.Retiring) bool { return old.Token == token && old.Leased && !old.NoIssuer }
	return state.Current == token && state.Leased || slices.ContainsFunc(state.Retiring, isRevocable)
}

// moveOff has the token's holders replace it, and the entries leave it. It fills in Moved and Left.
func (d *daemon) moveOff(
	ctx context.Context, result *control.Eviction, holders []string, token secret.Token, to string,
) error {
	files, err := d.dataDir.read()
	if err != nil {
		return err
	}
	// A former keeper has that name too if the block has changed its kind.
	isTarget := func(k tokenset.Keeper) bool { return k.Settings.Name == to && !k.Former }
	if slices.ContainsFunc(d.keepersOf(holders), isTarget) {
		to = "" // it stays with its name
	}
	before := d.entriesOn(d.controller.Entries(), result.Token)
	for key, e := range files.Entries {
		if e.Token == token && !e.Maintenance && (len(holders) == 0 || to != "") {
			d.log.Evictions.Put(key, intent.Eviction{Token: result.Token, To: to, Until: time.Now().Add(evictFor)})
		}
	}
	d.log.Append(intent.Event{Action: "evict", Kind: "token", Token: result.Token, Role: to,
		Reason: "an operator asked for it"})
	if err := d.replaceEvicted(ctx, holders, token); err != nil {
		for key := range files.Entries {
			d.log.Evictions.ExpireIf(key, func(e intent.Eviction) bool { return e.Token == result.Token })
		}
		return err
	}
	return d.awaitEviction(ctx, result, before, holders)
}

// checkEviction says why the daemon cannot evict, or returns the name to as the settings spell it.
func (d *daemon) checkEviction(to string) (string, error) {
	names := slices.DeleteFunc(d.keepers.Verified().Names(), isCleanup)
	i := slices.IndexFunc(names, func(name string) bool { return strings.EqualFold(name, to) })
	switch {
	case d.settings().DryRun:
		return "", errDryRun
	case d.dataDir.mirror() == nil:
		return "", errNoDataDir
	case !d.reports.read().Observed:
		return "", errors.New("the daemon has not read the Consul agent; see regkeep status")
	case to == "":
		return "", nil
	case i < 0:
		return "", fmt.Errorf("entries cannot go to a token named %q; give -to one of %s",
			to, strings.Join(names, ", "))
	}
	return names[i], nil
}

// findToken returns the zero token if neither an entry, Consul's configuration nor regkeep has its secret.
// It remembers what it has found for the next run.
func (d *daemon) findToken(ctx context.Context, accessor string) (secret.Token, error) {
	if token, _ := d.surveys.evictedBefore(accessor); !token.IsZero() {
		return token, nil
	}
	files, err := d.dataDir.read()
	if err != nil {
		return secret.Token{}, err
	}
	found, candidates := d.surveyAgent(ctx), map[secret.Token]bool{}
	for _, token := range append(d.store.Tokens(), tokensInHeaders(files.Entries)...) {
		candidates[token] = true
	}
	for _, e := range slices.AppendSeq(slices.Clone(files.OtherNamespaces), maps.Values(files.Entries)) {
		candidates[e.Token] = true
	}
	for _, value := range found.Values {
		if value.IsToken {
			candidates[value.Token] = true
		}
	}
	delete(candidates, secret.Token{})
	for token := range candidates {
		if d.log.AccessorOf(token.Fingerprint()) == "" {
			if err := d.consul().Verify(ctx, token); err != nil && !errors.Is(err, secret.ErrDead) {
				return secret.Token{}, err
			}
		}
		if strings.EqualFold(token.Reveal(), accessor) {
			return secret.Token{}, fmt.Errorf("that is the token's SecretID; give its AccessorID, %s",
				cmp.Or(d.log.AccessorOf(token.Fingerprint()), "if it still has one"))
		}
		if strings.EqualFold(d.log.AccessorOf(token.Fingerprint()), accessor) {
			d.surveys.noteEvicted(accessor, token)
			return token, nil
		}
	}
	if found.defaultToken == accessor || len(found.inFiles[accessor])+len(found.formerly[accessor]) > 0 {
		d.surveys.noteEvicted(accessor, secret.Token{})
	}
	return secret.Token{}, nil
}

// replaceEvicted rotates each holder whose current token is the evicted one. That is then withdrawn,
// and gets no overlap.
func (d *daemon) replaceEvicted(ctx context.Context, holders []string, token secret.Token) error {
	isCurrent := func(k tokenset.Keeper) bool { return k.State().Current == token }
	if _, err := d.replaceTokens(ctx, rolesOf(d.keepersOf(holders), isCurrent), control.RotateOptions{}); err != nil {
		return stillCurrent(err)
	}
	for _, k := range d.keepersOf(holders) {
		if isCurrent(k) {
			return fmt.Errorf("it is regkeep's own %s token, and its source has no other; "+
				"put a new one in %s, and run this again", k.Role(), k.State().Source)
		}
	}
	err := d.withdraw(token)
	d.keepers.Tell(holders, func(k tokenset.Keeper) { k.SkipOverlap(token.Fingerprint()) })
	return err
}

func (d *daemon) awaitEviction(
	ctx context.Context, result *control.Eviction, before []report.EntryStatus, holders []string,
) error {
	// A sink or a slot may have regkeep's own token until its keeper has let that go.
	keeps := func(role string) bool { return !d.hasEnded(result.Token, role) }
	_, settled := d.awaitSettled(ctx, func(r reconcile.Report) bool {
		use := r.Use(result.Token)
		return !use.Waiting() && (use.Held() || !slices.ContainsFunc(holders, keeps))
	})
	if !settled {
		return errors.New("time ran out, so it is not safe to revoke the token yet; " +
			"the daemon goes on, so see regkeep status and run this again")
	}
	entries := d.controller.Entries()
	result.Left = d.entriesOn(entries, result.Token)
	has := func(list []report.EntryStatus, key registry.Key) bool {
		return slices.ContainsFunc(list, func(e report.EntryStatus) bool { return e.Key == key })
	}
	for _, e := range entries {
		if has(before, e.Key) && !has(result.Left, e.Key) {
			result.Moved = append(result.Moved, e)
		}
	}
	return nil
}
