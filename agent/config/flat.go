package config

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"regkeep/registry"
)

// The flat settings of the registration and the cleanup token become blocks here. Each key
// keeps its origin, so that a message names the flag, key or variable that was used.

const (
	cleanupPrefix = "cleanup-"
	// tokenFile is the one source that Consul's own tools have a variable for, and that fleet takes.
	tokenFile = "token-file"
)

// shorthands lists the flat settings that are short for keys in the block of a name.
func shorthands(name string) []setting {
	rows, _ := sourceKeys(name)
	switch name {
	case registry.RegistrationRole:
		i := slices.IndexFunc(rows, func(row setting) bool { return row.name == tokenFile })
		rows[i].env = "CONSUL_HTTP_TOKEN_FILE"
		return append(rows, new(Token).useKeys()...)
	case registry.CleanupRole:
		for i, row := range rows {
			rows[i].name, rows[i].commands = cleanupPrefix+row.name, online
		}
		rows[0].usage += "; without a cleanup token the registration token serves"
		return rows
	}
	return nil
}

// refuseBothForms finds a flat setting that is short for a block that is there too. A
// variable gives way, since it may be meant for another tool.
func (o origins) refuseBothForms(blocks []*block) error {
	for _, b := range blocks {
		for _, row := range shorthands(b.Name) {
			if g := o[row.name]; g.explicit() {
				return fmt.Errorf("%s is a setting of the %s token, which has a block at %s; move it into the block",
					g.where, b.Name, b.where)
			}
			delete(o, row.name)
		}
	}
	return nil
}

// flatBlock returns the block that a name's flat settings are short for.
func (o origins) flatBlock(name string) *block {
	b := newBlock(name, "")
	for _, row := range shorthands(name) {
		b.from[strings.TrimPrefix(row.name, cleanupPrefix)] = o[row.name]
	}
	return b
}

// readTokens fills in s.tokens from the file's blocks and the flat settings, and returns a block for each.
func (s *Settings) readTokens(from origins, blocks []*block, c Command, getenv func(string) string) ([]*block, error) {
	registration, cleanup := from.flatBlock(registry.RegistrationRole), from.flatBlock(registry.CleanupRole)
	for _, b := range append(slices.Clone(blocks), registration, cleanup) {
		b.Schedule = s.Schedule
		if err := cmp.Or(b.from.apply(b.keys, c), b.chooseSource()); err != nil {
			return nil, err
		}
	}
	hasBlock := slices.ContainsFunc(blocks, func(b *block) bool { return b.Name == registry.RegistrationRole })
	if !hasBlock && !registration.HasSource() {
		if err := readSecret(&registration.Given, "CONSUL_HTTP_TOKEN", getenv); err != nil {
			return nil, err
		}
	}
	forEntries := func(b *block) bool { return b.Name != registry.CleanupRole }
	if registration.HasSource() || !slices.ContainsFunc(blocks, forEntries) {
		blocks = append(blocks, registration)
	}
	if cleanup.HasSource() {
		blocks = append(blocks, cleanup)
	}
	// The first name that adopts a service gets it, and a team must not take one from the main file.
	isMains := func(b *block) bool { return !b.isTeams() }
	blocks = append(slices.DeleteFunc(slices.Clone(blocks), (*block).isTeams), slices.DeleteFunc(blocks, isMains)...)
	for _, b := range blocks {
		s.tokens = append(s.tokens, b.Token)
	}
	return blocks, cmp.Or(s.checkTeams(from, blocks), s.checkTokens(from, blocks))
}
