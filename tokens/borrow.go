package tokens

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"regkeep/tokens/internal/timing"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// Verify is Inspector.Lifetime without the times, which a loan has no use for.
type Verify func(context.Context, secret.Token) error

// Borrow obtains a token for a command that runs once, and waits until the
// Consul servers know it. A lease is renewed until release, which revokes it,
// and with the last one a login that was made for it and that no Store keeps.
// Release is idempotent and never nil; give it a context that has not ended. An
// unknown token gives an error that wraps secret.ErrDead.
func Borrow(ctx context.Context, source Source, verify Verify) (token secret.Token, release func(context.Context) error, err error) {
	return borrow(ctx, source, verify, false)
}

// Rehearse is Borrow with one renewal at the start, so that a lease goes through all
// that a Keeper would do with it. Release reports a renewal that failed.
func Rehearse(ctx context.Context, source Source, verify Verify) (token secret.Token, release func(context.Context) error, err error) {
	return borrow(ctx, source, verify, true)
}

func borrow(ctx context.Context, source Source, verify Verify, renewFirst bool) (secret.Token, func(context.Context) error, error) {
	nothing := func(context.Context) error { return nil }
	from := source.issuer()
	if err := parentOf(from).BeginLoan(ctx); err != nil {
		return secret.Token{}, nothing, err
	}
	rec, err := obtainRecord(ctx, source)
	if err == nil && !rec.Token.IsZero() {
		err = awaitKnown(ctx, verify, rec)
	}
	switch {
	case err != nil && from != nil:
		return secret.Token{}, nothing, errors.Join(err, endLoan(context.WithoutCancel(ctx), from, rec))
	case err != nil:
		return secret.Token{}, nothing, err
	case from == nil:
		return rec.Token.Token, nothing, nil
	}

	var releaseErr error
	if renewFirst {
		releaseErr = rec.renew(ctx, from)
	}
	renewing, stop := context.WithCancel(context.WithoutCancel(ctx))
	var renewer sync.WaitGroup
	renewer.Go(func() { keepAlive(renewing, from, rec) })
	var once sync.Once
	return rec.Token.Token, func(ctx context.Context) error {
		once.Do(func() {
			stop()
			renewer.Wait()
			releaseErr = errors.Join(releaseErr, endLoan(ctx, from, rec))
		})
		return releaseErr
	}, nil
}

// awaitKnown asks the servers about a new token until they know it, or its time is up.
func awaitKnown(ctx context.Context, verify Verify, rec *tokenRecord) error {
	var tries timing.Retry
	for {
		asking, cancel := context.WithTimeout(ctx, verifyTimeout)
		err := verify(asking, rec.Token.Token)
		cancel()
		if err == nil {
			return nil
		}
		// Someone is waiting for this command, so only a denial gets the longer wait.
		giveUp := rec.Term.Start.Add(fileKnownWithin)
		if errors.Is(err, secret.ErrDead) {
			giveUp = knownBy(rec)
		}
		tries.Failed(timing.ConsulPace())
		if time.Now().Before(giveUp) && wait.Sleep(ctx, time.Until(tries.At)) {
			continue
		}
		if errors.Is(err, secret.ErrDead) {
			return fmt.Errorf("%w %s from %s; %s", secret.ErrDead, rec.fingerprint(), rec.Source, supplyValid)
		}
		return fmt.Errorf("cannot ask Consul about the token from %s: %w", rec.Source, err)
	}
}

// keepAlive renews a borrowed lease and its parent for as long as that helps.
func keepAlive(ctx context.Context, from issuer, rec *tokenRecord) {
	for {
		var next timing.NextWake
		parentOf(from).RenewLoginIfDue(ctx, &next)
		if rec.Term.Renewable() && next.Due(rec.Term.RenewAt(), rec.renewal.At) {
			_ = rec.renew(ctx, from) // it is retried; if the lease ends, the command's requests fail
		}
		if !next.Sleep(ctx, nil) {
			return
		}
	}
}

// endLoan revokes the lease; rec is nil if nothing was minted.
func endLoan(ctx context.Context, from issuer, rec *tokenRecord) error {
	defer parentOf(from).EndLoan(ctx)
	if rec == nil {
		return nil
	}
	return from.Revoke(ctx, rec.lease())
}
