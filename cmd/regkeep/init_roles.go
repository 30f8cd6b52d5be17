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
