package servers

import (
	"context"
	"maps"
	"slices"
	"strings"

	"regkeep/agent/setup/model"
)

// listPolicies finds every Consul policy, but not its rules.
func (r *run) listPolicies(ctx context.Context) error {
	policies, err := get[[]struct {
		ID string
		policyBody
	}](ctx, r.consul, "acl/policies")
	for _, p := range policies {
		r.found.add(p.object("acl/policy/" + p.ID))
	}
	return err
}

func (r *run) listRolesAndRules(ctx context.Context) error {
	roles, err := get[[]struct {
		ID string
		roleBody
	}](ctx, r.consul, "acl/roles")
	if err != nil {
		return err
	}
	for _, role := range roles {
		r.found.add(role.object("acl/role/" + role.ID))
	}
	rules, err := get[[]struct {
		ID string
		ruleBody
	}](ctx, r.consul, "acl/binding-rules")
	for _, rule := range rules {
		r.addUnnamed(rule.object("acl/binding-rule/"+rule.ID), rule.ID)
	}
	return err
}

// addUnnamed is for the kinds that have no name of their own. Setup's object has the key that is wanted,
// and any other goes by its ID.
func (r *run) addUnnamed(o *object, id string) {
	if earlier := r.found[o.ref]; !o.ours || (earlier != nil && earlier.path != o.path) {
		o.key = id
	}
	r.found.add(o)
}

func (r *run) listTokens(ctx context.Context) error {
	list, err := get[[]struct {
		AccessorID, AuthMethod string
		tokenBody
	}](ctx, r.consul, "acl/tokens")
	vaultRoles := map[string]ref{}
	for id := range r.found {
		if id.kind == vaultRole {
			_, name := splitRole(id.key)
			vaultRoles[name] = id
		}
	}
	for _, t := range list {
		token := t.object("acl/token/"+t.AccessorID, t.AccessorID)
		// Vault describes a token as "Vault ROLE LOGIN TIME".
		if words := strings.Fields(t.Description); len(words) > 2 && words[0] == "Vault" {
			token.issuer = vaultRoles[words[1]]
		}
		if t.AuthMethod != "" {
			token.uses = append(token.uses, ref{consulMethod, t.AuthMethod})
		}
		if t.AuthMethod != "" && len(t.Roles) == 1 {
			token.issuer = ref{consulRole, t.Roles[0].Name}
		}
		r.addUnnamed(token, t.AccessorID)
	}
	return err
}

// findWanted finds the objects that have the names of the wanted ones, and those that these use.
func (r *run) findWanted(ctx context.Context) error {
	if len(r.model.ConsulRoles) > 0 {
		if err := r.listRolesAndRules(ctx); err != nil {
			return err
		}
	}
	for refs := slices.Collect(maps.Keys(r.wanted)); len(refs) > 0; refs = r.usedBy(refs) {
		if err := r.findAll(ctx, refs); err != nil {
			return err
		}
	}
	r.findOwners()
	return nil
}

// usedBy returns Vault's roles and policies that setup's objects among refs use, and that are yet to be read.
func (r *run) usedBy(refs []ref) (more []ref) {
	for _, id := range refs {
		o := r.found[id]
		if o == nil || !o.ours {
			continue
		}
		for _, used := range o.uses {
			isOwnPolicy := used.kind == vaultPolicy && model.HasOwnName(used.key)
			if !r.asked[used] && (used.kind == vaultRole || isOwnPolicy) {
				more = append(more, used)
			}
		}
	}
	return more
}

// findOwners gives each role that has no text of its own the node of its policy.
func (r *run) findOwners() {
	for _, o := range r.found {
		if !o.ours || (o.kind != vaultRole && o.kind != loginRole) {
			continue
		}
		for _, id := range o.uses {
			if used := r.found[id]; used != nil && used.node != "" && o.node == "" {
				o.node = used.node
			}
		}
	}
}

// findAll reads no object twice.
func (r *run) findAll(ctx context.Context, refs []ref) error {
	var unread []ref
	for _, id := range refs {
		if !r.asked[id] {
			r.asked[id], unread = true, append(unread, id)
		}
	}
	return each(ctx, r.count("Reading", len(unread)), unread, func(id ref) error {
		o, err := r.read(ctx, id)
		if o != nil && err == nil {
			r.mu.Lock()
			defer r.mu.Unlock()
			r.found.add(o)
		}
		return err
	})
}

// read returns nil for an object that does not exist, and for one of which a list has said everything.
func (r *run) read(ctx context.Context, id ref) (*object, error) {
	switch id.kind {
	case consulPolicy:
		listed := r.lookUp(id)
		if listed == nil {
			return nil, nil
		}
		body, err := get[policyBody](ctx, r.consul, listed.path)
		return body.object(listed.path), err
	case vaultRole:
		if mount, _ := splitRole(id.key); r.servers.Engines[mount].Type != "consul" {
			return nil, nil
		}
		return readObject(ctx, r.vault, id.key, id.key, vaultRoleBody.object)
	case vaultPolicy:
		return readObject(ctx, r.vault, vaultPolicies+"/"+id.key, id.key, vaultPolicyBody.object)
	case authConfig:
		return readObject(ctx, r.vault, id.key, id.key, issuerBody.object)
	case loginRole:
		return readObject(ctx, r.vault, id.key, id.key, loginBody.object)
	}
	return nil, nil
}

func (r *run) lookUp(id ref) *object {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.found[id]
}

func readObject[T any](
	ctx context.Context, a *api, path, key string, asObject func(T, string) *object,
) (*object, error) {
	body, err := readVault[T](ctx, a, path)
	if body == nil {
		return nil, err
	}
	return asObject(*body, key), err
}

// findEverything finds whatever could use an object that is to be removed.
func (r *run) findEverything(ctx context.Context) error {
	if r.vault != nil {
		refs, err := r.listVaultObjects(ctx)
		if err != nil {
			return err
		}
		if err := r.findAll(ctx, refs); err != nil {
			return err
		}
		r.findOwners()
	}
	if err := r.listRolesAndRules(ctx); err != nil {
		return err
	}
	return r.listTokens(ctx)
}

// folderOfRoles says where each type of auth method has its roles.
var folderOfRoles = map[string]string{
	model.AppRole: "role", model.JWT: "role", "oidc": "role", model.Kubernetes: "role", model.Cert: "certs",
}

func (r *run) listVaultObjects(ctx context.Context) (refs []ref, err error) {
	folders := []ref{{vaultPolicy, vaultPolicies}}
	for mount, existing := range r.servers.Engines {
		if existing.Type == "consul" {
			folders = append(folders, ref{vaultRole, mount + "/roles"})
		}
	}
	for mount, existing := range r.servers.AuthMounts {
		if folder := folderOfRoles[existing.Type]; folder != "" && r.Removing {
			folders = append(folders, ref{loginRole, "auth/" + mount + "/" + folder})
		}
	}
	for _, folder := range folders {
		names, err := listVault(ctx, r.vault, folder.key)
		if err != nil {
			return nil, err
		}
		for _, name := range names {
			if folder.kind != vaultPolicy {
				name = folder.key + "/" + name
			}
			refs = append(refs, ref{folder.kind, name})
		}
	}
	// Vault lists its policy "root", which has no rules to read.
	return slices.DeleteFunc(refs, func(id ref) bool { return id == ref{vaultPolicy, "root"} }), nil
}
