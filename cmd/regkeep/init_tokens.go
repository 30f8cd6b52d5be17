package main

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"regkeep/agent/config"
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
	settings, err := config.Describe(p.Config)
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
		if err := checkVaultPath(creds); creds != "" && err != nil {
			return fmt.Errorf("%s: the %s token: %w", p.Config, t.Name, err)
		}
		p.vaultPaths = append(p.vaultPaths, creds)
	}
	if len(p.VaultPaths()) == 0 {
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

// vaultRules lets a login get tokens from a path that checkVaultPath admits, and renew and revoke
// their leases. The default policy allows renewals too, unless another policy has narrowed it.
func vaultRules(creds string) string {
	const onLeases = `{
  capabilities      = ["update"]
  denied_parameters = { lease_id = [], url_lease_id = [] }
}`
	return fmt.Sprintf(`
path "%[1]s" {
  capabilities = ["read"]
}
path "sys/leases/renew/%[1]s/*" %[2]s
path "sys/leases/revoke/%[1]s/*" %[2]s`, creds, onLeases)
}

// RolesPolicy names the Vault policy of a block's roles. Vault keeps such names in lower case.
func (p *parameters) RolesPolicy() string { return strings.ToLower("regkeep-" + p.Name) }

// takeRoles works out the roles of a block that has a token for each service.
func (p *parameters) takeRoles(dataDirGiven bool) error {
	settings, err := config.Describe(p.Config)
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
	switch {
	case err != nil:
		return err
	case service != strings.ToLower(service):
		return fmt.Errorf("a service identity has no capitals, so the role of %q needs a Consul policy of its own; name the other services with -service", service)
	case checkVaultPath(creds) != nil || path.Base(path.Dir(creds)) != "creds":
		return errors.New("-config: vault_creds is not of the form consul/creds/svc-{service}")
	}
	p.Roles = append(p.Roles, serviceRole{path.Join(creds, "../../roles", path.Base(creds)), creds, service})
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
