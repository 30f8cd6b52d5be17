package config

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens"
)

// checkTokens checks what the settings say of the named tokens. It looks at no file.
func (s *Settings) checkTokens(from origins, list []*block) error {
	slotAt := map[string]string{}
	for _, t := range list {
		if err := cmp.Or(t.check(), s.checkPerService(t, list)); err != nil {
			return err
		}
		for _, slot := range t.AgentSlots {
			if other, taken := slotAt[slot]; taken {
				return t.from.errorf("agent-slots", "the slot %q is also in %s; a slot holds one token, so keep one of them", slot, other)
			}
			slotAt[slot] = t.from.where("agent-slots")
		}
	}
	for _, row := range append(new(Token).useKeys(), setting{name: "adopt"}) {
		if !from[row.name].blank() && s.index(registry.RegistrationRole) < 0 {
			return from.errorf(row.name, "it is for the registration token, and there is none; give -token-file or -vault-creds, or use the keys of a token block")
		}
	}
	if writer := s.DefaultSlotWriter; writer != "" && writer != s.SlotNames()[consul.SlotDefault] {
		return from.errorf("default-slot-writer",
			`no token named %.80q has "default" in its agent_slots; name the one that has, or remove this setting`, writer)
	}
	switch {
	case s.AgentTokensFile == "":
	case len(slotAt) == 0:
		return from.errorf("agent-tokens-file", `no token has agent_slots, so it would be empty; give one agent_slots = ["agent"]`)
	case filepath.Ext(s.AgentTokensFile) != ".json":
		return from.errorf("agent-tokens-file", "Consul takes it for JSON only if its name ends in .json; rename it")
	}
	return nil
}

func (b *block) check() error {
	if b.Name == registry.CleanupRole && len(b.Services) > 0 {
		return b.from.errorf("services", "the cleanup token has no entries; put this in the block of another token")
	}
	for _, row := range b.useKeys() {
		switch {
		case b.Name == registry.CleanupRole && !b.from[row.name].blank():
			return b.from.errorf(row.name,
				"the cleanup token is never handed on, and has no entries; put this in the block of another token")
		case strings.HasPrefix(row.name, "token-sink-") && row.value.String() != "" && b.TokenSink == "":
			return b.from.errorf(row.name, "it needs token_sink too; name the file to write")
		}
	}
	return nil
}

// checkIssuer checks that a token's issuer can be reached.
func (s *Settings) checkIssuer(t *block) error {
	switch {
	case !t.Issued(tokens.ByVault):
	case s.Vault.Addr == "":
		return t.from.errorf(t.Kind.Keys[0].Name, "no Vault address is set; give -vault-addr or VAULT_ADDR")
	case s.Vault.needsVariable() && s.Vault.Login.Token.IsZero():
		return t.from.errorf(t.Kind.Keys[0].Name, "no Vault login is set; give -vault-token-file, "+
			"or -vault-role-id-file with -vault-secret-id-file, or -vault-auth, or VAULT_TOKEN")
	}
	return nil
}

// givenPath is one setting's use of a file or a directory.
type givenPath struct {
	path
	resolved       string
	setting, where string
	token          string // the name that it belongs to, if any
}

// givenPaths lists the node's paths, and then those of each token.
func (s *Settings) givenPaths(from origins, list []*block) (paths []givenPath) {
	node := &block{from: from, keys: append([]setting{{name: "config", value: file(&s.File)}}, s.nodeKeys()...)}
	for _, b := range append([]*block{node}, list...) {
		for _, row := range b.keys {
			if value, isPath := row.value.(path); isPath && value.String() != "" {
				where := b.from.where(row.name)
				paths = append(paths, givenPath{value, resolve(value.String()), row.name, where, b.Name})
			}
		}
	}
	return paths
}

// checkPaths lets files be missing: whoever writes them may start later.
func (s *Settings) checkPaths(from origins, list []*block) error {
	earlier := map[string][]givenPath{}
	for _, p := range s.givenPaths(from, list) {
		if err := p.checkKind(); err != nil {
			return fmt.Errorf("%s: %w", p.where, err)
		}
		for _, other := range earlier[p.resolved] {
			if err := p.checkShared(other); err != nil {
				return err
			}
		}
		earlier[p.resolved] = append(earlier[p.resolved], p)
	}
	return nil
}

func (p path) checkKind() error {
	if p.use == directory {
		return notAFile(p.String())
	}
	if info, err := os.Stat(p.String()); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file; name the file itself", p)
	}
	return nil
}

// checkShared is for two uses of one path.
func (p givenPath) checkShared(other givenPath) error {
	if other.use == written {
		p, other = other, p
	}
	names := []string{p.token, other.token}
	switch {
	case p.use == written:
		return fmt.Errorf("%s: it would overwrite the file of %s; give the sink a file of its own", p.where, other.where)
	case p.use == readByMany, p.setting != other.setting:
		return nil
	case slices.Contains(names, registry.RegistrationRole) && slices.Contains(names, registry.CleanupRole):
		return nil
	}
	return fmt.Errorf("%s: it is also in %s, so nothing would tell the two tokens apart; give each its own",
		p.where, other.where)
}

// resolve follows links, also for a file that does not exist yet.
func resolve(path string) string {
	if abs, err := filepath.Abs(path); err == nil {
		path = abs
	}
	if target, err := filepath.EvalSymlinks(path); err == nil {
		return target
	}
	if dir := filepath.Dir(path); dir != path {
		return filepath.Join(resolve(dir), filepath.Base(path))
	}
	return path
}

// checkPerService checks a block that has a token for each service, or needs to.
func (s *Settings) checkPerService(t *block, list []*block) error {
	creds := strings.ReplaceAll(strings.Trim(t.VaultCreds(), "/"), NodePlaceholder, "node")
	before, after, _ := strings.Cut(creds, tokens.ServicePlaceholder)
	bad := func(text string) error { return t.from.errorf("vault-creds", "%s", text) }
	switch {
	case strings.ContainsAny(before+after, "{}") || strings.Contains(after, "/"):
		return bad("only {node} and {service} are replaced, the second once and in the role's name; " +
			"write a path such as consul/creds/svc-{service}")
	case !t.PerService() && t.ExtendWorkloads:
		return t.from.errorf("extend-workloads", `it lends a service its own token; give this block vault_creds = "consul/creds/svc-{service}"`)
	case !t.PerService():
		return nil
	case t.Name == registry.RegistrationRole || t.Name == registry.CleanupRole:
		return bad("the " + t.Name + " token is one token; put {service} in a block of another name")
	case s.CleanupToken() == "":
		return bad(`a service's token cannot read the node; add a token "cleanup"`)
	}
	for _, row := range t.useKeys() {
		if row.name != "adopt-services" && !t.from[row.name].blank() {
			return t.from.errorf(row.name, "it is for one token, and this block has one for each service; put it in another block")
		}
	}
	for _, other := range list {
		// Whoever may register a service of the right name would be moved to that token.
		if other.Name != t.Name && mayReach(t.VaultCreds(), other.VaultCreds()) {
			return bad(fmt.Sprintf("a service's name could lead to the role of the %s token; give the services' roles a prefix of their own, as in consul/creds/svc-{service}", other.Name))
		}
	}
	return nil
}

// mayReach reports whether some service's path under a template may be another token's path, or
// that of another service under another template.
func mayReach(template, other string) bool {
	template, other = strings.ToLower(strings.Trim(template, "/")), strings.ToLower(strings.Trim(other, "/"))
	prefix, suffix, _ := strings.Cut(template, tokens.ServicePlaceholder)
	otherPrefix, otherSuffix, perService := strings.Cut(other, tokens.ServicePlaceholder)
	if !perService {
		return strings.HasPrefix(other, prefix) && strings.HasSuffix(other, suffix)
	}
	return template != other && strings.HasPrefix(otherPrefix, prefix) && (strings.HasSuffix(otherSuffix, suffix) || strings.HasSuffix(suffix, otherSuffix))
}

// checkAdoption is for the commands that adopt.
func (s *Settings) checkAdoption(t *block, command Command) error {
	switch {
	case !t.PerService() || command == Cleanup:
	case len(t.AdoptServices) == 0:
		return t.from.errorf("vault-creds", `nothing says which services get a token; add adopt_services, such as ["*"]`)
	case t.ExtendWorkloads && s.Gateway == "":
		return t.from.errorf("extend-workloads", "it works at the gateway; set gateway, and point Nomad at it")
	case t.ExtendWorkloads && s.Nomad.Addr == "":
		return t.from.errorf("extend-workloads", "only Nomad can say when an extension must end; set nomad_addr")
	}
	return nil
}
