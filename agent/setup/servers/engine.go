package servers

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"regkeep/agent/setup"
	"regkeep/agent/setup/model"
	"regkeep/tokens/secret"
)

// Vault does not show which token an engine has, and trying an engine is a write. So the description of its token
// ends in untried from before the engine is configured until it has made a token. A run that finds this begins again.
const untried = " It is yet to be tried."

// try is the action that has an engine make a token, and revokes that.
const try setup.Action = "try"

// wantEngine leaves an engine's configuration alone, unless it has none, the flag gives another address, or its
// token is gone or untried.
func (r *run) wantEngine(e model.Engine) {
	ofTerraform := r.found[wantedToken(e.Token).ref]
	e.Token.Description += fmt.Sprintf(" That Vault's ID is %q.", r.vaultID)
	mount, token := mountBody{"consul", e.Description}.engine(e.Mount), wantedToken(e.Token)
	mount.uses = []ref{token.ref}
	r.wanted.add(mount)
	access := accessBody{Address: e.Address, Scheme: e.Scheme, CA: e.CA}.object(e.Mount, token.ref)
	found, held := r.found[access.ref], r.found[token.ref]
	isAsAsked := found != nil && (r.EngineAddr == "" || differences(found, access) == "")
	switch {
	case r.Removing, isAsAsked && held != nil && !strings.HasSuffix(bodyOf[tokenBody](held).Description, untried):
		r.wanted.add(token)
		return
	case isAsAsked && held == nil && ofTerraform != nil:
		return
	case held == nil:
		access.flaw = "its token in Consul is gone"
	default:
		access.flaw = "it has made no token since it was configured"
	}
	e.Token.Description += untried
	r.wanted.add(wantedToken(e.Token), access)
}

// writeAccess first marks a token that an earlier run made as untried, which also gives its secret.
func (r *run) writeAccess(ctx context.Context, wanted *object) error {
	id := wanted.uses[0]
	if found := r.lookUp(id); found != nil {
		if err := r.writeToken(ctx, id, put(found.path, bodyOf[tokenBody](r.wanted[id]))); err != nil {
			return err
		}
	}
	token, access := secret.New(r.written(id).SecretID), bodyOf[accessBody](wanted)
	access.Token = token.Reveal()
	write := put(wanted.path, access)
	write.hide = token
	_, err := r.vault.send(ctx, write)
	return err
}

// planTrials tries each engine that the run configures, with the first of its roles.
func (r *run) planTrials() (steps []*step) {
	for _, e := range r.model.Engines {
		access := r.wanted[ref{engineConfig, accessPath(e.Mount)}]
		if access == nil {
			continue
		}
		first := slices.IndexFunc(r.model.VaultRoles, func(role model.VaultRole) bool { return role.Mount == e.Mount })
		creds := r.model.VaultRoles[first].Creds()
		steps = append(steps, &step{
			Change:       change(try, r.wanted[ref{engine, e.Mount}], "makes a token of "+creds+", and revokes it"),
			writesConsul: true, needs: []capability{may(creds, "read"), may(revokePath, "update")},
			do: func(ctx context.Context) error { return r.tryEngine(ctx, e, creds, access.uses[0]) },
		})
	}
	return steps
}

const revokePath = "sys/leases/revoke"

type leaseBody struct {
	ID   string `json:"lease_id"`
	Sync bool   `json:"sync"`
}

func (r *run) tryEngine(ctx context.Context, e model.Engine, creds string, token ref) error {
	made := r.written(token)
	mint := request{method: http.MethodGet, path: creds, hide: secret.New(made.SecretID)}
	lease, err := ask[leaseBody](ctx, r.vault, mint)
	if refused, ok := errors.AsType[*refusal](err); ok && refused.status != http.StatusForbidden {
		return fmt.Errorf("the engine %s cannot make a token at %s://%s: %s; run this again with the URL at which "+
			"Vault reaches Consul in -engine-consul-addr, and for https with -engine-ca-file",
			e.Mount, e.Scheme, e.Address, refused.says)
	}
	if err != nil {
		return err
	}
	if _, err := r.vault.send(ctx, put(revokePath, leaseBody{lease.ID, true})); err != nil {
		return err
	}
	tried := bodyOf[tokenBody](r.wanted[token])
	tried.Description = token.key
	return r.writeToken(ctx, token, put("acl/token/"+made.AccessorID, tried))
}
