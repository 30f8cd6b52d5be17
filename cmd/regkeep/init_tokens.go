package main

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"regkeep/agent/config"
	"regkeep/agent/policy"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/datadir"
	"regkeep/tokens"
)

// takeTokens fills in what a document needs to know of the named tokens.
func (p *parameters) takeTokens(doc document, configGiven bool) error {
	needsConfig := configGiven || p.Name != "" || doc.name == "systemd-tokens"
	if doc.printsConfigPath() || !needsConfig {
		if doc.name == "policy-token" {
			return p.takeRules(config.Token{}, false, "")
		}
		return nil
	}
	settings, err := p.describe(doc)
	if err != nil {
		return err
	}
	tokens := settings.Tokens()
	p.AgentSlots = p.AgentSlots || len(settings.SlotNames()) > 0
	p.FleetPrefix = cmp.Or(p.FleetPrefix, settings.FleetPrefix)
	p.ConsulNamespace = cmp.Or(p.ConsulNamespace, settings.Consul.Namespace)
	if err := checkMethod(p.ConsulNamespace); p.ConsulNamespace != "" && err != nil {
		return fmt.Errorf("%s: consul_namespace: %w", p.Config, err)
	}
	switch doc.name {
	case "policy-vault":
		return p.takeVaultPaths(tokens)
	case "systemd-tokens":
		return p.takeSinks(settings)
	case "policy-token":
		t, err := p.namedToken(tokens)
		if err != nil {
			return err
		}
		if t.PerService() {
			return fmt.Errorf("-name: the %s block has a token for each service, which needs no Consul policy; see regkeep init vault-roles", t.Name)
		}
		return p.takeRules(t, settings.CleanupToken() == p.Name, settings.DefaultSlotWriter)
	}
	return nil
}

// describe reads -config. Where a document has the settings' paths in it, {node} is replaced: by -node, by
// node_name, or in a unit as the daemon on this machine would.
func (p *parameters) describe(doc document) (*config.Settings, error) {
	settings, err := config.Describe(p.Config)
	if err != nil || !settings.UsesNode() {
		return settings, err
	}
	needsNode := func(t config.Token) bool {
		return p.printsFor(doc, settings, t) && config.HasNode(t.VaultCreds()+t.ServicesDir)
	}
	p.Node = cmp.Or(p.Node, settings.Consul.NodeName)
	switch {
	case p.Node != "" || doc.format == formatUnit:
		return settings.ForNode(p.Node)
	case slices.ContainsFunc(settings.Tokens(), needsNode):
		return nil, fmt.Errorf("%s has {node} in a token's paths, so this differs for each node; give -node NAME",
			p.Config)
	}
	return settings, nil
}

// printsFor reports whether a document has something of a token in it.
func (p *parameters) printsFor(doc document, settings *config.Settings, t config.Token) bool {
	switch doc.name {
	case "policy-cleanup":
		return t.Name == settings.CleanupToken()
	case "policy-fleet", "policy-audit":
		return false
	case "policy-token":
		return t.Name == p.Name
	}
	return t.PerService() == (doc.name == "vault-roles")
}

// namedToken returns the one of the tokens that -name names.
func (p *parameters) namedToken(tokens []config.Token) (config.Token, error) {
	var names []string
	for _, t := range tokens {
		if t.Name == p.Name {
			return t, nil
		}
		names = append(names, t.Name)
	}
	return config.Token{}, fmt.Errorf("-name: give one of the tokens in %s: %s", p.Config, strings.Join(names, ", "))
}

func (p *parameters) takeVaultPaths(tokens []config.Token) error {
	for _, t := range tokens {
		if t.PerService() {
			continue // init vault-roles prints a policy for just the roles that exist
		}
		creds := strings.Trim(t.VaultCreds(), "/")
		if err := policy.CheckVaultPath(creds); creds != "" && err != nil {
			return fmt.Errorf("%s: the %s token: %w", p.Config, t.Name, err)
		}
		p.vaultPaths = append(p.vaultPaths, creds)
	}
	if len(p.allVaultPaths()) == 0 {
		return fmt.Errorf("-config: no token in %s comes from Vault; give one vault_creds", p.Config)
	}
	return nil
}

func (p *parameters) takeSinks(settings *config.Settings) error {
	files, groups := []string{settings.AgentTokensFile}, []string{}
	for _, t := range settings.Tokens() {
		files, groups = append(files, t.TokenSink), append(groups, t.TokenSinkGroup)
	}
	for _, file := range distinct(files) {
		if err := cmp.Or(checkText(file), formatUnit.admits(file), checkPath(path.Dir(file))); err != nil {
			return fmt.Errorf("%s: the directory of %q: %w", p.Config, file, err)
		}
		p.SinkDirs = distinct(append(p.SinkDirs, path.Dir(file)))
	}
	p.SinkGroups = distinct(groups)
	for _, group := range p.SinkGroups {
		if checkUser(group) != nil {
			return fmt.Errorf("%s: systemd would not take the group %q; give its number", p.Config, group)
		}
	}
	if len(p.SinkDirs) == 0 {
		return errors.New("-config: " + p.Config + " has no token_sink and no agent_tokens_file, so the service needs no drop-in")
	}
	return nil
}

// serviceRole is the Vault role of one service.
type serviceRole struct{ Path, Creds, Service string }

// rolesPolicy names the Vault policy of a block's roles. Vault keeps such names in lower case.
// With -node it is that node's, since its roles may be.
func (p *parameters) rolesPolicy() string {
	return strings.ToLower(strings.TrimSuffix("regkeep-"+p.Name+"@"+p.Node, "@"))
}

// takeRoles works out the roles of a block that has a token for each service.
func (p *parameters) takeRoles(doc document, dataDirGiven bool) error {
	settings, err := p.describe(doc)
	if err != nil {
		return err
	}
	blocks := slices.DeleteFunc(slices.Clone(settings.Tokens()), func(t config.Token) bool { return !t.PerService() })
	if len(blocks) == 0 {
		return fmt.Errorf(`-config: no token in %s has one for each service; give a block vault_creds = "consul/creds/svc-{service}"`, p.Config)
	}
	if len(blocks) == 1 {
		p.Name = cmp.Or(p.Name, blocks[0].Name)
	}
	block, err := p.namedToken(blocks)
	if err != nil {
		return err
	}
	if p.Node != "" {
		if err := config.CheckNodeName(p.Node); err != nil {
			return fmt.Errorf("-node: %w", err)
		}
	}
	if len(p.Services) == 0 {
		p.Services = slices.Clone(block.Services)
	}
	if len(p.Services) == 0 {
		if !dataDirGiven {
			p.ConsulDataDir = cmp.Or(settings.ConsulDataDir, p.ConsulDataDir)
		}
		p.Services, err = servicesOnNode(p.ConsulDataDir, block.AdoptServices)
		if err != nil {
			return fmt.Errorf("%w; name the services with -service", err)
		}
	}
	slices.Sort(p.Services)
	for _, service := range slices.Compact(p.Services) {
		if err := p.addRole(block.VaultCreds(), service); err != nil {
			return err
		}
	}
	return nil
}

// addRole refuses any name that a shell or Consul's service identities would not take as it is.
func (p *parameters) addRole(template, service string) error {
	creds, err := tokens.ServicePath(template, service)
	mount, role, isPlain := policy.SplitCreds(creds)
	switch {
	case err != nil:
		return err
	case service != strings.ToLower(service):
		return fmt.Errorf("a service identity has no capitals, so the role of %q needs a Consul policy of its own; name the other services with -service", service)
	case !isPlain:
		return errors.New("-config: vault_creds is not of the form consul/creds/svc-{service}")
	}
	p.Roles = append(p.Roles, serviceRole{mount + "/roles/" + role, creds, service})
	return nil
}

// servicesOnNode leaves out sidecars, which go with their parents.
func servicesOnNode(dataDir string, adopted scope.Globs) (names []string, err error) {
	contents, err := datadir.Dir{Path: dataDir}.Read()
	if err != nil {
		return nil, err
	}
	for _, e := range contents.Entries {
		if name := e.OwnerName(); e.Kind == registry.KindService && adopted.Match(name) {
			names = append(names, name)
		}
	}
	if len(names) == 0 {
		return nil, fmt.Errorf("%s has no service that the block adopts", dataDir)
	}
	return names, nil
}
