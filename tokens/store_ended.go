package tokens

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"regkeep/tokens/internal/privatefile"
	"regkeep/tokens/internal/timing"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

const (
	// The store remembers maxEnded tokens, or endedPerRole for each name and service if that is more.
	// Beyond those it keeps the ones that Consul was not seen to have dropped, up to mostEnded in all.
	maxEnded     = 32
	endedPerRole = 2
	mostEnded    = 20000
	// askEndedEvery is the least time between routine rounds; jitter adds up to a quarter.
	askEndedEvery = 40 * time.Second
	// roundGap lets the tokens that end together share a round.
	roundGap = 500 * time.Millisecond
	// expiryLag is how long an issuer may take to delete the token of an expired lease.
	expiryLag = time.Minute
	// revocationLag is how long a revocation may take to reach this datacenter's servers.
	revocationLag = 3 * time.Second
)

// endedToken is a token whose lease is over. Restoring a Consul snapshot can
// bring it back, and restoring one of Vault's leaves it alive, with no lease and no expiry.
// The token is kept because
// regkeep can ask Consul about it only by presenting it.
type endedToken struct {
	Token privatefile.Token `json:"token"`
	Gone  time.Time         `json:"gone"` // from when Consul should not know it
	// Accessor is set while Consul knows it all the same.
	Accessor string `json:"accessor,omitzero"`
	// Unchecked is set until Consul has been asked about it. So that the answer causes no write
	// by itself, it is noted in asked until the next token ends.
	Unchecked bool `json:"unchecked,omitzero"`
	asked     bool
}

func (e endedToken) revived() bool { return e.Accessor != "" }

func (e endedToken) unasked() bool { return e.Unchecked && !e.asked }

// mayLinger reports whether the issuer may be yet to delete the token. A time further ahead than
// expiryLag is from before a step of the clock.
func (e endedToken) mayLinger(lag time.Duration) bool {
	left := time.Until(e.Gone)
	return left > -lag && left <= expiryLag
}

func (e endedToken) problem() problem.Problem {
	return problem.Problem{Code: problem.TokenRevived, Message: fmt.Sprintf("the token %s works although its lease is over, as after the restore of a snapshot of Consul or Vault, and nothing will end it; delete it: consul acl token delete -id %s",
		e.Token.Fingerprint(), e.Accessor)}
}

// leaseEnded remembers a token of a role. It leaves the write to the keeper's next save.
func (s *Store) leaseEnded(role string, token secret.Token, gone time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	list := slices.DeleteFunc(s.data.Ended, func(e endedToken) bool { return e.Token.Token == token })
	for i, e := range list {
		list[i].Unchecked = e.unasked()
	}
	surplus := len(list) + 1 - max(maxEnded, endedPerRole*len(s.data.Roles))
	list = slices.DeleteFunc(list, func(e endedToken) bool {
		forget := surplus > 0 && !e.Unchecked && !e.revived()
		if forget {
			surplus--
		}
		return forget
	})
	if len(list) >= mostEnded {
		s.log.Warn("too many ended tokens may be alive, so the oldest is forgotten",
			"token", string(list[0].Token.Fingerprint()), "accessor", list[0].Accessor)
		list = list[1:]
	}
	ended := endedToken{Token: privatefile.Token{Token: token}, Gone: gone, Unchecked: true}
	s.data.Ended, s.justEnded[role] = append(list, ended), append(s.justEnded[role], ended)
	s.suspected.Notify()
}

// suspectRestore has every ended token asked about. A snapshot that is older
// than a current token makes that token vanish.
func (s *Store) suspectRestore() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.data.AskAllEnded = len(s.data.Ended) > 0
	s.suspected.Notify()
}

func (s *Store) ended() (list []endedToken, askAll bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.data.Ended), s.data.AskAllEnded
}

// Revived returns a problem for each token that WatchEnded has found alive.
func (s *Store) Revived() []problem.Problem {
	s.mu.Lock()
	defer s.mu.Unlock()
	var problems []problem.Problem
	for _, e := range s.data.Ended {
		if e.revived() {
			problems = append(problems, e.problem())
		}
	}
	return problems
}

// FindRevived asks about every ended token of the daemon that owns stateDir, if
// this user may read its leases. It writes nothing.
func FindRevived(ctx context.Context, stateDir string, consul Inspector) ([]problem.Problem, error) {
	s := peekStore(stateDir)
	s.suspectRestore()
	err := s.askEnded(ctx, consul, 0)
	return s.Revived(), err
}

// WatchEnded looks for revoked tokens that work again, until ctx ends. Revived
// returns what it finds. At rest it makes one request a round and writes nothing.
func (s *Store) WatchEnded(ctx context.Context, consul Inspector) {
	var soon timing.Retry
	for {
		began := time.Now()
		err := s.askEnded(ctx, consul, revocationLag)
		next := timing.NextWake{At: time.Now().Add(askEndedEvery + rand.N(askEndedEvery/4))}
		if err != nil || len(s.Revived()) > 0 {
			soon.Failed(timing.SlowPace())
			next.At = wait.Earliest(next.At, soon.At)
		} else {
			soon = timing.Retry{}
		}
		list, _ := s.ended()
		for _, e := range list {
			if due := e.Gone.Add(revocationLag); e.unasked() && due.After(began) {
				next.At = wait.Earliest(next.At, due.Add(time.Second)) // those of one second share a round
			}
		}
		if !wait.Sleep(ctx, roundGap) || !next.Sleep(ctx, s.suspected) {
			return
		}
	}
}

// askEnded asks about the tokens known to be alive, those not yet asked about, and the last that
// ended: a Consul snapshot that holds an earlier one holds that one too, or else lacks
// a current token. On either sign it asks about all. It leaves out those that ended less than lag ago.
func (s *Store) askEnded(ctx context.Context, consul Inspector, lag time.Duration) error {
	list, askAll := s.ended()
	list = slices.DeleteFunc(list, func(e endedToken) bool { return e.mayLinger(lag) })
	slices.Reverse(list)
	for i, e := range list {
		if i > 0 && !askAll && !e.revived() && !e.unasked() {
			continue
		}
		askCtx, cancel := context.WithTimeout(ctx, verifyTimeout)
		accessor, err := consul.Accessor(askCtx, e.Token.Token)
		cancel()
		if err != nil {
			return err
		}
		askAll = askAll || accessor != e.Accessor && accessor != ""
		s.noteAnswer(e.Token.Token, accessor, askAll)
	}
	if !askAll {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.data.AskAllEnded = false
	_ = s.write() // Mend reports and retries a failed write
	return nil
}

// endedIndex needs mu.
func (s *Store) endedIndex(token secret.Token) int {
	return slices.IndexFunc(s.data.Ended, func(e endedToken) bool { return e.Token.Token == token })
}

func (s *Store) noteAnswer(token secret.Token, accessor string, askAll bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	i := s.endedIndex(token)
	if i < 0 {
		return
	}
	e := &s.data.Ended[i]
	e.asked = true
	if e.Accessor != accessor {
		e.Accessor, s.data.AskAllEnded = accessor, s.data.AskAllEnded || askAll
		_ = s.write() // Mend reports and retries a failed write
	}
}
