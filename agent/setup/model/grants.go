package model

import (
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"regkeep/agent/config"
	"regkeep/agent/policy"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens"
	"regkeep/tokens/rolename"
)

// need is one token that each node needs: that of a block, or of one service of a block.
type need struct {
	token   config.Token
	service string // "" unless the block has a token for each service
	creds   string // the path in Vault, with the service in it; "" for another source
}

func (n need) name() string {
	if n.service != "" {
		return rolename.OfService(n.token.Name, n.service)
	}
	return n.token.Name
}

// method is the auth method of a token that comes from a login at Consul.
func (n need) method() string { return n.token.Args[0] }

func (b *builder) needs() (needs []need, err error) {
	for _, t := range b.settings.Tokens() {
		if t.Kind == nil {
			continue
		}
		more, err := b.needsOf(t)
		if err != nil {
			return nil, fmt.Errorf("the %s token: %w", t.Name, err)
		}
		needs = append(needs, more...)
		b.ExistingPolicies = append(b.ExistingPolicies, t.Policies...)
	}
	if len(needs) == 0 {
		return nil, errors.New("no token in the settings has a source; " +
			"give one vault_creds, consul_login_method or token_file, as regkeep init config does")
	}
	b.ExistingPolicies = sortedSet(b.ExistingPolicies)
	return needs, nil
}

func sortedSet(list []string) []string { return slices.Compact(slices.Sorted(slices.Values(list))) }

func (b *builder) needsOf(t config.Token) (needs []need, err error) {
	if i := slices.IndexFunc(t.Policies, func(name string) bool { return HasOwnName(name) }); i >= 0 {
		return nil, fmt.Errorf("policies: %s is named as setup's own are; name a policy that you have made", t.Policies[i])
	}
	if !t.PerService() {
		return []need{{token: t, creds: strings.Trim(t.VaultCreds(), "/")}}, b.checkRules(t)
	}
	adoptedByName := slices.DeleteFunc(slices.Clone(t.AdoptServices), isPattern)
	for _, service := range sortedSet(slices.Concat(t.Services, adoptedByName)) {
		creds, err := tokens.ServicePath(t.VaultCreds(), service)
		if err != nil {
			return nil, err
		}
		needs = append(needs, need{token: t, service: service, creds: creds})
	}
	if len(needs) == 0 {
		return nil, errors.New(`each service needs a role in Vault; name them in its block, as in services = ["web"]`)
	}
	return needs, nil
}

// checkRules refuses a token whose rights do not follow from the settings, or that the daemon would not use.
func (b *builder) checkRules(t config.Token) error {
	const nameThem = `name them in its block, as in services = ["web"]`
	var rules policy.Policy
	err := rules.AllowToken(b.settings, t)
	hasFiles := t.ServicesDir != "" || slices.Contains(t.AgentSlots, consul.SlotConfigFile)
	namesServices := t.Name == registry.RegistrationRole || len(t.Services)+len(t.Policies) > 0
	switch _, isBadPattern := errors.AsType[policy.PatternError](err); {
	case isBadPattern:
		return fmt.Errorf("%w; end the pattern at its first *, or list its services: %s", err, nameThem)
	case err != nil:
		return err
	case hasFiles && !namesServices:
		return errors.New("setup does not read the files that define its services; " + nameThem)
	case len(rules.Rules) == 0 && !namesServices:
		return errors.New("nothing says which services it is for; " + nameThem + ", or give it policies")
	}
	return rules.CheckSlots(t, b.settings.DefaultSlotWriter)
}

// validIdentityName is what Consul takes as the name in a service identity or a node identity.
var validIdentityName = regexp.MustCompile(`^[a-z0-9]([a-z0-9_-]*[a-z0-9])?$`)

// grant returns what a token is given. It adds a policy of that name, unless an identity has just its rules.
func (b *builder) grant(owner, policyName string, n need) Grant {
	rules := policy.Policy{Node: owner}
	if n.service != "" {
		rules.AllowServiceIdentity(n.service)
	} else {
		_ = rules.AllowToken(b.settings, n.token) // checkRules has seen it succeed
	}
	if rules.Allows(consul.Right{Resource: "node_prefix", Access: "write"}) {
		b.note("Every node's %s token has the same rights, so one that is stolen can remove any node. "+
			"To confine each to its node, put {node} in %s.", n.name(), b.confiningKey(n))
	}
	if rules.Allows(consul.Right{Resource: "acl", Access: "write"}) {
		b.note("Consul's replication needs acl:write, so the %s token can give itself any right. "+
			"Use these settings only for the servers of a secondary datacenter.", n.name())
	}
	var grant Grant
	inDefault := registry.SameNamespace(b.settings.Consul.Namespace, "")
	switch {
	case inDefault && validIdentityName.MatchString(n.service):
		grant.ServiceIdentity = n.service
	case inDefault && rules.IsNodeIdentity() && b.canIdentify(owner):
		grant.NodeIdentity = NodeIdentity{owner, b.servers.Datacenter}
	case len(rules.Rules) > 0:
		b.addPolicy(owner, policyName, rules.Text(b.settings.Consul.Namespace))
		return Grant{Policies: append([]string{policyName}, sortedSet(n.token.Policies)...)}
	}
	grant.Policies = append([]string{b.addMarkPolicy(n.token)}, sortedSet(n.token.Policies)...)
	return grant
}

// addMarkPolicy adds a shared policy without rules, which shows that setup made a role that needs no other.
// Each source has its own, so that removing one fleet takes no policy from the roles of another.
func (b *builder) addMarkPolicy(t config.Token) (name string) {
	source := strings.Trim(t.Args[0], "/")
	label := strings.NewReplacer("{", "", "}", "").Replace(path.Base(source))
	name = ownName("mark-"+label, "mark", b.VaultNamespace, source)
	b.addPolicy("", name, "# It allows nothing. It marks what setup has made, where that has no other policy.\n")
	return name
}

func (b *builder) confiningKey(n need) string {
	if n.creds != "" {
		return "its vault_creds"
	}
	return "-bound-claim or -service-account"
}

func (b *builder) canIdentify(node string) bool {
	return b.servers.consulIsAtLeast("1.8.1") && b.servers.Datacenter != "" && validIdentityName.MatchString(node)
}

func (b *builder) addPolicy(owner, name, rules string) {
	if b.isNew("Consul policy", name) {
		b.ConsulPolicies = append(b.ConsulPolicies, ConsulPolicy{owner, name, mark(owner), rules})
	}
}
