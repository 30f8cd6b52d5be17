package tokens

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"regkeep/tokens/secret"
)

// login is the Vault token that leases are made with: their parent.
type login struct {
	Token plain              `json:"token,omitzero"` // stored only if it came from AppRole
	ID    secret.Fingerprint `json:"id"`
	Vault string             `json:"vault"`            // address, namespace and mount
	Role  secret.Fingerprint `json:"role_id,omitzero"` // of the AppRole
	Term  term               `json:"term"`

	// Inspectable says that it may look itself up, so that a refused lookup
	// proves its death. Old Vaults give no other sign.
	Inspectable bool `json:"inspectable,omitzero"`
}

func (v *Vault) appRole() bool { return v.how.RoleIDFile != "" }

func (v *Vault) identity() string {
	return fmt.Sprintf("%s %s %s", v.client.Address(), v.client.Namespace(), v.how.AppRoleMount)
}

// resume takes up the stored login, if this configuration could have made it.
func (v *Vault) resume() {
	l, ok := v.store.login()
	if !ok || l.Vault != v.identity() {
		return
	}
	if v.appRole() {
		role, err := secret.ReadFile(v.how.RoleIDFile)
		if !l.Token.IsZero() && (err != nil || role.Fingerprint() == l.Role) {
			v.login = &l
		}
	} else if token, err := v.givenToken(); err == nil && token.Fingerprint() == l.ID {
		l.Token = plain{token}
		v.login = &l
	}
}

func (v *Vault) setLogin(l *login) {
	v.login, v.renewals = l, retry{}
	v.troubles.clear("renew login")
	if l != nil && !v.appRole() {
		public := *l
		public.Token = plain{}
		l = &public
	}
	// Keepers hear of every new login; their next save reports and retries a failed write.
	_ = v.store.saveLogin(l)
}

// maintain is one step of Run.
func (v *Vault) maintain(ctx context.Context, a *alarm) {
	if v.filesChanged.Swap(false) {
		v.stale, v.logins = !v.appRole(), retry{}
	}
	if l := v.login; l != nil && l.Term.renewable() && a.due(l.Term.renewAt(), v.renewals.at) {
		v.renewLogin(ctx)
	}
	l := v.login
	if l == nil || v.stale || v.appRole() && !l.Term.Ends.IsZero() && a.reached(l.Term.replaceAt()) {
		v.logInIfDue(ctx, a)
	} else {
		v.troubles.clear("log in")
	}

	// Whoever writes a token file normally replaces the token before this point.
	if l = v.login; l != nil && !v.appRole() && l.Term.Final && !l.Term.Ends.IsZero() && a.reached(between(l.Term.Start, l.Term.Ends, 0.9)) {
		v.troubles.set("login ends", codeVault, fmt.Sprintf("the Vault token cannot be renewed past %s, and its Consul tokens die with it; %s",
			l.Term.Ends.UTC().Format(time.RFC3339), v.supplyAnother()))
	} else {
		v.troubles.clear("login ends")
	}
}

func (v *Vault) supplyAnother() string {
	if v.how.TokenFile != "" {
		return "put a new Vault token in " + v.how.TokenFile
	}
	return "restart with a new VAULT_TOKEN, or use a token file or AppRole"
}

// logInIfDue keeps the present login, if any, when it fails.
func (v *Vault) logInIfDue(ctx context.Context, a *alarm) {
	if !a.due(v.logins.at) {
		return
	}
	logIn := v.adoptToken
	if v.appRole() {
		logIn = v.logInAppRole
	}
	l, err := logIn(ctx)
	if err != nil {
		v.loginErr = err
		v.logins.failed(vaultPace())
		if ctx.Err() == nil {
			v.troubles.set("log in", codeVault, err.Error())
		}
		return
	}
	v.troubles.clear("log in")
	v.stale, v.logins = false, retry{at: time.Now().Add(lossGap(v.losses))}
	v.loginErr = errors.New("the Vault token died right after the login; check the token's TTL and number of uses")
	if l != v.login {
		if v.login != nil {
			v.losses = 0 // the last one lived until it was replaced
		}
		l.ID, l.Vault = l.Token.Fingerprint(), v.identity()
		v.setLogin(l)
		v.log.Info("logged in to Vault", "vault_token", string(l.ID), "ttl", l.Term.Grant.String())
	}
}

func (v *Vault) givenToken() (secret.Token, error) {
	if v.how.TokenFile == "" {
		if v.how.Token.IsZero() {
			return secret.Token{}, errors.New("no Vault login is configured; give a token file, AppRole files or VAULT_TOKEN")
		}
		return v.how.Token, nil
	}
	token, err := secret.ReadFile(v.how.TokenFile)
	if err != nil {
		return token, fmt.Errorf("cannot read the Vault token file: %w; put a Vault token there, readable by this user", err)
	}
	return token, nil
}

func (v *Vault) adoptToken(ctx context.Context) (*login, error) {
	token, err := v.givenToken()
	if err != nil {
		return nil, err
	}
	if v.login != nil && v.login.Token.Token == token {
		return v.login, nil
	}
	t, err := v.lookUp(ctx, token)
	// A token without the default policy works, though its lifetime is unknown.
	// It does not displace one that is known to be good.
	opaque := answered(err, http.StatusForbidden) && !invalidToken(err) && (v.login == nil || !v.login.Inspectable)
	if err != nil && !opaque {
		return nil, explain(err, "use the Vault token", v.supplyAnother())
	}
	return &login{Token: plain{token}, Term: t, Inspectable: err == nil}, nil
}

func (v *Vault) lookUp(ctx context.Context, token secret.Token) (term, error) {
	start := time.Now()
	reply, err := v.request(ctx, vaultRequest{token: token, path: "auth/token/lookup-self"})
	if err != nil {
		return term{}, err
	}
	renewable, _ := reply.Data["renewable"].(bool)
	ttl := reply.duration("ttl")
	if reply.Data["expire_time"] != nil {
		ttl = max(ttl, time.Millisecond) // in its last second the TTL reads 0, as for a token without end
	}
	t := newTerm(start, ttl, renewable)
	t.Grant = reply.duration("creation_ttl")
	return t, nil
}

// renewLoginIfDue takes the turn, and is for those who do not call Run.
func (v *Vault) renewLoginIfDue(ctx context.Context, a *alarm) {
	_ = v.locked(ctx, func() { // it fails only when ctx has ended
		if l := v.login; l != nil && l.Term.renewable() && a.due(l.Term.renewAt(), v.renewals.at) {
			v.renewLogin(ctx)
		}
	})
}

func (v *Vault) renewLogin(ctx context.Context) {
	l, start := *v.login, time.Now()
	reply, err := v.request(ctx, vaultRequest{token: l.Token.Token, path: "auth/token/renew-self", body: &vaultBody{}})
	var actual term
	if err == nil && reply.cached {
		// The cache renews the token itself, and repeats an old answer.
		actual, err = v.lookUp(ctx, l.Token.Token)
	}
	switch {
	case err == nil && !actual.Ends.IsZero():
		l.Term.observe(start, time.Until(actual.Ends))
		v.setLogin(&l)
	case err == nil && reply.Auth != nil:
		l.Term.extend(start, seconds(reply.Auth.LeaseDuration), reply.Auth.Renewable)
		v.setLogin(&l)
	case answered(err, http.StatusForbidden) && v.dropIfDead(ctx, err):
	case err == nil || answered(err, http.StatusBadRequest):
		l.Term.Final = true
		v.setLogin(&l)
	case ctx.Err() == nil:
		v.renewals.failed(vaultPace())
		v.troubles.set("renew login", codeVault,
			explain(err, "renew the Vault token", `give it the default policy, or update on "auth/token/renew-self"`).Error())
	}
}

func invalidToken(err error) bool { return answered(err, http.StatusForbidden, "invalid token") }

// dropIfDead tells a dead login from a weak policy: Vault answers 403 to both.
func (v *Vault) dropIfDead(ctx context.Context, refusal error) bool {
	dead := invalidToken(refusal)
	if !dead && v.login.Inspectable {
		_, err := v.lookUp(ctx, v.login.Token.Token)
		dead = answered(err, http.StatusForbidden)
	} else if !dead {
		dead = v.login.Term.over(time.Now())
	}
	if dead {
		v.log.Warn("the Vault token is dead, and its leases with it", "vault_token", string(v.login.ID))
		v.losses++
		if time.Since(v.login.Term.Start) > diedYoung {
			v.losses = 0
		}
		v.setLogin(nil)
	}
	return dead
}
