package reconcile

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"regkeep/tokens"
	"regkeep/tokens/secret"
)

const (
	// probeEvery is the pace of routine probes, whatever the number of tokens.
	probeEvery = 40 * time.Second
	// ownProbeEvery gives our own idle token every other routine probe.
	ownProbeEvery = probeEvery * 3 / 2
	// A token seen for the first time is probed once, at this rate and burst.
	firstProbeEvery = 250 * time.Millisecond
	firstProbeBurst = 16
	// expiringWithin is how close to its expiry a foreign token counts as dying.
	expiringWithin = time.Minute
	probeFor       = 3 * time.Second
)

// standing is what the servers last said of a token.
type standing struct {
	probed  time.Time
	dead    bool
	expires time.Time
}

type probes struct {
	standing map[secret.Token]standing
	routine  time.Time // of the last routine probe
	first    *rate.Limiter
	retry    time.Time // no probe before this, after one that got no answer
}

// probe asks the servers about the tokens that the plan may turn on: those behind
// drift, those seen for the first time, and one more now and then.
func (p *pass) probe(ctx context.Context, s *snapshot) {
	chosen := p.chooseProbes(s)
	if len(chosen) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, probeFor)
	defer cancel()
	answers, errs := make([]standing, len(chosen)), make([]error, len(chosen))
	var group errgroup.Group
	group.SetLimit(parallel)
	for i, token := range chosen {
		group.Go(func() error {
			answers[i].probed = time.Now()
			answers[i].expires, errs[i] = p.Consul.Probe(ctx, token)
			return nil
		})
	}
	_ = group.Wait()
	for i, token := range chosen {
		answers[i].dead = errors.Is(errs[i], tokens.ErrDead)
		switch {
		case answers[i].dead && p.owns(token):
			p.died(token) // its keeper has the last word, so no verdict is kept here
		case errs[i] == nil || answers[i].dead:
			p.probes.standing[token] = answers[i]
		default:
			p.probes.retry = time.Now().Add(probeFor)
			p.wakeAt(p.probes.retry)
		}
	}
}

func (p *pass) owns(token secret.Token) bool {
	return p.in.Registration != nil && *p.in.Registration == token || p.in.Cleanup != nil && *p.in.Cleanup == token
}

func (p *pass) chooseProbes(s *snapshot) []secret.Token {
	state := &p.probes
	if state.first == nil {
		state.first, state.routine = rate.NewLimiter(rate.Every(firstProbeEvery), firstProbeBurst), s.now
	}
	// A replaced token of ours needs no probe: its entries move in any case.
	watched, chosen := map[secret.Token]bool{}, map[secret.Token]bool{}
	for _, own := range []*secret.Token{p.in.Registration, p.in.Cleanup} {
		if own != nil {
			watched[*own] = true
			if _, known := state.standing[*own]; !known {
				state.standing[*own] = standing{probed: s.now} // its keeper has just verified it
			}
		}
	}
	for _, e := range s.local.files {
		if _, seen := watched[e.Token]; !seen {
			_, held := s.held[e.Token.Fingerprint()]
			watched[e.Token] = !held
		}
	}
	maps.DeleteFunc(watched, func(token secret.Token, watch bool) bool { return !watch || token.IsZero() })
	maps.DeleteFunc(state.standing, func(token secret.Token, _ standing) bool { return !watched[token] })
	maps.DeleteFunc(watched, func(token secret.Token, _ bool) bool { return state.standing[token].dead })
	if s.catalog == nil || s.now.Before(state.retry) {
		return nil
	}

	for key, d := range s.drift {
		suspects := []*secret.Token{p.in.Registration} // it would make the repair
		if e := s.local.files[key]; e != nil {
			suspects = append(suspects, &e.Token)
		}
		for _, token := range suspects {
			if token == nil || !watched[*token] {
				continue
			}
			// The token may die while the drift lasts, so it is asked about again,
			// each time after twice as long.
			due := s.driftDue(key)
			if probed := state.standing[*token].probed; !probed.Before(due) {
				due = probed.Add(max(probed.Sub(d.since), driftAfter))
			}
			if s.now.Before(due) {
				p.wakeAt(due)
			} else {
				chosen[*token] = true
			}
		}
	}
	for token := range watched {
		if _, known := state.standing[token]; known || chosen[token] {
			continue
		}
		if p.ProbeAll || state.first.AllowN(s.now, 1) {
			chosen[token] = true
		} else {
			p.wakeAt(s.now.Add(firstProbeEvery * firstProbeBurst / 4))
		}
	}
	// The token that reads the agent is tried by every poll.
	delete(watched, p.report.Reader)
	if len(watched) > 0 {
		if s.now.Sub(state.routine) >= probeEvery {
			state.routine, chosen[p.nextRoutine(watched, s.now)] = s.now, true
		}
		p.wakeAt(state.routine.Add(probeEvery))
	}
	return slices.Collect(maps.Keys(chosen))
}

// nextRoutine picks our own token if it is due, else the one longest unasked.
func (p *pass) nextRoutine(watched map[secret.Token]bool, now time.Time) secret.Token {
	all := slices.Collect(maps.Keys(watched))
	probed := func(token secret.Token) time.Time { return p.probes.standing[token].probed }
	for _, token := range all {
		if p.owns(token) && now.Sub(probed(token)) >= ownProbeEvery {
			return token
		}
	}
	return slices.MinFunc(all, func(a, b secret.Token) int { return probed(a).Compare(probed(b)) })
}
