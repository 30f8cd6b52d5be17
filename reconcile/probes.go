package reconcile

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"regkeep/registry"
	"regkeep/tokens/secret"
)

const (
	// probeEvery is the pace of routine probes, whatever the number of tokens.
	probeEvery = 40 * time.Second
	// ownProbeEvery gives our own idle token every other routine probe.
	ownProbeEvery = probeEvery * 3 / 2
	// A proxy's dead token shows in no drift. Those of proxies take a turn of their
	// own, which is over in proxyRound, at up to one probe in proxyGap.
	proxyRound = 5 * time.Minute
	proxyGap   = time.Second
	// A token seen for the first time is probed once, at this rate and burst.
	firstProbeEvery = 250 * time.Millisecond
	firstProbeBurst = 16
	// expiringWithin is how close to its expiry a foreign token counts as dying.
	expiringWithin = time.Minute
	probeFor       = 3 * time.Second
	// heartbeatEvery is the gap between passes while a check waits for a heartbeat,
	// which causes no event.
	heartbeatEvery = 3 * time.Second
)

// standing is what the servers last said of a token.
type standing struct {
	probed  time.Time
	dead    bool
	expires time.Time
	// refused is since when the agent, which caches tokens, is known to refuse it too.
	refused time.Time
}

type probes struct {
	standing map[secret.Token]standing
	routine  time.Time // of the last routine probe
	proxies  time.Time // of the last probe in the proxies' own turn
	first    *rate.Limiter
	retry    time.Time // no probe before this, after one that got no answer
	failures int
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
	failed := false
	for i, token := range chosen {
		answers[i].dead = errors.Is(errs[i], secret.ErrDead)
		switch {
		case answers[i].dead && p.owns(token):
			p.died(token) // its keeper has the last word, so no verdict is kept here
		case answers[i].dead:
			old := p.probes.standing[token]
			answers[i].expires, answers[i].refused = old.expires, old.refused
			p.probes.standing[token] = answers[i]
		case errs[i] == nil:
			p.probes.standing[token] = answers[i]
		default:
			failed = true
		}
	}
	if !failed {
		p.probes.failures = 0
		return
	}
	p.probes.retry = time.Now().Add(pause(probeFor, probeEvery, p.probes.failures))
	p.probes.failures++
	p.wakeAt(p.probes.retry)
}

func (p *pass) owns(token secret.Token) bool {
	return p.in.Registration != nil && *p.in.Registration == token || p.in.Cleanup != nil && *p.in.Cleanup == token
}

func (p *pass) chooseProbes(s *snapshot) []secret.Token {
	state := &p.probes
	if state.first == nil {
		state.first, state.routine, state.proxies = rate.NewLimiter(rate.Every(firstProbeEvery), firstProbeBurst), s.now, s.now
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
	if s.catalog == nil {
		state.retry, state.failures = time.Time{}, 0 // the catalog's own retries pace the return
		return nil
	}
	if s.now.Before(state.retry) {
		return nil
	}

	for key, d := range s.drift {
		suspects := []*secret.Token{p.in.Registration} // it would make the repair
		if e := s.local.files[key]; e != nil {
			suspects = append(suspects, &e.Token)
		}
		for _, token := range suspects {
			if token == nil || !watched[*token] || state.standing[*token].dead {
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
	// The token that reads the agent is tried by every poll. A dead one keeps its
	// place in the turn, since a snapshot restore or an operator can bring it back.
	delete(watched, p.report.Reader)
	if token, due := p.nextProxy(s, watched); due {
		chosen[token] = true
	}
	if len(watched) > 0 {
		if s.now.Sub(state.routine) >= probeEvery {
			state.routine, chosen[p.nextRoutine(watched, s.now)] = s.now, true
		}
		p.wakeAt(state.routine.Add(probeEvery))
	}
	return slices.Collect(maps.Keys(chosen))
}

// nextProxy takes the living tokens of proxies out of watched, and picks the one
// longest unasked if it is time.
func (p *pass) nextProxy(s *snapshot, watched map[secret.Token]bool) (token secret.Token, due bool) {
	var all []secret.Token
	for _, e := range s.local.files {
		if e.Mesh && watched[e.Token] && !p.owns(e.Token) && !p.probes.standing[e.Token].dead {
			all = append(all, e.Token)
			delete(watched, e.Token)
		}
	}
	if len(all) == 0 {
		return secret.Token{}, false
	}
	gap := min(max(proxyRound/time.Duration(len(all)), proxyGap), probeEvery)
	due = s.now.Sub(p.probes.proxies) >= gap
	if due {
		p.probes.proxies = s.now
	}
	p.wakeAt(p.probes.proxies.Add(gap))
	return p.probes.longestUnasked(all), due
}

func (p *probes) longestUnasked(all []secret.Token) secret.Token {
	return slices.MinFunc(all, func(a, b secret.Token) int { return p.standing[a].probed.Compare(p.standing[b].probed) })
}

// readHeartbeats reads the last heartbeat of each TTL check on someone else's token
// that is dead, expires, or may be behind drift. One that came after the agent began
// to refuse that token shows that the owner has another.
func (p *pass) readHeartbeats(ctx context.Context, s *snapshot) {
	s.heartbeats = map[registry.Key]time.Time{}
	asked := map[secret.Token]bool{}
	for key, e := range s.local.files {
		standing := s.standing[e.Token]
		if e.TTL == 0 || s.isHeld(e.Token) || !standing.dead && standing.expires.IsZero() && s.drift[key].reason == "" {
			continue
		}
		s.heartbeats[key] = p.DataDir.Heartbeat(e)
		if !standing.dead || !s.mayBeLockedOut(e) {
			continue
		}
		p.wakeAt(s.now.Add(heartbeatEvery))
		if standing.refused.IsZero() && !asked[e.Token] {
			asked[e.Token] = true
			if _, err := p.Consul.NotPassing(ctx, e.Token); errors.Is(err, secret.ErrDead) {
				standing.refused = time.Now()
				s.standing[e.Token] = standing
			}
		}
	}
}

// nextRoutine picks our own token if it is due, else the one longest unasked.
func (p *pass) nextRoutine(watched map[secret.Token]bool, now time.Time) secret.Token {
	all := slices.Collect(maps.Keys(watched))
	for _, token := range all {
		if p.owns(token) && now.Sub(p.probes.standing[token].probed) >= ownProbeEvery {
			return token
		}
	}
	return p.probes.longestUnasked(all)
}
