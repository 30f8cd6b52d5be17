package tokens

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

func (v *Vault) logInAppRole(ctx context.Context) (*login, error) {
	if v.renewOnly {
		return nil, errors.New("no new Vault login is made until the Consul agent has confirmed whose state this is")
	}
	role, err := secret.ReadFile(v.how.RoleIDFile)
	if err != nil {
		return nil, fmt.Errorf("cannot read the role ID file: %w; put the AppRole's role ID there, readable by this user", err)
	}
	id, err := secret.ReadFile(v.how.SecretIDFile)
	if err != nil {
		return nil, fmt.Errorf("cannot read the secret ID file: %w; put a secret ID there, readable by this user", err)
	}
	// Each new wrapping token would count as one more failed login.
	if strings.HasPrefix(id.Reveal(), "hvs.") {
		return nil, fmt.Errorf("%s holds a Vault token, such as a wrapped secret ID, so it is not sent; put a valid secret ID there, which vault unwrap gives", v.how.SecretIDFile)
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	start := time.Now()
	token, reply, err := v.sendAppRole(ctx, role, id)
	if err != nil {
		return nil, err
	}
	_, err = v.lookUp(ctx, token)
	return &login{
		Token: plain{token}, Role: role.Fingerprint(), Inspectable: !answered(err, http.StatusForbidden),
		Term: newTerm(start, seconds(reply.Auth.LeaseDuration), reply.Auth.Renewable),
	}, nil
}

// sendAppRole does not send what Vault has refused before: see refusals.
func (v *Vault) sendAppRole(ctx context.Context, role, id secret.Token) (secret.Token, vaultReply, error) {
	fail := func(err error) (secret.Token, vaultReply, error) { return secret.Token{}, vaultReply{}, err }
	path := "auth/" + v.how.AppRoleMount + "/login"
	attempt := secret.New(v.identity() + " " + role.Reveal() + " " + id.Reveal()).Fingerprint()
	if until, _ := v.refusals.find(attempt); time.Now().Before(until) {
		return fail(fmt.Errorf("cannot log in at %s: Vault has refused this role ID and secret ID; %s", path, v.afterRefusal(attempt)))
	}

	// A refusal has to be recorded, and a secret ID may be good for one use only.
	lingering, cancel := wait.Outlive(ctx, mintGrace)
	defer cancel()
	reply, err := v.request(lingering, vaultRequest{path: path, body: &vaultBody{RoleID: plain{role}, SecretID: plain{id}}, unique: true})
	switch {
	case answered(err, http.StatusForbidden):
		// Vault does not count this one, and has not looked at the secret ID.
		return fail(explain(err, "log in at "+path, "the role is probably locked out after failed logins, which may be another node's: "+
			"see vault read sys/locked-users, and unlock it or wait; if it is not listed, check -vault-approle-mount and -vault-namespace"))
	case refusedCredential(err):
		v.refusals.prune()
		v.refusals.add(attempt)
		return fail(explain(err, "log in at "+path, v.afterRefusal(attempt)))
	case err != nil:
		return fail(explain(err, "log in at "+path, "check -vault-approle-mount, -vault-namespace and the addresses that the role is bound to"))
	case reply.Auth == nil || reply.Auth.ClientToken == "":
		return fail(fmt.Errorf("%s gave no token; check that AppRole is mounted there and asks for no second factor", path))
	}
	token := secret.New(reply.Auth.ClientToken)
	if reply.cached || v.daemonHolds(token) {
		return fail(repeatedAnswer(path))
	}
	v.refusals.remove(attempt)
	return token, reply, nil
}

func (v *Vault) afterRefusal(attempt secret.Fingerprint) string {
	until, path := v.refusals.find(attempt)
	next := fmt.Sprintf("check the role ID, and put a valid secret ID in %s, which is tried at once; failed logins lock the role for every node, so this one ", v.how.SecretIDFile)
	if path == "" {
		return next + "should not be repeated, and the refusal could not be recorded in -state-dir"
	}
	return next + fmt.Sprintf("is not sent again before %s, unless you delete %s", until.UTC().Format(time.RFC3339), path)
}
