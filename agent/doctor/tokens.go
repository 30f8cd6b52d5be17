package doctor

import (
	"context"
	"errors"
	"fmt"
	"time"

	"regkeep/agent/config"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens"
	"regkeep/tokens/secret"
)

const loginCheck = "consul-login"

// obtainTokens gets one token of each name.
func (e *checker) obtainTokens(ctx context.Context, sources tokens.Issuers) {
	e.checkRevived(ctx)
	if sources.Vault != nil && !e.checkVault(ctx, sources.Vault) {
		return
	}
	for _, t := range e.settings.Tokens() {
		if !t.PerService() {
			e.tokens[t.Name] = e.obtain(ctx, t, t.Source(t.Name, sources))
		}
	}
	e.checkSharedLogin(ctx, sources.Vault)
}

func (e *checker) checkSharedLogin(ctx context.Context, vault *tokens.Vault) {
	e.sharesLogin = vault != nil && vault.SharesLogin(ctx)
	if e.sharesLogin {
		e.add(Unknown, notChecked, "the secret ID was not tried, since it may be good for one use only; "+
			"the daemon's Vault login is used", "if it has uses to spare, add -spend-credential")
	}
}

// tokenCheck is the code of the findings on one token. An operator's names are no part of a code.
func tokenCheck(role string) string {
	if role == registry.RegistrationRole || role == registry.CleanupRole {
		return role + "-token"
	}
	return "named-token"
}

// checkRevived needs the daemon's state directory, and finds nothing without it.
func (e *checker) checkRevived(ctx context.Context) {
	problems, err := tokens.FindRevived(ctx, e.settings.StateDir, e.consul)
	for _, problem := range problems {
		e.add(Problem, string(problem.Code), problem.Message, "")
	}
	if err != nil {
		e.serversFailed(fmt.Errorf("cannot ask whether revoked tokens work again: %w", err))
	}
}

// remedied is an error that knows the next step.
type remedied interface {
	error
	Remedy() string
}

func (e *checker) checkVault(ctx context.Context, vault *tokens.Vault) bool {
	version, err := vault.Version(ctx)
	if err != nil {
		remedy := ""
		if known, ok := errors.AsType[remedied](err); ok {
			remedy = known.Remedy()
		}
		e.add(Failed, "vault", "Vault cannot be used: "+err.Error(), remedy)
		return false
	}
	e.add(OK, "vault", fmt.Sprintf("Vault %s answers at %s", version, e.settings.Vault.Addr), "")
	return true
}

// verifier remembers its last answer, which tells an outage from a bad token.
type verifier struct {
	consul *consul.Client
	last   error
	life   secret.Lifetime
}

func (v *verifier) Verify(ctx context.Context, token secret.Token) error {
	v.life, v.last = v.consul.Lifetime(ctx, token)
	return v.last
}

func (e *checker) obtain(ctx context.Context, t config.Token, source tokens.Source) *secret.Token {
	role, v := t.Name, &verifier{consul: e.consul}
	token, release, err := tokens.Rehearse(ctx, source, v.Verify)
	switch {
	case err != nil && v.last != nil && !errors.Is(v.last, secret.ErrDead):
		e.serversFailed(err)
		return nil
	case err != nil:
		e.notObtained(role, err)
		return nil
	}
	e.releaseLater(ctx, t, release)
	if t.Issued(tokens.ByConsul) {
		e.checkLogin(t, v.life)
	} else {
		e.checkExpiry(role, v.life)
	}
	e.checkAccepted(ctx, role, token)
	return &token
}

// notObtained reports why a source gave no token.
func (e *checker) notObtained(role string, err error) {
	if errors.Is(err, tokens.ErrNotSpent) {
		e.addFor(role, Unknown, notChecked, "the "+role+" token, and all that needs it, was not checked: "+err.Error(),
			"start the daemon, and run doctor as its user and with its -state-dir")
		return
	}
	e.addFor(role, Problem, tokenCheck(role), "the "+role+" token: "+err.Error(), "")
}

// releaseLater has a token ended when all checks are done.
func (e *checker) releaseLater(ctx context.Context, t config.Token, release func(context.Context) error) {
	e.releases = append(e.releases, func() {
		switch err := release(context.WithoutCancel(ctx)); {
		case err == nil:
		case t.Issued(tokens.ByConsul):
			e.addFor(t.Name, Problem, loginCheck, err.Error(), "")
		default:
			e.addFor(t.Name, Problem, "vault", err.Error(), "regkeep init policy-vault prints the policy")
		}
	})
}

func (e *checker) checkLogin(t config.Token, life secret.Lifetime) {
	method := fmt.Sprintf("the auth method %q gives the %s token", t.Args[0], t.Name)
	const remedy = "give the auth method a MaxTokenTTL, which Consul has from 1.8"
	switch {
	case !life.Expires.IsZero():
		e.addFor(t.Name, OK, loginCheck, fmt.Sprintf("%s for %s at a time", method, life.Expires.Sub(life.Created).Round(time.Second)), "")
	case t.RotateEvery == 0:
		e.addFor(t.Name, Warning, loginCheck, method+" without an expiry, and nothing replaces it", remedy+", or set rotate_every")
	default:
		e.addFor(t.Name, Warning, loginCheck, method+" without an expiry, so one that is not logged out, as on a lost node, lives for ever", remedy)
	}
}

func (e *checker) checkExpiry(role string, life secret.Lifetime) {
	if life.Expires.IsZero() {
		return
	}
	level := Problem
	if time.Now().Before(life.WarnAt()) {
		level = Warning
	}
	e.addFor(role, level, "token-expiring", fmt.Sprintf("the %s token expires at %s", role, life.Expires.UTC().Format(time.RFC3339)),
		"Consul never extends a token, so supply a new one before then")
}

func (e *checker) checkAccepted(ctx context.Context, role string, token secret.Token) {
	if errors.Is(e.consul.Accepts(ctx, token), secret.ErrDead) {
		e.addFor(role, Problem, tokenCheck(role), "the Consul servers know the "+role+" token, but the local agent does not accept it yet",
			"wait 30 s: an agent that saw a token before it existed refuses it for that long")
	}
}
