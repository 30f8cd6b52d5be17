package agent

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"regkeep/reconcile"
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
}

// rotate replaces the tokens, and waits until the catalog has confirmed the moves
// and, with revokeNow, the old leases that are no longer needed are gone.
func (s *session) rotate(ctx context.Context, revokeNow bool) (*Rotation, error) {
	keepers := s.allKeepers()
	switch {
	case s.settings.DryRun:
		return nil, errors.New("the daemon runs with -dry-run, and would move nothing")
	case len(keepers) == 0:
		return nil, errors.New("the daemon is waiting for the Consul agent; see regkeep status")
	}
	result := &Rotation{Stranded: []reconcile.EntryStatus{}}
	for _, k := range keepers {
		changed, err := k.Rotate(ctx, revokeNow)
		if err != nil {
			return nil, fmt.Errorf("rotate the %s token: %w", k.role, err)
		}
		result.Changed = result.Changed || changed
	}
	rotated := time.Now()
	s.wake.ring()
	for {
		posted := s.board.read()
		report := posted.report
		waiting := "the entries to move"
		if posted.began.After(rotated) && report.Complete && !report.Busy && !report.Unconfirmed {
			if waiting = ""; revokeNow && slices.ContainsFunc(keepers, func(k keeper) bool { return owesRevocation(k.State(), report) }) {
				waiting = "the old token to be revoked"
			}
		}
		if waiting == "" {
			result.Token = keepers[0].State().Current.Fingerprint()
			for _, e := range report.Entries {
				if e.InScope && e.State == reconcile.StateStranded {
					result.Stranded = append(result.Stranded, e)
				} else if e.Token == result.Token && e.Token != "" {
					result.Entries++
				}
			}
			return result, nil
		}
		select {
		case <-posted.next:
		case <-ctx.Done():
			return nil, fmt.Errorf("the token was rotated, but time ran out waiting for %s; the daemon goes on, see regkeep status", waiting)
		}
	}
}

func owesRevocation(state tokens.State, report reconcile.Report) bool {
	return slices.ContainsFunc(state.Retiring, func(old tokens.Retiring) bool {
		return old.Leased && report.OnToken[old.Token.Fingerprint()] == 0
	})
}
