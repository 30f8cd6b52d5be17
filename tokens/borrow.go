package tokens

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"regkeep/tokens/secret"
)

// Borrow obtains a token for a command that runs once, and waits until the
// Consul servers know it. A lease is renewed until release, which revokes it,
// and with the last one an AppRole login that no Store keeps. Release is
// idempotent and never nil; give it a context that has not ended. An unknown
// token gives an error that wraps ErrDead. Borrow needs no Vault.Run.
func Borrow(ctx context.Context, source Source, verifier Verifier) (token secret.Token, release func(context.Context) error, err error) {
	return borrow(ctx, source, verifier, false)
}

// Rehearse is Borrow with one renewal thrown in, so that a lease goes through all
// that a Keeper would do with it. Release reports a renewal that failed.
func Rehearse(ctx context.Context, source Source, verifier Verifier) (token secret.Token, release func(context.Context) error, err error) {
	return borrow(ctx, source, verifier, true)
}

func borrow(ctx context.Context, source Source, verifier Verifier, renew bool) (token secret.Token, release func(context.Context) error, err error) {
	nothing := func(context.Context) error { return nil }
	v := source.vault()
	if v != nil {
		if err := v.locked(ctx, func() { v.borrowers++ }); err != nil {
			return secret.Token{}, nothing, err
		}
	}
	h, err := source.obtain(ctx)
	if err == nil && !h.Token.IsZero() {
		err = awaitKnown(ctx, verifier, h)
	}
	switch {
	case err != nil && v != nil:
		return secret.Token{}, nothing, errors.Join(err, v.giveBack(context.WithoutCancel(ctx), h))
	case err != nil:
		return secret.Token{}, nothing, err
	case v == nil:
		return h.Token.Token, nothing, nil
	}

	var released error
	if renew {
		released = v.renew(ctx, h)
	}
	renewing, stop := context.WithCancel(context.WithoutCancel(ctx))
	var renewer sync.WaitGroup
	renewer.Go(func() { v.keepAlive(renewing, h) })
	var once sync.Once
	return h.Token.Token, func(ctx context.Context) error {
		once.Do(func() {
			stop()
			renewer.Wait()
			released = errors.Join(released, v.giveBack(ctx, h))
		})
		return released
	}, nil
}

func awaitKnown(ctx context.Context, verifier Verifier, h *held) error {
	for tries := (retry{}); ; {
		err := verify(ctx, verifier, h.Token.Token)
		if err == nil {
			return nil
		}
		// Only a denial is worth the whole wait: someone is watching this command.
		giveUp := h.Term.Start.Add(fileSettles)
		if errors.Is(err, ErrDead) {
			giveUp = settles(h)
		}
		tries.failed(consulPace())
		if a := (alarm{tries.at}); time.Now().Before(giveUp) && a.sleep(ctx, nil) {
			continue
		}
		if errors.Is(err, ErrDead) {
			return fmt.Errorf("%w %s from %s; %s", ErrDead, h.fingerprint(), h.Source, supplyValid)
		}
		return fmt.Errorf("cannot verify the token from %s: %w", h.Source, err)
	}
}

// keepAlive renews a borrowed lease and its parent for as long as that helps.
func (v *Vault) keepAlive(ctx context.Context, h *held) {
	for {
		var a alarm
		v.renewLoginIfDue(ctx, &a)
		if h.Term.renewable() && a.due(h.Term.renewAt(), h.renewal.at) && v.renew(ctx, h) != nil {
			h.renewal.failed(vaultPace())
		}
		if !a.sleep(ctx, nil) {
			return
		}
	}
}

// giveBack ends one loan; h is nil if nothing was minted.
func (v *Vault) giveBack(ctx context.Context, h *held) (err error) {
	if h != nil {
		err = v.revoke(ctx, h.Lease)
	}
	_ = v.locked(ctx, func() {
		if v.borrowers--; v.borrowers == 0 && v.appRole() && v.store.path == "" && v.login != nil {
			// A login that cannot be revoked expires, and nobody else has it.
			_, _ = v.request(ctx, vaultRequest{token: v.login.Token.Token, path: "auth/token/revoke-self", body: &vaultBody{}})
			v.setLogin(nil)
			v.logins = retry{}
		}
	})
	return err
}
