package model

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"regkeep/agent/config"
	"regkeep/registry"
	"regkeep/tokens"
)

// builder is one run of Build.
type builder struct {
	Model
	settings *config.Settings
	options  Options
	servers  Servers
	added    map[string]bool // by kind and name
}

// Build works out the objects for the nodes in the options. The settings are those of config.Describe, with
// {node} still in them. An error is one line that names the setting or the flag to change.
func Build(settings *config.Settings, options Options, servers Servers) (*Model, error) {
	if err := cmp.Or(options.complete(), checkSettings(settings)); err != nil {
		return nil, err
	}
	b := &builder{settings: settings, options: options, servers: servers, added: map[string]bool{}}
	b.VaultNamespace = settings.Vault.Namespace
	needs, err := b.needs()
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(b.checkNames(needs), b.addEngines(needs)); err != nil {
		return nil, err
	}
	for _, node := range options.Nodes {
		if err := b.addNode(node, needs); err != nil {
			return nil, err
		}
	}
	return &b.Model, nil
}

// checkSettings refuses what the objects cannot be made for.
func checkSettings(s *config.Settings) error {
	switch {
	case !registry.SameNamespace(s.Consul.Partition, ""):
		return errors.New("consul_partition: setup makes objects in the default partition only; " +
			"print the policies with regkeep init, and create them in that partition")
	case s.Consul.Namespace != "" && !isConsulName(s.Consul.Namespace):
		return errors.New("consul_namespace: give one name for all nodes, of letters, digits, _ and -")
	case isPerNode(s.Vault.Namespace), isPerNode(s.FleetPrefix):
		return errors.New("the nodes share their vault_namespace and their fleet_prefix; take {node} out of those")
	}
	return nil
}

// isNew reports whether an object is still to be added, and counts it as added.
func (b *builder) isNew(kind, name string) bool {
	key := kind + " " + name
	was := b.added[key]
	b.added[key] = true
	return !was
}

func (b *builder) note(format string, args ...any) {
	if text := fmt.Sprintf(format, args...); b.isNew("note", text) {
		b.Notes = append(b.Notes, text)
	}
}

func (b *builder) checkNames(needs []need) error {
	var roles, methods []claim
	for _, n := range needs {
		switch {
		case n.creds != "":
			roles = append(roles, newClaim(n.creds, n.name()))
		case n.token.Issued(tokens.ByConsul):
			// Consul gives a login the roles of every rule that it matches.
			methods = append(methods, newClaim(n.method(), n.name()))
		}
	}
	return cmp.Or(
		checkClaims("vault_creds", roles, b.options.Nodes),
		checkClaims("consul_login_method", methods, b.options.Nodes),
	)
}

func (b *builder) addNode(name string, needs []need) error {
	if !b.isNew("node", name) {
		return nil
	}
	if _, err := b.settings.ForNode(name); err != nil { // its daemon would refuse them
		return err
	}
	var paths []string
	for _, n := range needs {
		var err error
		switch {
		case n.creds != "":
			paths, err = append(paths, n.creds), b.addVaultRole(name, n)
		case n.token.Issued(tokens.ByConsul):
			err = b.addConsulLogin(name, n)
		default:
			b.addLastingToken(name, n)
		}
		if err != nil {
			return fmt.Errorf("the %s token: %w", n.name(), err)
		}
	}
	b.Nodes = append(b.Nodes, Node{Name: name})
	if len(paths) == 0 {
		return nil
	}
	slices.Sort(paths)
	return b.addVaultLogin(&b.Nodes[len(b.Nodes)-1], paths)
}

// addLastingToken confines the token whatever its file is called, since each node has a file of its own.
func (b *builder) addLastingToken(node string, n need) {
	name := ownName(node+"-"+n.name(), "file", node, n.name())
	b.ConsulTokens = append(b.ConsulTokens, ConsulToken{
		Node: node, Name: n.name(), Grant: b.grant(node, name, n),
		Description: fmt.Sprintf("%s It is the %s token.", mark(node), n.name()),
	})
}
