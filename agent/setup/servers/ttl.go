package servers

import (
	"cmp"
	"context"
	"path"
	"slices"
	"strings"
	"time"

	"regkeep/agent/config"
	"regkeep/agent/setup/model"
)

// lifetime is a role's ttl and max_ttl. Either is 0 if it is not set.
type lifetime struct{ ttl, maxTTL time.Duration }

func lifetimeIn(ttl, maxTTL int64) lifetime {
	return lifetime{time.Duration(ttl) * time.Second, time.Duration(maxTTL) * time.Second}
}

func lifetimeOf(role *object) lifetime {
	body := bodyOf[vaultRoleBody](role)
	return lifetimeIn(body.TTL, body.MaxTTL)
}

// keepTTLs puts what the servers have in the model, in place of the default of a flag that is not given.
// Otherwise a run for one node would reset the roles that all share.
func (r *run) keepTTLs(ctx context.Context) error {
	if r.Removing || (r.TTL > 0 && r.MaxTTL > 0) {
		return nil
	}
	for i, method := range r.model.ConsulMethods {
		had, err := time.ParseDuration(bodyOf[methodBody](r.found[ref{consulMethod, method.Name}]).MaxTokenTTL)
		if err == nil && r.TTL == 0 {
			r.model.ConsulMethods[i].MaxTokenTTL = had
		}
	}
	var roles, logins []ref
	for _, role := range r.model.VaultRoles {
		roles = append(roles, ref{vaultRole, role.Path()})
	}
	for _, login := range r.model.LoginRoles {
		logins = append(logins, ref{loginRole, login.Path()})
	}
	if err := r.findAll(ctx, slices.Concat(roles, logins)); err != nil {
		return err
	}
	fleet, err := r.fleetLifetime(ctx, roles)
	if err != nil {
		return err
	}
	longest := map[string]lifetime{} // by node
	for i, id := range roles {
		role, had := &r.model.VaultRoles[i], lifetimeOf(r.found[id])
		ttl, maxTTL := cmp.Or(r.TTL, had.ttl), cmp.Or(r.MaxTTL, had.maxTTL)
		role.MaxTTL = cmp.Or(maxTTL, max(cmp.Or(fleet.maxTTL, role.MaxTTL), ttl))
		role.TTL = cmp.Or(ttl, min(cmp.Or(fleet.ttl, role.TTL), role.MaxTTL))
		if role.TTL > role.MaxTTL {
			return config.BadSetup("%s would have a ttl of %s, above its max_ttl of %s; give both -ttl and -max-ttl",
				id.key, role.TTL, role.MaxTTL)
		}
		other := longest[role.Node]
		longest[role.Node] = lifetime{max(other.ttl, role.TTL), max(other.maxTTL, role.MaxTTL)}
	}
	for i, id := range logins {
		login := &r.model.LoginRoles[i]
		own, shared := longest[login.Node], longest[""]
		r.keepLoginTTLs(login, r.found[id], lifetime{max(own.ttl, shared.ttl), max(own.maxTTL, shared.maxTTL)})
	}
	return nil
}

// keepLoginTTLs never lets a login be shorter than its leases, since Vault ends those with it.
func (r *run) keepLoginTTLs(login *model.LoginRole, found *object, leases lifetime) {
	body := bodyOf[loginBody](found)
	had := lifetimeIn(cmp.Or(body.Period, body.TTL), body.MaxTTL)
	lasts := max(cmp.Or(r.TTL, had.ttl), leases.ttl, model.DefaultTTL)
	if login.Type == model.AppRole {
		login.Period = lasts
		return
	}
	login.TTL, login.MaxTTL = lasts, max(cmp.Or(r.MaxTTL, had.maxTTL, leases.maxTTL), lasts)
}

// fleetLifetime is that of one of setup's roles: a wanted one, or else another node's. It is 0 for a new fleet.
func (r *run) fleetLifetime(ctx context.Context, wanted []ref) (lifetime, error) {
	for _, id := range wanted {
		if role := r.found[id]; role != nil && role.ours {
			return lifetimeOf(role), nil
		}
	}
	for _, token := range r.Fleet.Tokens() {
		mount, name, _ := strings.Cut(strings.TrimPrefix(token.VaultCreds(), "/"), "/creds/")
		if !config.HasNode(name) || r.servers.Engines[mount].Type != "consul" {
			continue
		}
		names, err := listVault(ctx, r.vault, mount+"/roles")
		if err != nil {
			return lifetime{}, err
		}
		for _, other := range names {
			if fits, _ := path.Match(strings.ReplaceAll(name, config.NodePlaceholder, "*"), other); !fits {
				continue
			}
			role, err := r.read(ctx, ref{vaultRole, mount + "/roles/" + other})
			if err != nil || (role != nil && role.ours) {
				return lifetimeOf(role), err
			}
		}
	}
	return lifetime{}, nil
}
