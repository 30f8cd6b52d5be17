// Package scope decides which entries regkeep answers for, and which token each
// belongs on. No other package decides that. It is pure.
package scope

import (
	"cmp"
	"fmt"
	"slices"

	"regkeep/registry"
	"regkeep/registry/intent"
	"regkeep/registry/nomad"
	"regkeep/tokens/rolename"
	"regkeep/tokens/secret"
)

// Name is one named token that entries can be on.
type Name struct {
	Role string
	// Current is nil while there is no valid token, and the zero token with ACLs off.
	Current       *secret.Token
	AdoptServices Globs
	// These three are as in reconcile.Name.
	PerService, ExtendWorkloads, Failing bool
}

// Policy is all that scope is decided from. Its maps and slices are replaced, never changed.
//
// An entry on one of regkeep's tokens stays with that token's name. Any other belongs
// on the same token as its service.
type Policy struct {
	Rules
	// Names are those of the settings, in their order.
	Names []Name
	// Held has each token that regkeep has or had.
	Held map[secret.Fingerprint]intent.Holder
	// Declared has the entries of the services directories and their parts, with the name of each.
	Declared map[registry.Key]string
	// Configured is the name whose slot serves the entries of Consul's own configuration, or "".
	Configured string
	// Extended has the IDs of the services that an expired token is extended for.
	Extended map[secret.Fingerprint][]string
	// Evictions have entries leave a living token, and are the only way to another name.
	Evictions map[registry.Key]intent.Eviction
}

// Assignment says where a unit belongs.
type Assignment struct {
	// Role is the name of the token that the service belongs on.
	Role string
	// Excluded is set if -exclude matches any part. Nothing of the unit is then written.
	Excluded bool
	// Own is set if the service is declared or on one of regkeep's tokens.
	Own bool
	// Whole is set if all parts are in scope: the service is Own, or a rule adopts it.
	Whole bool
	// Withheld is set if the service's block extends workloads, and has not extended its token.
	// No other rule adopts it then.
	Withheld bool
	// SidecarApart is set if the sidecar has a token of its own, and nothing brings it to the service's
	// name. It is then assigned by itself.
	SidecarApart bool
	// parts are in scope by themselves.
	parts []registry.Key
	// roles has the parts that are on a token of another name than the service.
	roles map[registry.Key]string
}

// Covers reports whether one part of the unit is in scope.
func (a Assignment) Covers(key registry.Key) bool { return a.Whole || slices.Contains(a.parts, key) }

// RoleOf returns the name of the token that one part of the unit belongs on.
func (a Assignment) RoleOf(key registry.Key) string { return cmp.Or(a.roles[key], a.Role) }

// Mixed reports whether any part belongs to another name than the service.
func (a Assignment) Mixed() bool { return len(a.roles) > 0 }

// Assign decides on a stored unit.
func (p Policy) Assign(u *registry.Unit) Assignment {
	return p.AssignBy(u, func(e *registry.Entry) secret.Fingerprint { return e.Token.Fingerprint() })
}

// AssignBy is for a unit from the intent log, which has only the fingerprints of its tokens.
func (p Policy) AssignBy(u *registry.Unit, tokenOf func(*registry.Entry) secret.Fingerprint) Assignment {
	entries := u.Entries()
	own := cmp.Or(p.Held[tokenOf(u.Head)].Role, p.Declared[u.Head.Key])
	adopter := p.adopter(u.Head, own)
	a := Assignment{Role: cmp.Or(own, adopter, registry.RegistrationRole)}
	a.Excluded = slices.ContainsFunc(entries, func(e *registry.Entry) bool { return p.Exclude.Match(e.ID, e.Owner()) })
	if a.Excluded {
		return a
	}
	eviction, evicted := p.evictionOf(u.Head.Key, tokenOf(u.Head))
	if eviction.To != "" {
		own = p.roleIn(eviction.To, u.Head)
		a.Role = own
	}
	a.Own = own != ""
	a.Withheld = !a.Own && !evicted && p.block(adopter).ExtendWorkloads && !slices.Contains(p.Extended[tokenOf(u.Head)], u.Head.ID)
	a.Whole = !a.Withheld && (a.Own || adopter != "" || p.Adopt.Match(u.Head.ID, u.Head.Owner()))
	for _, e := range entries[1:] {
		holder, held := p.Held[tokenOf(e)]
		if eviction, _ := p.evictionOf(e.Key, tokenOf(e)); eviction.To != "" {
			holder.Role, held = p.roleIn(eviction.To, u.Head), true
		}
		if !a.Whole && (held || !a.Withheld && p.Adopt.Match(e.ID, e.Owner())) {
			a.parts = append(a.parts, e.Key)
		}
		if held && holder.Role != a.Role && !e.Maintenance {
			if a.roles == nil {
				a.roles = map[registry.Key]string{}
			}
			a.roles[e.Key] = holder.Role
		}
	}
	a.SidecarApart = u.Sidecar != nil && !p.sidecarFollows(u, a.Role, tokenOf)
	return a
}

// sidecarFollows reports whether a unit's sidecar belongs with its parent, which is on the token of role.
func (p Policy) sidecarFollows(u *registry.Unit, role string, tokenOf func(*registry.Entry) secret.Fingerprint) bool {
	sidecar, token := u.Sidecar.Head, tokenOf(u.Sidecar.Head)
	if token == tokenOf(u.Head) || p.Holds(token) || slices.Contains(p.Extended[token], u.Head.ID) {
		return true
	}
	alone := p.AssignBy(u.Sidecar, tokenOf)
	// An agent that does not record nesting cannot show that the parent's owner registered it.
	withParent := sidecar.Nested && !alone.Own && !alone.Withheld && p.Adopt.Match(u.Head.ID)
	return alone.Role == role && (alone.Whole || withParent)
}

func (p Policy) evictionOf(key registry.Key, token secret.Fingerprint) (intent.Eviction, bool) {
	if eviction, ordered := p.Evictions[key]; ordered && eviction.Token == token {
		return eviction, true
	}
	return intent.Eviction{}, false
}

// Evicted reports whether an operator has ordered an entry off its token.
func (p Policy) Evicted(e *registry.Entry) bool {
	if len(p.Evictions) == 0 {
		return false // without computing the fingerprint
	}
	_, evicted := p.evictionOf(e.Key, e.Token.Fingerprint())
	return evicted
}

// roleIn returns the role that a service has in a block.
func (p Policy) roleIn(block string, service *registry.Entry) string {
	if role := rolename.OfService(block, service.OwnerName()); p.OnDemand(role) && service.Kind == registry.KindService {
		return role
	}
	return block
}

// adopter returns the first name whose adopt_services match a service, or "". It goes by
// the service's name, which ACLs vouch for. A sidecar counts under its parent's name too.
// A service that is some name's own needs none, which spares the patterns of all names.
func (p Policy) adopter(e *registry.Entry, own string) string {
	if e.Kind != registry.KindService || own != "" {
		return ""
	}
	for _, name := range p.Names {
		if name.AdoptServices.Match(e.Name, e.OwnerName()) {
			return p.roleIn(name.Role, e)
		}
	}
	return ""
}

// RoleOf returns the name of the token that one entry belongs on, taken by itself. Its file
// is nil if it has none.
func (p Policy) RoleOf(key registry.Key, file *registry.Entry) string {
	if file == nil {
		return cmp.Or(p.Declared[key], p.Configured, registry.RegistrationRole)
	}
	return p.Assign(&registry.Unit{Head: file}).Role
}

// block returns the name in the settings that a role belongs to, or the zero Name.
func (p Policy) block(role string) Name {
	block, _, ofService := rolename.Split(role)
	for _, name := range p.Names {
		if name.Role == block && name.PerService == ofService {
			return name
		}
	}
	return Name{}
}

// Has reports whether the settings have a name.
func (p Policy) Has(role string) bool { return p.block(role).Role != "" }

// OnDemand reports whether a role is a service's, whose token is obtained when it is wanted.
func (p Policy) OnDemand(role string) bool { return p.block(role).PerService }

// Coming reports whether a role without a token is about to get one.
func (p Policy) Coming(role string) bool {
	if i := slices.IndexFunc(p.Names, func(name Name) bool { return name.Role == role }); i >= 0 {
		return p.OnDemand(role) && !p.Names[i].Failing
	}
	return p.OnDemand(role) && !p.block(role).Failing
}

// Token returns a name's current token, or nil while it has no valid one.
func (p Policy) Token(role string) *secret.Token {
	for _, name := range p.Names {
		if name.Role == role {
			return name.Current
		}
	}
	return nil
}

// Successor returns the current token of the name that one of regkeep's tokens belongs to.
func (p Policy) Successor(token secret.Token) *secret.Token {
	return p.Token(cmp.Or(p.Held[token.Fingerprint()].Role, registry.RegistrationRole))
}

// IsCurrent reports whether a token is the valid current one of any name.
func (p Policy) IsCurrent(token secret.Token) bool {
	return slices.ContainsFunc(p.Names, func(name Name) bool { return name.Current != nil && *name.Current == token })
}

// Holds reports whether regkeep has or had a token.
func (p Policy) Holds(token secret.Fingerprint) bool {
	_, held := p.Held[token]
	return held
}

// InPlace reports whether a stored entry is on a current token, and may stay there.
func (p Policy) InPlace(e *registry.Entry) bool { return !p.Evicted(e) && p.IsCurrent(e.Token) }

// Registered reports whether a stored entry may be regkeep's own registration for one of
// the names. If not, another owner has taken its ID.
func (p Policy) Registered(e *registry.Entry, roles ...string) bool {
	holder, held := p.Held[e.Token.Fingerprint()]
	return held && slices.Contains(roles, holder.Role) || !held && p.InPlace(e)
}

// AdoptionRule is the setting to suggest for an entry that is out of scope.
func (p Policy) AdoptionRule(e *registry.Entry) string {
	id := cmp.Or(e.Owner(), e.ID)
	switch {
	case !p.Has(registry.RegistrationRole) && e.Kind == registry.KindService:
		return fmt.Sprintf("adopt_services = [%q] in a token block", e.Name)
	case nomad.Owns(id): // its IDs change with every allocation
		id = "_nomad-*"
	}
	return fmt.Sprintf("-adopt %q", id)
}
