package vault

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"path"
	"time"

	"regkeep/tokens/internal/lease"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// mintsAtOnce leaves connections for renewals, and bounds what one node asks of a slow Vault.
const mintsAtOnce = 32

// Mint gets a new Consul token from a path such as consul/creds/web. Once the request is
// sent, Mint waits for the answer even if ctx ends.
func (s *Session) Mint(ctx context.Context, credsPath string) (minted lease.Lease, err error) {
	if err := s.mintPlaces.Acquire(ctx, 1); err != nil {
		return lease.Lease{}, err
	}
	defer s.mintPlaces.Release(1)
	// A login that is under way is waited for, since a lease of the old one would be replaced at once.
	first, err := s.loginAfter(ctx, login{}, nil)
	if err != nil {
		return lease.Lease{}, err
	}
	err = s.withThisLogin(ctx, first, func(l login) (err error) {
		minted, err = s.mint(ctx, l, credsPath)
		return err
	})
	return minted, err
}

func (s *Session) mint(ctx context.Context, l login, credsPath string) (lease.Lease, error) {
	start := time.Now()
	answer, err := s.client.do(ctx, request{token: l.Token.Token, path: credsPath, makes: true, stall: &s.mintStall})
	if err != nil {
		return lease.Lease{}, explainEngine(err, credsPath, "get a token from "+credsPath,
			fmt.Sprintf("check that the role exists and that the Vault policy grants read on %q; a login keeps the list of policies that it was made with", credsPath))
	}
	text, _ := answer.Data["token"].(string)
	token, err := secret.Parse(text)
	if answer.cached || s.config.Store.Holds(token) || s.daemonHolds(token) {
		return lease.Lease{}, repeatedAnswer(credsPath) // and not revoked, since someone uses it
	}
	if err != nil || answer.LeaseID == "" {
		if answer.LeaseID != "" {
			// Another engine's credential is of no use. If this fails it expires.
			_, _ = s.leaseRequest(context.WithoutCancel(ctx), l, &s.revocation, answer.LeaseID)
		}
		return lease.Lease{}, fmt.Errorf("%s gave no leased Consul token; name a role of Vault's Consul secrets engine, such as consul/creds/web", credsPath)
	}
	// Vault starts the lease when Consul has answered, which may be long after the request.
	start = wait.Latest(start, time.Now().Add(-time.Second))
	return lease.Lease{
		Token: token, ID: answer.LeaseID, Parent: l.ID, ParentEnds: l.Term.Ends,
		Term: lease.NewTerm(start, seconds(answer.LeaseDuration), answer.Renewable, rand.Float64()),
	}, nil
}

func repeatedAnswer(path string) error {
	return fmt.Errorf("%s gave a token that it had given before, so it is not used; a cache is answering, so give -vault-addr an address of Vault without one", path)
}

// Renew returns the lease's new term. That the lease has ended, or cannot be
// extended, shows in the term and is no error.
func (s *Session) Renew(ctx context.Context, old lease.Lease) (term lease.Term, err error) {
	err = s.withLogin(ctx, func(l login) (err error) {
		term, err = s.renewLease(ctx, l, old.ID, old.Term)
		return err
	})
	return term, err
}

func (s *Session) renewLease(ctx context.Context, l login, id string, term lease.Term) (lease.Term, error) {
	start := time.Now()
	answer, err := s.leaseRequest(ctx, l, &s.renewal, id)
	switch {
	case err == nil && answer.LeaseID == "":
		return term, fmt.Errorf("cannot renew a lease of %s: the answer names no lease; check that %s is Vault", path.Dir(id), s.client.api.Address())
	case err == nil && answer.cached:
		return s.lookUpLease(ctx, l, id, term)
	case err == nil:
		return term.Extended(start, seconds(answer.LeaseDuration), answer.Renewable), nil
	case leaseGone(err):
		return term.Extended(start, 0, false), nil
	case answered(err, http.StatusBadRequest, "not renewable", "past the max TTL"):
		term.Final = true
		return term, nil
	}
	return term, err
}

// lookUpLease follows a renewal that a cache answered. The cache renews the lease
// itself, and repeats a TTL that may no longer be true.
func (s *Session) lookUpLease(ctx context.Context, l login, id string, term lease.Term) (lease.Term, error) {
	start := time.Now()
	answer, err := s.client.do(ctx, request{token: l.Token.Token, path: "sys/leases/lookup", body: leaseBody{id}})
	switch {
	case err == nil:
		return term.Observed(start, answer.duration("ttl")), nil
	case leaseGone(err):
		return term.Extended(start, 0, false), nil
	case answered(err, http.StatusForbidden):
		term.Final = true // the end that is known is safe to go by
		return term, nil
	}
	return term, explain(err, "look up a lease of "+path.Dir(id), `check that the Vault policy grants update on "sys/leases/lookup"`)
}

// Revoke is idempotent: a lease or a token that is already gone is no error.
func (s *Session) Revoke(ctx context.Context, old lease.Lease) error {
	return s.withLogin(ctx, func(l login) error {
		_, err := s.leaseRequest(ctx, l, &s.revocation, old.ID)
		if leaseGone(err) || tokenGone(err) {
			return nil
		}
		return err
	})
}

func leaseGone(err error) bool {
	return answered(err, http.StatusBadRequest, "lease not found", "lease expired", "invalid lease")
}

// tokenGone recognises Vault's failure to revoke a token that someone has deleted
// in Consul. No retry helps, and there is nothing left to revoke.
func tokenGone(err error) bool {
	return answered(err, http.StatusBadRequest, "Cannot find token to delete")
}
