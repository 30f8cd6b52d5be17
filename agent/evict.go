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
	"regkeep/registry"
	"regkeep/registry/datadir"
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
	// Safe is set if revoking it freezes no entry of this node.
	Safe bool `json:"safe"`
	// Revoked is set if it was a lease of regkeep's, which has been replaced and revoked.
	Revoked bool                    `json:"revoked"`
	Moved   []reconcile.EntryStatus `json:"moved"`
	Left    []reconcile.EntryStatus `json:"left"`
	// Heartbeats has the IDs of the TTL checks that were on it. Their owners may still be using it.
	Heartbeats []string `json:"heartbeats"`
}

// evict moves the entries off the token with an accessor. It waits until the catalog has confirmed that.
func (s *session) evict(ctx context.Context, accessor, to string) (*Eviction, error) {
	to, err := s.checkEviction(to)
	if err != nil {
		return nil, err
	}
	files, err := s.dataDir.mirror().Read()
	if err != nil {
		return nil, err
	}
	result := &Eviction{Accessor: accessor, Moved: []reconcile.EntryStatus{}, Left: []reconcile.EntryStatus{}, Heartbeats: []string{}}
	token, err := s.findToken(ctx, accessor, files)
	if err != nil || token.IsZero() {
		result.Safe = len(files.Broken) == 0
		return result, err
	}
	result.Token = token.Fingerprint()
	holders := slices.DeleteFunc(slices.Clone(s.verifiedKeepers().All()), func(k tokenset.Keeper) bool { return !holdsToken(k, token) })
	if slices.ContainsFunc(holders, func(k tokenset.Keeper) bool { return k.Settings.Name == to }) {
		to = "" // it stays with its name
	}

	before := s.entriesOn(reconcile.Report{Entries: s.entries()}, []secret.Fingerprint{result.Token})
	for key, e := range files.Entries {
		if e.Token != token || e.Maintenance {
			continue
		}
		if len(holders) == 0 || to != "" {
			s.log.Evictions.Put(key, intent.Eviction{Token: result.Token, To: to, Until: time.Now().Add(evictFor)})
		}
		if e.TTL > 0 {
			result.Heartbeats = append(result.Heartbeats, e.ID)
		}
	}
	slices.Sort(result.Heartbeats)
	s.log.Append(intent.Event{Action: "evict", Kind: "token", Token: result.Token, Role: to, Reason: "an operator asked for it"})
	if err := s.replaceEvicted(ctx, holders, token); err != nil {
		for key := range files.Entries {
			s.log.Evictions.ExpireIf(key, func(e intent.Eviction) bool { return e.Token == result.Token })
		}
		return nil, err
	}
	return result, s.awaitEviction(ctx, result, before, holders, token)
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

// findToken returns the zero token if neither an entry nor regkeep has it.
func (s *session) findToken(ctx context.Context, accessor string, files datadir.Contents) (secret.Token, error) {
	candidates := map[secret.Token]bool{}
	for _, token := range s.store.Tokens() {
		candidates[token] = true
	}
	for _, e := range slices.AppendSeq(slices.Clone(files.OtherNamespaces), maps.Values(files.Entries)) {
		candidates[e.Token] = true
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
			return token, nil
		}
	}
	return secret.Token{}, nil
}

func holdsToken(k tokenset.Keeper, token secret.Token) bool {
	state := k.State()
	return state.Current == token || slices.ContainsFunc(state.Retiring, func(old tokens.Retiring) bool { return old.Token == token })
}

// replaceEvicted rotates each holder whose current token is the evicted one, which gets no overlap.
func (s *session) replaceEvicted(ctx context.Context, holders []tokenset.Keeper, token secret.Token) error {
	isOld := func(k tokenset.Keeper) bool { return k.State().Current != token }
	_, failures := s.replaceTokens(ctx, slices.DeleteFunc(slices.Clone(holders), isOld), false)
	for _, k := range holders {
		k.SkipOverlap(token.Fingerprint())
		if !isOld(k) {
			failures = append(failures, fmt.Errorf("it is regkeep's own %s token, and its source has no other; put a new one in %s, and run this again", k.Role(), k.State().Source))
		}
	}
	return cmp.Or(failures...)
}

func (s *session) awaitEviction(ctx context.Context, result *Eviction, before []reconcile.EntryStatus, holders []tokenset.Keeper, token secret.Token) error {
	request, fingerprint := s.requestSync(), result.Token
	leased := slices.ContainsFunc(holders, func(k tokenset.Keeper) bool { return slices.Contains(retiringLeases(k.State()), fingerprint) })
	// A sink or a slot may have regkeep's own token until its keeper has let that go.
	held := func() bool {
		return slices.ContainsFunc(holders, func(k tokenset.Keeper) bool { return holdsToken(k, token) || k.State().Revoking > 0 })
	}
	report, settled := s.reports.await(ctx, func(r reconcile.Report) bool {
		return r.SyncRequest >= request && r.Complete && !r.Busy && !r.Unconfirmed && r.Waiting[fingerprint] == 0 && (r.OnToken[fingerprint] > 0 || !held())
	})
	if !settled {
		return errors.New("time ran out, so it is not safe to revoke the token yet; the daemon goes on, so see regkeep status and run this again")
	}
	report.Entries = s.entries()
	// The report does not count a critical check that stays behind, nor what cannot be read.
	files, err := s.dataDir.mirror().Read()
	if err != nil {
		return err
	}
	result.Left = s.entriesOn(report, []secret.Fingerprint{fingerprint})
	elsewhere := slices.ContainsFunc(files.OtherNamespaces, func(e *registry.Entry) bool { return e.Token == token })
	result.Revoked = leased && !held()
	result.Safe = result.Revoked || report.OnToken[fingerprint]+len(result.Left)+len(files.Broken) == 0 && !elsewhere
	has := func(list []reconcile.EntryStatus, key registry.Key) bool {
		return slices.ContainsFunc(list, func(e reconcile.EntryStatus) bool { return e.Key == key })
	}
	for _, e := range report.Entries {
		if has(before, e.Key) && !has(result.Left, e.Key) {
			result.Moved = append(result.Moved, e)
		}
	}
	return nil
}
