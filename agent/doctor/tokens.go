package doctor

import (
	"context"
	"errors"
	"fmt"

	"regkeep/registry/consul"
	"regkeep/tokens"
	"regkeep/tokens/secret"
)

// obtainTokens sets the two tokens. The cleanup source and vault may be nil.
func (e *exam) obtainTokens(ctx context.Context, registration, cleanup tokens.Source, vault *tokens.Vault) {
	if vault == nil || e.checkVault(ctx, vault) {
		e.registration = e.obtain(ctx, "registration", registration)
		if e.cleanup = e.registration; cleanup != nil {
			e.cleanup = e.obtain(ctx, "cleanup", cleanup)
		}
	}
}

func (e *exam) checkVault(ctx context.Context, vault *tokens.Vault) bool {
	version, err := vault.Version(ctx)
	if err != nil {
		e.add(Failed, "vault", "Vault cannot be used: "+err.Error(), "check -vault-addr, and that Vault is up and unsealed")
		return false
	}
	e.add(OK, "vault", fmt.Sprintf("Vault %s answers at %s", version, e.settings.VaultAddr), "")
	return true
}

// verifier remembers its last answer, which tells an outage from a bad token.
type verifier struct {
	consul *consul.Client
	last   error
}

func (v *verifier) Verify(ctx context.Context, token secret.Token) error {
	v.last = v.consul.Verify(ctx, token)
	return v.last
}

func (e *exam) obtain(ctx context.Context, role string, source tokens.Source) *secret.Token {
	v := &verifier{consul: e.consul}
	token, release, err := tokens.Rehearse(ctx, source, v)
	switch {
	case err != nil && v.last != nil && !errors.Is(v.last, tokens.ErrDead):
		e.add(Failed, "consul-servers", err.Error(), reachServers)
		return nil
	case err != nil:
		e.add(Problem, role+"-token", err.Error(), "")
		return nil
	}
	e.releases = append(e.releases, func() {
		if err := release(context.WithoutCancel(ctx)); err != nil {
			e.add(Problem, "vault", err.Error(), "regkeep init policy-vault prints the policy")
		}
	})
	return &token
}
