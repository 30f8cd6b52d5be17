package config

import (
	"cmp"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"regkeep/registry"
	"regkeep/tokens"
)

// A block in config_dir is a team's. It describes a token of its own, and must not reach what is
// the node's or another block's: regkeep would act for it with the rights of the Consul agent's user.

// mainFileKeys gives the reason for each key that a team's block cannot have.
var mainFileKeys = [][2]string{
	{"on-rotate", "its command would run as the Consul agent's user"},
	{"agent-slots", "the agent's own tokens are the node's"},
	{"policies", "it could name any policy"},
	{"extend-workloads", "it lends rights to expired tokens"},
}

// plainCreds has no form in which two texts could be one path.
var plainCreds = regexp.MustCompile(`^([\w{][\w.@{}-]*/)+creds/[\w{][\w.@{}-]*$`)

// checkTeams checks each block of config_dir against the node's settings and the other blocks.
func (s *Settings) checkTeams(from origins, list []*block) error {
	if !slices.ContainsFunc(list, (*block).isTeams) {
		return nil
	}
	paths := s.givenPaths(from, list)
	for _, t := range list {
		if !t.isTeams() {
			continue
		}
		if err := cmp.Or(s.checkTeamKeys(t), s.checkTeamPaths(t, paths)); err != nil {
			return err
		}
		for _, other := range list {
			if other == t {
				continue
			}
			if err := cmp.Or(t.checkOwnRole(other), t.checkOwnServices(other)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (b *block) isTeams() bool { return b.File != "" }

func (s *Settings) checkTeamKeys(t *block) error {
	const move = "move the block to the main file"
	switch {
	case t.Name == registry.RegistrationRole || t.Name == registry.CleanupRole:
		return fmt.Errorf("%s: this token is the node's; give it another name, or %s", t.where, move)
	case t.Name == s.CleanupToken():
		return fmt.Errorf(`%s: it would serve as the node's cleanup token; add a token "cleanup" to the main file`,
			t.where)
	case t.Issued(tokens.ByVault) && !plainCreds.MatchString(strings.Trim(t.VaultCreds(), "/")):
		return t.from.errorf("vault-creds",
			"a block in config_dir takes only a path such as consul/creds/payments; write it so")
	}
	for _, key := range mainFileKeys {
		if !t.from[key[0]].blank() {
			return t.from.errorf(key[0],
				"a block in config_dir cannot have this, since %s; remove it, or %s", key[1], move)
		}
	}
	// regkeep can read files that the team cannot, so what it gets from a file is not put in the team's hands.
	for _, key := range []string{"token-sink", "gateway-key-file", "services-dir"} {
		if !t.from[key].blank() && !t.Issued(tokens.ByVault) {
			return t.from.errorf(key, "a block in config_dir hands on only tokens from Vault, "+
				"since its file might be someone else's; give it vault_creds, or %s", move)
		}
	}
	if slices.ContainsFunc(t.AdoptServices, beginsWithStar) {
		return t.from.errorf("adopt-services", "a pattern that begins with * covers other teams' services; "+
			"begin it with the team's own prefix, or %s", move)
	}
	return nil
}

func beginsWithStar(pattern string) bool { return strings.HasPrefix(pattern, "*") }

// checkOwnRole compares the roles' names alone, since Vault has several paths to one mount.
// It goes by what was written, so that it also finds the role of another node.
func (b *block) checkOwnRole(other *block) error {
	own, others := b.roleAsWritten(), other.roleAsWritten()
	if own == "" || others == "" {
		return nil
	}
	same := strings.EqualFold(filepath.Base(b.VaultCreds()), filepath.Base(other.VaultCreds()))
	if same || mayName(others, own) {
		return b.from.errorf("vault-creds",
			"on this node or another, it is the role of %s; give the block a role of its own",
			other.from.where("vault-creds"))
	}
	return nil
}

// roleAsWritten is "" for a token that is not from Vault.
func (b *block) roleAsWritten() string {
	if !b.Issued(tokens.ByVault) {
		return ""
	}
	return filepath.Base(cmp.Or(b.from["vault-creds"].written, b.VaultCreds()))
}

// checkOwnServices refuses a service that another block names too. The main file's patterns that
// begin with * name none in particular, and come first in any case.
func (b *block) checkOwnServices(other *block) error {
	for _, theirs := range slices.Concat(other.AdoptServices, other.Services) {
		for _, own := range slices.Concat(b.AdoptServices, b.Services) {
			if !beginsWithStar(theirs) && (covers(own, theirs) || covers(theirs, own)) {
				return fmt.Errorf("%s: %q overlaps %q of %s; give each service to one block",
					b.where, own, theirs, cmp.Or(other.where, "the registration token"))
			}
		}
	}
	return nil
}

// covers reports whether a pattern, taken up to its first *, matches the start of another.
func covers(pattern, other string) bool {
	prefix, _, isPattern := strings.Cut(strings.ToLower(pattern), "*")
	return strings.EqualFold(pattern, other) || isPattern && strings.HasPrefix(strings.ToLower(other), prefix)
}

// checkTeamPaths keeps a team's files apart from all others that the settings name.
func (s *Settings) checkTeamPaths(t *block, paths []givenPath) error {
	for _, own := range paths {
		if own.token != t.Name {
			continue
		}
		for _, other := range paths {
			shared := own.resolved == other.resolved
			inside := other.use == directory && within(own.resolved, other.resolved)
			if other.token != t.Name && (shared || inside) {
				return fmt.Errorf("%s: it reaches what %s names; give the block a path of its own",
					own.where, other.where)
			}
		}
		for _, dir := range s.nodeDirs() {
			if own.use == written && within(own.resolved, resolve(dir)) {
				return fmt.Errorf("%s: a block in config_dir cannot write in %s, which is the node's; "+
					"give a path such as /var/lib/consul-tokens/%s", own.where, dir, t.Name)
			}
		}
	}
	return nil
}

// nodeDirs lists where the machine, Consul and regkeep keep their settings and their state.
func (s *Settings) nodeDirs() []string {
	dirs := []string{"/etc", "/usr", "/opt/consul", "/var/lib/consul", s.StateDir, s.ConsulDataDir, s.ConfigDir}
	if s.AgentTokensFile != "" {
		dirs = append(dirs, filepath.Dir(s.AgentTokensFile))
	}
	for _, srv := range s.servers() {
		dirs = append(dirs, srv.TLS.CAPath, srv.TLS.CAFile, srv.TLS.CertFile, srv.TLS.KeyFile)
	}
	return slices.DeleteFunc(dirs, func(dir string) bool { return dir == "" })
}

// within reports whether a path is dir, or is below it.
func within(path, dir string) bool {
	rel, err := filepath.Rel(dir, path)
	return err == nil && filepath.IsLocal(rel)
}
