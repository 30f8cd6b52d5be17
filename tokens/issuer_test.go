package tokens

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"regkeep/tokens/internal/lease"
	"regkeep/tokens/secret"
)

// otherSource is a second kind of source with leases. They last an hour, cannot
// be renewed and have no parent.
type otherSource struct{ servers *servers }

func (otherSource) name() string                  { return "other" }
func (o otherSource) issuer() issuer              { return o }
func (otherSource) watch(context.Context, func()) {}

func (otherSource) Status() lease.IssuerStatus {
	return lease.IssuerStatus{Name: "Other", ProblemCode: "other"}
}

func (o otherSource) obtain(context.Context) (lease.Lease, error) {
	l := lease.Lease{Issuer: "Other", Term: lease.NewTerm(time.Now(), time.Hour, false, 0)}
	o.servers.with(func() {
		l.ID = fmt.Sprint("other-", len(o.servers.leases))
		l.Token = secret.New("SECRET-" + l.ID)
		o.servers.leases[l.ID] = newGrant(l.Token.Reveal(), time.Hour, time.Hour)
	})
	return l, nil
}

func (otherSource) Renew(_ context.Context, l lease.Lease) (lease.Term, error) { return l.Term, nil }

func (o otherSource) Revoke(_ context.Context, l lease.Lease) error {
	if l.Issuer != "Other" {
		return errors.New("this lease is not mine")
	}
	o.servers.kill(l.Token)
	return nil
}

func TestAnotherIssuerTakesOverFromVault(t *testing.T) {
	rigged(t, func(r *rig) {
		r.start()
		fromVault := r.State().Current
		r.opts.Source, r.opts.Vault = otherSource{r.servers}, r.newVault(nil)
		r.start()
		first := r.State().Current
		r.live(40*time.Minute, time.Minute)
		r.wantAlive(fromVault, false, "Vault's lease")
		r.wantAlive(first, false, "the other issuer's first lease")
		r.wantCount("revocations at Vault", &r.revocations, 1, 1)
		r.wantProblems()
	})
}

func TestALeaseIsNotSentToAnotherIssuer(t *testing.T) {
	rigged(t, func(r *rig) {
		r.opts.Source = otherSource{r.servers}
		r.start()
		r.opts.Source = nil
		r.start()
		r.live(5*time.Minute, time.Minute)
		r.wantCount("revocations at Vault", &r.revocations, 0, 0)
		if r.logged("Other is no longer the source") == 0 {
			r.t.Fatal("the lease was not dropped")
		}
	})
}

func TestRehearseWithAnotherIssuer(t *testing.T) {
	rigged(t, func(r *rig) {
		token, release, err := Rehearse(r.t.Context(), otherSource{r.servers}, r.Verify)
		must(r.t, err)
		r.wantAlive(token, true, "borrowed")
		must(r.t, release(r.t.Context()))
		r.wantAlive(token, false, "released")
	})
}
