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

// Eviction is what `regkeep evict -json` prints.
type Eviction struct {
	Accessor string             `json:"accessor"`
	Token    secret.Fingerprint `json:"token"` // empty if the node does not have it
	// Safe is set if no entry is left on it, and Holders and Unknown are empty.
	Safe bool `json:"safe"`
	// Revoked is set if the Consul leader does not know the token.
	Revoked bool `json:"revoked"`
	// Withheld is set if nothing was done, since regkeep would revoke the token under what may depend on it.
	Withheld bool                 `json:"withheld"`
	Moved    []report.EntryStatus `json:"moved"`
	Left     []report.EntryStatus `json:"left"`
	// Heartbeats has the IDs of the TTL checks whose heartbeats may be sent with it.
	Heartbeats []string `json:"heartbeats"`
	// Holders were seen to have it, and are no entries that regkeep could move.
	Holders []Dependent `json:"holders"`
	// Unknown may depend on it, which regkeep cannot see. Those that the operator vouched for are in Vouched.
	Unknown []Dependent `json:"unknown"`
	Vouched []Dependent `json:"vouched"`
}

// sortOut puts each unknown under Unknown or Vouched.
func (e *Eviction) sortOut(unknowns []Dependent, vouch []Topic) {
	e.Unknown, e.Vouched = []Dependent{}, []Dependent{}
	for _, unknown := range unknowns {
		if slices.Contains(vouch, unknown.Topic) {
			e.Vouched = append(e.Vouched, unknown)
		} else {
			e.Unknown = append(e.Unknown, unknown)
		}
	}
}

// evict moves the entries off the token with an accessor, waits until the catalog has confirmed
// that, and then looks for whatever else depends on the token.
func (s *session) evict(ctx context.Context, asked EvictOptions) (*Eviction, error) {
	to, err := s.checkEviction(asked.To)
	if err != nil {
		return nil, err
	}
	accessor := strings.ToLower(asked.Accessor)
	token, err := s.findToken(ctx, accessor)
	if err != nil {
		return nil, err
	}
	result := &Eviction{Accessor: accessor, Token: token.Fingerprint(), Moved: []report.EntryStatus{}, Left: []report.EntryStatus{}}
	if !token.IsZero() {
		holders := slices.DeleteFunc(slices.Clone(s.verifiedKeepers().All()), func(k tokenset.Keeper) bool { return !holdsToken(k, token) })
		if err := s.checkRevocation(ctx, result, holders, token, asked.Vouch); err != nil || result.Withheld {
			return result, err
		}
		if err := s.moveOff(ctx, result, holders, token, to); err != nil {
			return nil, err
		}
	}
	use, err := s.lookAtUse(ctx, accessor, token)
	if err != nil {
		return nil, err
	}
	result.Revoked, result.Heartbeats, result.Holders = use.dead, use.heartbeats(), use.holders()
	result.sortOut(use.unknowns(), asked.Vouch)
	if len(result.Left) == 0 {
		result.Holders = append(result.Holders, use.latecomers()...)
	}
	result.Safe = len(result.Left)+len(result.Holders)+len(result.Unknown) == 0
	for _, vouched := range result.Vouched {
		if vouched.Topic == TopicConfig {
			s.surveys.forgetFormer(accessor)
		}
		s.log.Append(intent.Event{Action: "evict", Kind: "token", ID: accessor, Token: result.Token,
			Reason: "an operator vouched for " + string(vouched.Topic) + ": " + vouched.Reason})
	}
	return result, nil
}

// checkRevocation sets Withheld if the token is a lease that the eviction would revoke under something
// that may need it. Only a sink shows a lease to other programs, and regkeep refills its own slots.
func (s *session) checkRevocation(ctx context.Context, result *Eviction, holders []tokenset.Keeper, token secret.Token, vouch []Topic) error {
	i := slices.IndexFunc(holders, func(k tokenset.Keeper) bool { return revokes(k, token) })
	if i < 0 || holders[i].Settings.TokenSink == "" && !holders[i].Former {
		return nil
	}
	use, err := s.lookAtUse(ctx, result.Accessor, token)
	if err != nil {
		return err
	}
	result.Heartbeats, result.Holders = use.heartbeats(), use.holdersOfLease(len(holders[i].Settings.AgentSlots) > 0)
	result.sortOut(slices.DeleteFunc(use.unknowns(), func(d Dependent) bool {
		return d.Topic != TopicHeartbeats && d.Topic != TopicProxies && d.Topic != TopicAgent
	}), vouch)
	result.Withheld = len(result.Holders)+len(result.Unknown) > 0
	return nil
}

// revokes reports whether a keeper will revoke one of its tokens, rather than only forget it.
func revokes(k tokenset.Keeper, token secret.Token) bool {
	state := k.State()
	return state.Current == token && state.Leased ||
		slices.ContainsFunc(state.Retiring, func(old tokens.Retiring) bool { return old.Token == token && old.Leased && !old.NoIssuer })
}

// moveOff has the token's holders replace it, and the entries leave it. It fills in Moved and Left.
func (s *session) moveOff(ctx context.Context, result *Eviction, holders []tokenset.Keeper, token secret.Token, to string) error {
	files, err := s.dataDir.mirror().Read()
	if err != nil {
		return err
	}
	if slices.ContainsFunc(holders, func(k tokenset.Keeper) bool { return k.Settings.Name == to }) {
		to = "" // it stays with its name
	}
	before := s.entriesOn(reconcile.Report{Entries: s.entries()}, []secret.Fingerprint{result.Token})
	for key, e := range files.Entries {
		if e.Token == token && !e.Maintenance && (len(holders) == 0 || to != "") {
			s.log.Evictions.Put(key, intent.Eviction{Token: result.Token, To: to, Until: time.Now().Add(evictFor)})
		}
	}
	s.log.Append(intent.Event{Action: "evict", Kind: "token", Token: result.Token, Role: to, Reason: "an operator asked for it"})
	if err := s.replaceEvicted(ctx, holders, token); err != nil {
		for key := range files.Entries {
			s.log.Evictions.ExpireIf(key, func(e intent.Eviction) bool { return e.Token == result.Token })
		}
		return err
	}
	return s.awaitEviction(ctx, result, before, holders, token)
}

// checkEviction says why the daemon cannot evict, or returns the name to as the settings spell it.
func (s *session) checkEviction(to string) (string, error) {
	names := slices.DeleteFunc(s.verifiedKeepers().Names(), func(name string) bool { return name == registry.CleanupRole })
	i := slices.IndexFunc(names, func(name string) bool { return strings.EqualFold(name, to) })
	switch {
	case s.settings.DryRun:
		return "", errors.New("the daemon runs with -dry-run, and would move nothing")
	case s.dataDir.mirror() == nil:
		return "", errors.New("the daemon cannot read Consul's data directory, so it cannot see which token an entry is on; see regkeep status")
	case !s.reports.read().Observed:
		return "", errors.New("the daemon has not read the Consul agent; see regkeep status")
	case to == "":
		return "", nil
	case i < 0:
		return "", fmt.Errorf("entries cannot go to a token named %q; give -to one of %s", to, strings.Join(names, ", "))
	}
	return names[i], nil
}

// findToken returns the zero token if neither an entry, Consul's configuration nor regkeep has its secret.
// It remembers what it has found for the next run.
func (s *session) findToken(ctx context.Context, accessor string) (secret.Token, error) {
	if token, _ := s.surveys.evictedBefore(accessor); !token.IsZero() {
		return token, nil
	}
	files, err := s.dataDir.mirror().Read()
	if err != nil {
		return secret.Token{}, err
	}
	found, candidates := s.surveyAgent(ctx), map[secret.Token]bool{}
	for _, token := range s.store.Tokens() {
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
		if s.log.AccessorOf(token.Fingerprint()) == "" {
			if err := s.consul.Verify(ctx, token); err != nil && !errors.Is(err, tokens.ErrDead) {
				return secret.Token{}, err
			}
		}
		if strings.EqualFold(token.Reveal(), accessor) {
			return secret.Token{}, fmt.Errorf("that is the token's SecretID; give its AccessorID, %s", cmp.Or(s.log.AccessorOf(token.Fingerprint()), "if it still has one"))
		}
		if strings.EqualFold(s.log.AccessorOf(token.Fingerprint()), accessor) {
			s.surveys.noteEvicted(accessor, token)
			return token, nil
		}
	}
	if found.defaultToken == accessor || len(found.inFiles[accessor])+len(found.formerly[accessor]) > 0 {
		s.surveys.noteEvicted(accessor, secret.Token{})
	}
	return secret.Token{}, nil
}

func holdsToken(k tokenset.Keeper, token secret.Token) bool {
	state := k.State()
	return state.Current == token || slices.ContainsFunc(state.Retiring, func(old tokens.Retiring) bool { return old.Token == token })
}

// replaceEvicted rotates each holder whose current token is the evicted one. That is then withdrawn,
// and gets no overlap.
func (s *session) replaceEvicted(ctx context.Context, holders []tokenset.Keeper, token secret.Token) error {
	isOld := func(k tokenset.Keeper) bool { return k.State().Current != token }
	_, failures := s.replaceTokens(ctx, slices.DeleteFunc(slices.Clone(holders), isOld), false)
	for _, k := range holders {
		if !isOld(k) {
			failures = append(failures, fmt.Errorf("it is regkeep's own %s token, and its source has no other; put a new one in %s, and run this again", k.Role(), k.State().Source))
		}
	}
	if failure := cmp.Or(failures...); failure != nil {
		return failure
	}
	err := s.withdraw(token)
	for _, k := range holders {
		k.SkipOverlap(token.Fingerprint())
	}
	return err
}

func (s *session) awaitEviction(ctx context.Context, result *Eviction, before []report.EntryStatus, holders []tokenset.Keeper, token secret.Token) error {
	request, fingerprint := s.requestSync(), result.Token
	// A sink or a slot may have regkeep's own token until its keeper has let that go.
	held := func() bool {
		return slices.ContainsFunc(holders, func(k tokenset.Keeper) bool { return holdsToken(k, token) || k.State().Revoking > 0 })
	}
	step, settled := s.reports.await(ctx, func(r reconcile.Report) bool {
		return r.SyncRequest >= request && r.Complete && !r.Busy && !r.Unconfirmed && r.Waiting[fingerprint] == 0 && (r.OnToken[fingerprint] > 0 || !held())
	})
	if !settled {
		return errors.New("time ran out, so it is not safe to revoke the token yet; the daemon goes on, so see regkeep status and run this again")
	}
	step.Entries = s.entries()
	result.Left = s.entriesOn(step, []secret.Fingerprint{fingerprint})
	has := func(list []report.EntryStatus, key registry.Key) bool {
		return slices.ContainsFunc(list, func(e report.EntryStatus) bool { return e.Key == key })
	}
	for _, e := range step.Entries {
		if has(before, e.Key) && !has(result.Left, e.Key) {
			result.Moved = append(result.Moved, e)
		}
	}
	return nil
}
