package agent

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"regkeep/agent/internal/tokenset"
	"regkeep/reconcile"
	"regkeep/registry"
	"regkeep/tokens"
	"regkeep/tokens/secret"
)

// Rotation is what `regkeep rotate -json` prints.
type Rotation struct {
	// Changed is false if the source still holds the token that was current.
	Changed bool               `json:"changed"`
	Token   secret.Fingerprint `json:"token"`
	Entries int                `json:"entries"` // now on that token
	// Stranded are the entries in scope that could not be moved.
	Stranded []reconcile.EntryStatus `json:"stranded"`
	// Kept are the replaced leases that -revoke-now left alive, as entries are on them.
	Kept []secret.Fingerprint `json:"kept"`
	// Holding are the entries that -revoke-now found on an old lease, kept or not.
	Holding []reconcile.EntryStatus `json:"holding"`
}

// rotate replaces the tokens, and waits until the catalog has confirmed the moves
// and, with revokeNow, the old leases that are no longer needed are gone. With
// force the other old leases go too.
func (s *session) rotate(ctx context.Context, revokeNow, force bool) (*Rotation, error) {
	keepers := s.keepers.Load().All()
	switch {
	case s.settings.DryRun:
		return nil, errors.New("the daemon runs with -dry-run, and would move nothing")
	case len(keepers) == 0:
		return nil, errors.New("the daemon is waiting for the Consul agent; see regkeep status")
	}
	result := &Rotation{Stranded: []reconcile.EntryStatus{}, Kept: []secret.Fingerprint{}}
	var old []secret.Fingerprint // the leases to be revoked now
	for _, k := range keepers {
		before := k.State()
		changed, err := k.Rotate(ctx, revokeNow)
		if err != nil {
			return nil, fmt.Errorf("rotate the %s token: %w", k.Name, err)
		}
		result.Changed = result.Changed || changed
		if revokeNow {
			old = append(old, retiringLeases(k.State())...)
		}
		if revokeNow && s.vault == nil && len(retiringLeases(before)) > 0 {
			return nil, errors.New("an old token has a lease, but no token comes from Vault any more, so regkeep cannot revoke it; use vault lease revoke")
		}
	}
	request := s.requestSync()
	report, moved := s.reports.await(ctx, func(r reconcile.Report) bool {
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
		report, revoked = s.reports.await(ctx, func(r reconcile.Report) bool {
			return r.Observed && !slices.ContainsFunc(keepers, func(k tokenset.Keeper) bool { return owesRevocation(k.State(), old, r, force) })
		})
		if !revoked {
			return nil, s.timedOut("the old token to be revoked")
		}
	}
	report.Entries = s.entries()
	result.describe(report, s.keepers.Load().Get(tokenset.Registration).State(), old)
	result.Holding = s.entriesOn(report, slices.DeleteFunc(old, func(fingerprint secret.Fingerprint) bool { return !holds(report, fingerprint) }))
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
func holds(report reconcile.Report, fingerprint secret.Fingerprint) bool {
	return report.OnToken[fingerprint] > report.Waiting[fingerprint]
}

// owesRevocation is true while an old lease is still to go.
func owesRevocation(state tokens.State, old []secret.Fingerprint, report reconcile.Report, force bool) bool {
	return state.Revoking > 0 || slices.ContainsFunc(retiringLeases(state), func(fingerprint secret.Fingerprint) bool {
		return slices.Contains(old, fingerprint) && (force || !holds(report, fingerprint))
	})
}

// describe fills in where the entries are. Old lists the leases that were to go.
func (r *Rotation) describe(report reconcile.Report, state tokens.State, old []secret.Fingerprint) {
	r.Token = state.Current.Fingerprint()
	for _, retiring := range state.Retiring {
		if fingerprint := retiring.Token.Fingerprint(); !retiring.Dead && slices.Contains(old, fingerprint) {
			r.Kept = append(r.Kept, fingerprint)
		}
	}
	for _, e := range report.Entries {
		if e.InScope && e.State == reconcile.StateStranded {
			r.Stranded = append(r.Stranded, e)
		} else if e.Token == r.Token && e.Token != "" {
			r.Entries++
		}
	}
}

// entriesOn lists the entries that are on one of the tokens, or have a check that is.
func (s *session) entriesOn(report reconcile.Report, fingerprints []secret.Fingerprint) []reconcile.EntryStatus {
	owners := map[registry.Key]bool{}
	if s.mirror != nil && len(fingerprints) > 0 {
		contents, _ := s.mirror.Read() // a full sync reports a directory that cannot be read
		for _, e := range contents.Entries {
			if e.ServiceID != "" && !e.Maintenance && slices.Contains(fingerprints, e.Token.Fingerprint()) {
				owners[registry.ServiceKey(e.ServiceID)] = true
			}
		}
	}
	entries := []reconcile.EntryStatus{}
	for _, e := range report.Entries {
		if owners[e.Key] || slices.Contains(fingerprints, e.Token) {
			entries = append(entries, e)
		}
	}
	return entries
}
