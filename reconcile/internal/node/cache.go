package node

import (
	"bytes"
	"iter"
	"maps"
	"slices"
	"strings"

	"regkeep/registry"
	"regkeep/tokens/secret"
)

// Cache is an indexed copy of the agent's files and lists, and of how the catalog
// differs from them. It may be read by many goroutines while none changes it.
type Cache struct {
	units map[registry.Key]*Unit
	// These have folded keys, and the key of each one's unit.
	checks   map[registry.Key]registry.Key
	failing  map[registry.Key]registry.Key // checks that are not passing at the agent
	leftover map[registry.Key]registry.Key // catalog rows that the agent does not list

	differing  map[registry.Key]*Unit
	tokens     map[secret.Token]TokenUse
	rows       int
	twins      int
	membership Membership
}

// TokenUse counts the stored entries on one token.
type TokenUse struct {
	Fingerprint      secret.Fingerprint
	Entries, Proxies int
}

// NewCache returns an empty cache.
func NewCache() *Cache {
	return &Cache{
		units: map[registry.Key]*Unit{}, checks: map[registry.Key]registry.Key{}, failing: map[registry.Key]registry.Key{},
		leftover: map[registry.Key]registry.Key{}, differing: map[registry.Key]*Unit{}, tokens: map[secret.Token]TokenUse{},
	}
}

// Update takes in a reading, and returns the units that it replaced, added or removed.
func (c *Cache) Update(o *Observation) (dirty []registry.Key) {
	read := split(o)
	for key, u := range read {
		for entry, difference := range u.Differences {
			difference.Since, difference.OfHealth = o.Now, u.hasOtherStatus(entry, c.Unit(key))
			if old, differed := c.Unit(key).Differences[entry]; differed {
				difference.Since, difference.OfHealth = old.Since, old.OfHealth
			}
			u.Differences[entry] = difference
		}
	}
	covered := maps.Keys(o.Only)
	if o.Only == nil {
		covered = maps.Keys(c.units)
	}
	for _, key := range slices.Collect(covered) {
		c.remove(key)
		if read[key] == nil {
			dirty = append(dirty, key)
		}
	}
	for key, u := range read {
		if o.Covers(key) {
			c.add(u)
			dirty = append(dirty, key)
		}
	}
	c.membership = MembershipIn(o.Catalog)
	c.updateLeftover(o)
	return dirty
}

func (c *Cache) updateLeftover(o *Observation) {
	maps.DeleteFunc(c.leftover, func(_, unit registry.Key) bool { return o.Covers(unit) })
	if o.Catalog == nil {
		return
	}
	for _, kind := range []registry.Kind{registry.KindService, registry.KindCheck} {
		for row, unit := range rowsOf(o.Catalog, kind) {
			if o.Covers(unit) && !o.Local.Agent.Has(row) {
				c.leftover[row.Folded()] = unit
			}
		}
	}
}

// rowsOf yields the key of each row of one kind, and that of its unit.
func rowsOf(catalog *registry.Catalog, kind registry.Kind) iter.Seq2[registry.Key, registry.Key] {
	return func(yield func(row, unit registry.Key) bool) {
		if kind == registry.KindService {
			for _, service := range catalog.Services {
				if !yield(registry.ServiceKey(service.ID), UnitOfService(service.ID)) {
					return
				}
			}
			return
		}
		for _, check := range catalog.Checks {
			if !yield(registry.CheckKey(check.ID), UnitOfCheck(check)) {
				return
			}
		}
	}
}

// FollowMove takes in a unit's files after a move, which spares a reading. It refuses,
// and changes nothing, unless only tokens changed and the catalog was right before.
func (c *Cache) FollowMove(key registry.Key, files []*registry.Entry) bool {
	old := c.Unit(key)
	if len(old.Differences) > 0 || len(files) != len(old.Files) {
		return false
	}
	before := old.Stored()
	if slices.ContainsFunc(files, func(e *registry.Entry) bool {
		was := before[e.Key]
		return was == nil || !bytes.Equal(e.Definition, was.Definition) && !e.SameDefinition(was)
	}) {
		return false
	}
	moved := *old
	moved.Files = files
	c.remove(key)
	c.add(&moved)
	return true
}

func (c *Cache) add(u *Unit) {
	c.units[u.Key] = u
	for _, key := range u.checkKeys() {
		c.checks[key] = u.Key
	}
	for _, check := range u.Checks {
		if check.Status != registry.Passing {
			c.failing[registry.CheckKey(check.ID).Folded()] = u.Key
		}
	}
	if len(u.Differences) > 0 {
		c.differing[u.Key] = u
	}
	c.count(u, 1)
}

func (c *Cache) remove(key registry.Key) {
	u := c.units[key]
	if u == nil {
		return
	}
	for _, check := range u.checkKeys() {
		delete(c.checks, check)
		delete(c.failing, check)
	}
	delete(c.units, key)
	delete(c.differing, key)
	c.count(u, -1)
}

// count adds a unit to the totals, or with a sign of -1 takes it out.
func (c *Cache) count(u *Unit, sign int) {
	c.rows += sign * (len(u.Services) + len(u.Checks))
	for _, difference := range u.Differences {
		if difference.Twin {
			c.twins += sign
		}
	}
	for _, e := range u.Files {
		use, known := c.tokens[e.Token]
		if !known {
			use.Fingerprint = e.Token.Fingerprint()
		}
		use.Entries += sign
		if e.Mesh {
			use.Proxies += sign
		}
		c.tokens[e.Token] = use
		if use.Entries == 0 {
			delete(c.tokens, e.Token)
		}
	}
}

// Unit returns an empty unit for a key that is not cached.
func (c *Cache) Unit(key registry.Key) *Unit {
	if u := c.units[key]; u != nil {
		return u
	}
	return &Unit{Key: key}
}

// Units yields every unit, in no order.
func (c *Cache) Units() iter.Seq[*Unit] { return maps.Values(c.units) }

// Differing yields the units that have a difference.
func (c *Cache) Differing() iter.Seq[*Unit] { return maps.Values(c.differing) }

// Tokens has the tokens of the stored entries. The caller must not change it.
func (c *Cache) Tokens() map[secret.Token]TokenUse { return c.tokens }

// Rows is the number of services and checks that the agent lists.
func (c *Cache) Rows() int { return c.rows }

// Membership is how the catalog saw the node at the last reading.
func (c *Cache) Membership() Membership { return c.membership }

// Allocations lists the Nomad allocations that the agent's services belong to.
func (c *Cache) Allocations() []string {
	var services []*registry.Service
	for _, u := range c.units {
		services = append(services, u.Services...)
	}
	return allocationsOf(services)
}

// UnitWith returns the unit that has an entry, or an empty one.
func (c *Cache) UnitWith(key registry.Key) *Unit {
	if key.Kind == registry.KindService {
		return c.Unit(UnitOfService(key.ID))
	}
	return c.Unit(c.checks[key.Folded()])
}

// File returns nil for an entry without a file.
func (c *Cache) File(key registry.Key) *registry.Entry { return c.UnitWith(key).File(key) }

// Service returns nil for a service that the agent does not list.
func (c *Cache) Service(id string) *registry.Service {
	hasID := func(service *registry.Service) bool { return strings.EqualFold(service.ID, id) }
	return find(c.Unit(UnitOfService(id)).Services, hasID)
}

// Lists reports whether the agent lists an entry.
func (c *Cache) Lists(key registry.Key) bool {
	if key.Kind == registry.KindService {
		return c.Service(key.ID) != nil
	}
	hasID := func(check *registry.Check) bool { return strings.EqualFold(check.ID, key.ID) }
	return slices.ContainsFunc(c.UnitWith(key).Checks, hasID)
}

// Knows reports whether the agent lists an entry or has a file for it.
func (c *Cache) Knows(key registry.Key) bool {
	return c.Lists(key) || slices.ContainsFunc(c.UnitWith(key).Files, func(e *registry.Entry) bool {
		return e.Kind == key.Kind && strings.EqualFold(e.ID, key.ID)
	})
}
