package config

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"regkeep/registry"
	"regkeep/registry/consul"
)

// givenToken is a named token, and where its settings came from.
type givenToken struct {
	Token
	where string // of its block; empty for flat settings
	from  origins
}

func (s *Settings) givenTokens(from origins, blocks []block) (list []givenToken) {
	for i, t := range s.Tokens() {
		switch {
		case i < len(blocks):
			list = append(list, givenToken{t, blocks[i].where, blocks[i].keys})
		case t.Name == registry.CleanupRole:
			keys := origins{}
			for _, name := range sourceKeys() {
				keys[name] = given{from[cleanupPrefix+name].level, from.where(cleanupPrefix + name), from[cleanupPrefix+name].values}
			}
			list = append(list, givenToken{t, "", keys})
		default:
			list = append(list, givenToken{t, "", from})
		}
	}
	return list
}

// checkTokens checks what the settings say of the named tokens. It looks at no file.
func (s *Settings) checkTokens(from origins, list []givenToken) error {
	slotAt := map[string]string{}
	for _, t := range list {
		if err := cmp.Or(t.check(), s.checkPerService(t, list)); err != nil {
			return err
		}
		for _, slot := range t.AgentSlots {
			if other, taken := slotAt[slot]; taken {
				return t.from.errorAt("agent-slots", fmt.Errorf("the slot %q is also in %s; a slot holds one token, so keep one of them", slot, other))
			}
			slotAt[slot] = t.from.where("agent-slots")
		}
	}
	for _, name := range append(useKeys(), "adopt") {
		if !from[name].blank() && !hasName(s.Tokens(), registry.RegistrationRole) {
			return from.errorAt(name, errors.New("it is for the registration token, and there is none; give -token-file or -vault-creds, or use the keys of a token block"))
		}
	}
	if writer := s.DefaultSlotWriter; writer != "" && writer != s.SlotNames()[consul.SlotDefault] {
		return from.errorAt("default-slot-writer", fmt.Errorf(
			`no token named %.80q has "default" in its agent_slots; name the one that has, or remove this setting`, writer))
	}
	switch {
	case s.AgentTokensFile == "":
	case len(slotAt) == 0:
		return from.errorAt("agent-tokens-file", errors.New(`no token has agent_slots, so it would be empty; give one agent_slots = ["agent"]`))
	case filepath.Ext(s.AgentTokensFile) != ".json":
		return from.errorAt("agent-tokens-file", errors.New("Consul takes it for JSON only if its name ends in .json; rename it"))
	}
	return nil
}

func (t givenToken) check() error {
	if err := t.checkOneSource(); err != nil {
		return err
	}
	for _, name := range useKeys() {
		if t.Name == registry.CleanupRole && !t.from[name].blank() {
			return t.from.errorAt(name, errors.New("the cleanup token is never handed on, and has no entries; put this in the block of another token"))
		}
	}
	for _, needsSink := range []named{{"token-sink-group", t.TokenSinkGroup}, {"token-sink-template", t.TokenSinkTemplate}} {
		if needsSink.value != "" && t.TokenSink == "" {
			return t.from.errorAt(needsSink.name, errors.New("it needs token_sink too; name the file to write"))
		}
	}
	return nil
}

func (t givenToken) checkOneSource() error {
	kinds := slices.DeleteFunc([]named{{"token-file", t.TokenFile}, {"vault-creds", t.VaultCreds}, {"consul-login-method", t.ConsulLoginMethod}},
		func(kind named) bool { return kind.value == "" })
	switch {
	case t.ConsulLoginMethod != "" && t.ConsulBearerTokenFile == "":
		return t.from.errorAt("consul-login-method", errors.New("it needs consul_bearer_token_file too; name the file with the JWT"))
	case t.ConsulLoginMethod == "" && t.ConsulBearerTokenFile != "":
		return t.from.errorAt("consul-bearer-token-file", errors.New("it needs consul_login_method too; name the auth method"))
	case t.where != "" && len(kinds) == 0:
		return fmt.Errorf("%s: it has no source; give it token_file, vault_creds or consul_login_method", t.where)
	case len(kinds) > 1:
		return fmt.Errorf("%s and %s are alternatives; keep one of them", t.from.where(kinds[0].name), t.from.where(kinds[1].name))
	case t.VaultCreds != "" && (!validVaultPath(t.VaultCreds) || !strings.Contains(strings.Trim(t.VaultCreds, "/"), "/")):
		return t.from.errorAt("vault-creds", fmt.Errorf("%q is not a path in Vault; give one such as consul/creds/web", withoutAuth(t.VaultCreds)))
	}
	return nil
}

// checkSource checks that a token's source can be reached.
func (s *Settings) checkSource(t givenToken) error {
	switch {
	case t.VaultCreds == "":
	case s.VaultAddr == "":
		return t.from.errorAt("vault-creds", errors.New("no Vault address is set; give -vault-addr or VAULT_ADDR"))
	case s.needsVaultVariable() && s.vaultToken.IsZero():
		return t.from.errorAt("vault-creds", errors.New("no Vault login is set; give -vault-token-file, or -vault-role-id-file with -vault-secret-id-file, or -vault-auth, or VAULT_TOKEN"))
	}
	return nil
}

// pathUse is one setting's use of a file or a directory.
type pathUse struct {
	setting, where, path string
	token                string // the name that it belongs to, if any
}

func (u pathUse) written() bool { return u.setting == "token-sink" || u.setting == "agent-tokens-file" }

func (s *Settings) pathUses(from origins, list []givenToken) (uses []pathUse) {
	add := func(from origins, token string, paths ...named) {
		for _, p := range paths {
			if p.value != "" {
				uses = append(uses, pathUse{p.name, from.where(p.name), p.value, token})
			}
		}
	}
	add(from, "", named{"config", s.File}, named{"vault-token-file", s.VaultTokenFile}, named{"vault-role-id-file", s.VaultRoleIDFile},
		named{"vault-secret-id-file", s.VaultSecretIDFile}, named{"vault-jwt-file", s.VaultJWTFile},
		named{"nomad-token-file", s.NomadTokenFile}, named{"agent-tokens-file", s.AgentTokensFile})
	for _, t := range list {
		add(t.from, t.Name, named{"token-file", t.TokenFile}, named{"consul-bearer-token-file", t.ConsulBearerTokenFile}, named{"gateway-key-file", t.GatewayKeyFile},
			named{"token-sink", t.TokenSink}, named{"services-dir", t.ServicesDir})
	}
	return uses
}

// checkPaths lets files be missing: whoever writes them may start later.
func (s *Settings) checkPaths(from origins, list []givenToken) error {
	earlier := map[string][]pathUse{}
	for _, use := range s.pathUses(from, list) {
		if err := use.checkKind(); err != nil {
			return fmt.Errorf("%s: %w", use.where, err)
		}
		resolved := resolve(use.path)
		for _, other := range earlier[resolved] {
			if err := use.checkShared(other); err != nil {
				return err
			}
		}
		earlier[resolved] = append(earlier[resolved], use)
	}
	return nil
}

func (u pathUse) checkKind() error {
	if u.setting == "services-dir" {
		return notAFile(u.path)
	}
	if info, err := os.Stat(u.path); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file; name the file itself", u.path)
	}
	return nil
}

// checkShared is for two uses of one path.
func (u pathUse) checkShared(other pathUse) error {
	if other.written() {
		u, other = other, u
	}
	names := []string{u.token, other.token}
	switch {
	case u.written():
		return fmt.Errorf("%s: it would overwrite the file of %s; give the sink a file of its own", u.where, other.where)
	case u.setting == "consul-bearer-token-file": // each login makes a token of its own
		return nil
	case u.setting != other.setting || slices.Contains(names, registry.RegistrationRole) && slices.Contains(names, registry.CleanupRole):
		return nil
	}
	return fmt.Errorf("%s: it is also in %s, so nothing would tell the two tokens apart; give each its own", u.where, other.where)
}

// resolve follows links, also for a file that does not exist yet.
func resolve(path string) string {
	if abs, err := filepath.Abs(path); err == nil {
		path = abs
	}
	if target, err := filepath.EvalSymlinks(path); err == nil {
		return target
	}
	if dir, err := filepath.EvalSymlinks(filepath.Dir(path)); err == nil {
		return filepath.Join(dir, filepath.Base(path))
	}
	return path
}
