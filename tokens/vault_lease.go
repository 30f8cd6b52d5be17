package tokens

import (
	"context"
	"fmt"
	"net/http"
	"path"
	"slices"
	"strings"
	"time"

	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// mintGrace is how long a mint may outlast its context, so that stopping does
// not abandon a lease that Vault has already made.
const mintGrace = 500 * time.Millisecond

// Creds returns a source that mints tokens at a path such as consul/creds/web.
func (v *Vault) Creds(path string) Source { return credsSource{v, strings.Trim(path, "/")} }

type credsSource struct {
	v    *Vault
	path string
}

func (c credsSource) name() string                              { return "vault " + c.path }
func (c credsSource) vault() *Vault                             { return c.v }
func (c credsSource) watch(ctx context.Context, changed func()) { c.v.subscribe(ctx, changed) }

func (c credsSource) obtain(ctx context.Context) (*held, error) {
	var h *held
	err := c.v.withLogin(ctx, func(l login) error {
		if err := ctx.Err(); err != nil {
			return err
		}
		lingering, cancel := wait.Outlive(ctx, mintGrace)
		defer cancel()

		start := time.Now()
		reply, err := c.v.request(lingering, vaultRequest{token: l.Token.Token, path: c.path, unique: true})
		if err != nil {
			return explainEngine(err, c.path, "get a token from "+c.path, fmt.Sprintf("check that the role exists and that the Vault policy grants read on %q", c.path))
		}
		text, _ := reply.Data["token"].(string)
		token, err := secret.Parse(text)
		if reply.cached || slices.Contains(c.v.store.Tokens(), token) || c.v.daemonHolds(token) {
			return repeatedAnswer(c.path) // and not revoked, since someone uses it
		}
		if err != nil || reply.LeaseID == "" {
			if reply.LeaseID != "" {
				// Another engine's credential is of no use. If this fails it expires.
				_, _ = c.v.leaseRequest(lingering, l, "revoke", reply.LeaseID)
			}
			return fmt.Errorf("%s gave no leased Consul token; name a role of Vault's Consul secrets engine, such as consul/creds/web", c.path)
		}
		h = &held{
			Token: plain{token}, Source: c.name(), Lease: reply.LeaseID,
			Term:   newTerm(start, seconds(reply.LeaseDuration), reply.Renewable),
			Parent: l.ID, ParentEnds: l.Term.Ends,
		}
		return nil
	})
	return h, err
}

func repeatedAnswer(path string) error {
	return fmt.Errorf("%s gave a token that it had given before, so it is not used; a cache is answering, so give -vault-addr an address of Vault without one", path)
}

// leaseRequest renews or revokes. A policy may grant the form with a lease_id
// parameter or the one with the lease in the path, so both are tried.
func (v *Vault) leaseRequest(ctx context.Context, l login, verb, lease string) (vaultReply, error) {
	endpoint := "sys/leases/" + verb
	reply, err := v.request(ctx, vaultRequest{token: l.Token.Token, path: endpoint, body: &vaultBody{LeaseID: lease}})
	if answered(err, http.StatusForbidden) {
		reply, err = v.request(ctx, vaultRequest{token: l.Token.Token, path: endpoint + "/" + lease, body: &vaultBody{}})
	}
	return reply, explainEngine(err, lease, verb+" a lease of "+path.Dir(lease), fmt.Sprintf("check that the Vault policy grants update on %q for these leases", endpoint))
}

func leaseGone(err error) bool {
	return answered(err, http.StatusBadRequest, "lease not found", "lease expired", "invalid lease")
}

// renew updates the lease's term. That the lease has ended, or cannot be
// extended, is an answer and not an error.
func (v *Vault) renew(ctx context.Context, h *held) error {
	return v.withLogin(ctx, func(l login) error {
		start := time.Now()
		reply, err := v.leaseRequest(ctx, l, "renew", h.Lease)
		switch {
		case err == nil && reply.LeaseID == "":
			return fmt.Errorf("cannot renew a lease of %s: the answer names no lease; check that %s is Vault", path.Dir(h.Lease), v.client.Address())
		case err == nil && reply.cached:
			return v.lookUpLease(ctx, l, h)
		case err == nil:
			h.Term.extend(start, seconds(reply.LeaseDuration), reply.Renewable)
		case leaseGone(err):
			h.Term.extend(start, 0, false)
		case answered(err, http.StatusBadRequest, "not renewable", "past the max TTL"):
			h.Term.Final = true
		default:
			return err
		}
		return nil
	})
}

// lookUpLease follows a renewal that a cache answered. The cache renews the lease
// itself, and repeats a TTL that may no longer be true.
func (v *Vault) lookUpLease(ctx context.Context, l login, h *held) error {
	start := time.Now()
	reply, err := v.request(ctx, vaultRequest{token: l.Token.Token, path: "sys/leases/lookup", body: &vaultBody{LeaseID: h.Lease}})
	switch {
	case err == nil:
		h.Term.observe(start, reply.duration("ttl"))
	case leaseGone(err):
		h.Term.extend(start, 0, false)
	case answered(err, http.StatusForbidden):
		h.Term.Final = true // the end that is known is safe to go by
	default:
		return explain(err, "look up a lease of "+path.Dir(h.Lease), `check that the Vault policy grants update on "sys/leases/lookup"`)
	}
	return nil
}

// tokenGone recognises Vault's failure to revoke a token that someone has deleted
// in Consul. No retry helps, and there is nothing left to revoke.
func tokenGone(err error) bool {
	return answered(err, http.StatusBadRequest, "Cannot find token to delete")
}

// revoke is idempotent: a lease or a token that is already gone is no error.
func (v *Vault) revoke(ctx context.Context, lease string) error {
	return v.withLogin(ctx, func(l login) error {
		if _, err := v.leaseRequest(ctx, l, "revoke", lease); !leaseGone(err) && !tokenGone(err) {
			return err
		}
		return nil
	})
}
