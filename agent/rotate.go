package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"regkeep/agent/internal/tokenset"
	"regkeep/reconcile"
	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/tokens"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// Rotation is what `regkeep rotate -json` prints.
type Rotation struct {
	// Changed is false if the source still holds the token that was current.
	Changed bool               `json:"changed"`
	Token   secret.Fingerprint `json:"token"`
	Entries int                `json:"entries"` // now on that token
	// Tokens has the same three for each name. Above, they are those of the one that
	// was asked for, or of the registration token, or else of the first.
	Tokens []RotatedToken `json:"tokens"`
	// Stranded are the entries in scope that could not be moved.
	Stranded []report.EntryStatus `json:"stranded"`
	// Unseen counts the entries whose token cannot be read, for want of the data directory. None of them has moved.
	Unseen int `json:"unseen"`
	// Kept are the replaced leases that -revoke-now left alive, as entries are on them.
	Kept []secret.Fingerprint `json:"kept"`
	// Holding are the entries that -revoke-now found on an old lease, kept or not.
	Holding []report.EntryStatus `json:"holding"`
	// Alive are the replaced tokens that regkeep has let go under -revoke-now, and that Consul still knows.
	Alive []LivingToken `json:"alive"`
	// AgentDown is set if the Consul agent is not running. Its entries move when it is back.
	AgentDown bool `json:"agent_down"`
}

// RotatedToken is the outcome for one name.
type RotatedToken struct {
	Role    string             `json:"role"`
	Changed bool               `json:"changed"`
	Token   secret.Fingerprint `json:"token"`
	Entries int                `json:"entries"`
}

// chooseKeepers returns the keepers of one name or one service, or all for "".
func (s *session) chooseKeepers(name string) ([]tokenset.Keeper, error) {
	set := s.keepers.Load()
	chosen := slices.DeleteFunc(slices.Clone(set.All()), func(k tokenset.Keeper) bool {
		return name != "" && !strings.EqualFold(k.Role(), name) && !strings.EqualFold(k.Settings.Name, name)
	})
	switch {
	case s.settings.DryRun:
		return nil, errors.New("the daemon runs with -dry-run, and would move nothing")
	case set == nil:
		return nil, errors.New("the daemon is starting; try again")
	case len(chosen) == 0:
		return nil, fmt.Errorf("the daemon holds no token named %q; its names are %s", name, strings.Join(set.Names(), ", "))
	}
	return chosen, nil
}

// replaceTokens has the keepers rotate side by side, so that one that fails holds up no other.
func (s *session) replaceTokens(ctx context.Context, keepers []tokenset.Keeper, revokeNow bool) ([]RotatedToken, []error) {
	rotated, failures := make([]RotatedToken, len(keepers)), make([]error, len(keepers))
	var running sync.WaitGroup
	for i, k := range keepers {
		running.Go(func() {
			changed, err := k.Rotate(ctx, revokeNow)
			rotated[i] = RotatedToken{Role: k.Role(), Changed: changed}
			if err != nil {
				failures[i] = fmt.Errorf("rotate the %s token: %w", k.Role(), err)
			}
		})
	}
	running.Wait()
	return rotated, failures
}

// rotate replaces the tokens, and finishes the rotation of each name that has got one.
func (s *session) rotate(ctx context.Context, asked RotateOptions) (*Rotation, error) {
	chosen, err := s.chooseKeepers(asked.Name)
	if err != nil {
		return nil, err
	}
	before := tokensOf(chosen)
	rotated, failures := s.replaceTokens(ctx, chosen, asked.RevokeNow)
	replaced := s.noLongerCurrent(before)
	var unrecorded error
	if asked.RevokeNow {
		unrecorded = s.withdraw(replaced...)
	}
	failure := cmp.Or(failures...)
	if failure == nil {
		result, err := s.finishRotation(ctx, asked, chosen, rotated)
		if err == nil && asked.RevokeNow && (!result.AgentDown || len(result.Kept) == 0) {
			result.Alive, err = s.stillAlive(ctx, replaced, result.Kept)
		}
		return result, cmp.Or(err, unrecorded)
	}
	var keepers []tokenset.Keeper
	var succeeded []RotatedToken
	for i, k := range chosen {
		if failures[i] == nil {
			keepers, succeeded = append(keepers, k), append(succeeded, rotated[i])
		}
	}
	if len(keepers) == 0 {
		return nil, failure
	}
	if _, err := s.finishRotation(ctx, asked, keepers, succeeded); err != nil {
		return nil, fmt.Errorf("%w; for the other names %w", failure, err)
	}
	return nil, fmt.Errorf("%w (%d of %d names were rotated; regkeep status shows the rest)", failure, len(keepers), len(chosen))
}

// finishRotation waits until the catalog has confirmed the moves and, with RevokeNow, the
// old leases that are no longer needed are gone. With Force the other old leases go too.
func (s *session) finishRotation(ctx context.Context, asked RotateOptions, keepers []tokenset.Keeper, rotated []RotatedToken) (*Rotation, error) {
	revokeNow, force := asked.RevokeNow, asked.Force
	var old []secret.Fingerprint
	for _, k := range keepers {
		if revokeNow {
			old = append(old, retiringLeases(k.State())...)
		}
	}
	if _, err := s.consul.NotPassing(ctx, secret.Token{}); errors.Is(err, secret.ErrNoAnswer) && !force {
		if secret.IsExplained(err) { // the agent is up, as when TLS fails
			return nil, fmt.Errorf("the token was rotated, but its entries cannot be moved: %w", err)
		}
		return s.finishWithoutAgent(ctx, keepers, rotated, old)
	}
	request := s.requestSync()
	step, moved := s.reports.await(ctx, func(r reconcile.Report) bool {
		return r.SyncRequest >= request && r.Complete && !r.Busy && !r.Unconfirmed
	})
	if force {
		for _, k := range keepers {
			for _, fingerprint := range old {
				k.Force(fingerprint)
			}
		}
	}
	switch {
	case !moved && force:
		return nil, s.timedOut("the entries to move, and the old token is being revoked all the same")
	case !moved:
		return nil, s.timedOut("the entries to move")
	}
	if revokeNow {
		var revoked bool
		step, revoked = s.reports.await(ctx, func(r reconcile.Report) bool {
			return r.Observed && !slices.ContainsFunc(keepers, func(k tokenset.Keeper) bool { return owesRevocation(k.State(), old, r, force) })
		})
		if !revoked {
			return nil, s.timedOut("the old token to be revoked")
		}
	}
	step.Entries = s.entries()
	result := describeRotation(step, keepers, rotated, old)
	result.Holding = s.entriesOn(step, slices.DeleteFunc(old, func(fingerprint secret.Fingerprint) bool { return !holds(step, fingerprint) }))
	return result, nil
}

// finishWithoutAgent waits until the agent's next start would find the new tokens. The old
// leases stay, since the agent's entries will come back on them.
func (s *session) finishWithoutAgent(ctx context.Context, keepers []tokenset.Keeper, rotated []RotatedToken, old []secret.Fingerprint) (*Rotation, error) {
	behind := func(k tokenset.Keeper) bool {
		inFile, err := s.slots.Load().InFile()
		token, belongs := inFile[k.Role()]
		return err != nil || belongs && token != k.State().Current
	}
	for s.settings.AgentTokensFile != "" && slices.ContainsFunc(keepers, behind) {
		if !wait.Sleep(ctx, lookEvery) {
			return nil, s.timedOut(s.settings.AgentTokensFile + " to be written")
		}
	}
	result := describeRotation(reconcile.Report{}, keepers, rotated, old)
	result.AgentDown, result.Holding = true, []report.EntryStatus{}
	return result, nil
}

func (s *session) timedOut(waitingFor string) error {
	cause := ""
	if problems := s.status().Problems; len(problems) > 0 {
		cause = " (" + problems[0].Message + ")"
	}
	return fmt.Errorf("the token was rotated, but time ran out waiting for %s%s; the daemon goes on, see regkeep status", waitingFor, cause)
}

func retiringLeases(state tokens.State) []secret.Fingerprint {
	var list []secret.Fingerprint
	for _, old := range state.Retiring {
		if old.Leased {
			list = append(list, old.Token.Fingerprint())
		}
	}
	return list
}

// holds reports whether entries are on a token that will not leave it by themselves.
func holds(step reconcile.Report, fingerprint secret.Fingerprint) bool {
	return step.OnToken[fingerprint] > step.Waiting[fingerprint]
}

// owesRevocation is true while an old lease is still to go.
func owesRevocation(state tokens.State, old []secret.Fingerprint, step reconcile.Report, force bool) bool {
	return state.Revoking > 0 || slices.ContainsFunc(retiringLeases(state), func(fingerprint secret.Fingerprint) bool {
		return slices.Contains(old, fingerprint) && (force || !holds(step, fingerprint))
	})
}

// describeRotation says where the entries are. Old lists the leases that were to go.
func describeRotation(step reconcile.Report, keepers []tokenset.Keeper, rotated []RotatedToken, old []secret.Fingerprint) *Rotation {
	r := &Rotation{Tokens: []RotatedToken{}, Stranded: []report.EntryStatus{}, Kept: []secret.Fingerprint{}, Alive: []LivingToken{}}
	onToken := map[secret.Fingerprint]int{}
	for _, e := range step.Entries {
		switch {
		case e.InScope && e.State == report.StateStranded && (len(keepers) > 1 || e.Role == keepers[0].Role()):
			r.Stranded = append(r.Stranded, e)
		case e.Origin == report.OriginUnknown:
			r.Unseen++
		case e.Token != "":
			onToken[e.Token]++
		}
	}
	for i, k := range keepers {
		state, one := k.State(), rotated[i]
		for _, retiring := range state.Retiring {
			if fingerprint := retiring.Token.Fingerprint(); (!retiring.Dead || retiring.Expired) && slices.Contains(old, fingerprint) && k.Role() != registry.CleanupRole {
				r.Kept = append(r.Kept, fingerprint)
			}
		}
		if k.Former || !k.Wanted() {
			continue
		}
		one.Token = state.Current.Fingerprint()
		one.Entries = onToken[one.Token]
		if len(r.Tokens) == 0 || k.Role() == registry.RegistrationRole {
			r.Token, r.Entries = one.Token, one.Entries
		}
		r.Tokens, r.Changed = append(r.Tokens, one), r.Changed || one.Changed
	}
	return r
}

// entriesOn lists the entries that are on one of the tokens, or have a check that is.
func (s *session) entriesOn(step reconcile.Report, fingerprints []secret.Fingerprint) []report.EntryStatus {
	owners := map[registry.Key]bool{}
	if mirror := s.dataDir.mirror(); mirror != nil && len(fingerprints) > 0 {
		contents, _ := mirror.Read() // a full sync reports a directory that cannot be read
		for _, e := range contents.Entries {
			if e.ServiceID != "" && !e.Maintenance && slices.Contains(fingerprints, e.Token.Fingerprint()) {
				owners[registry.ServiceKey(e.ServiceID)] = true
			}
		}
	}
	entries := []report.EntryStatus{}
	for _, e := range step.Entries {
		if owners[e.Key] || slices.Contains(fingerprints, e.Token) {
			entries = append(entries, e)
		}
	}
	return entries
}
