package config

import (
	"fmt"
	"strings"

	"regkeep/registry"
	"regkeep/tokens"
)

// checkPerService checks a block that has a token for each service, or needs to.
func (s *Settings) checkPerService(t *block, list []*block) error {
	creds := strings.Trim(t.VaultCreds(), "/")
	before, after, _ := strings.Cut(creds, tokens.ServicePlaceholder)
	bad := func(text string) error { return t.from.errorf("vault-creds", "%s", text) }
	switch {
	case strings.ContainsAny(before+after, "{}") || strings.Contains(after, "/"):
		return bad("only {service} is replaced, once and in the role's name; write a path such as consul/creds/svc-{service}")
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
