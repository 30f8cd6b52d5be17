package doctor

import (
	"context"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"regkeep/agent/config"
	"regkeep/agent/policy"
	"regkeep/registry"
	"regkeep/registry/consul"
)

const excessCheck = "excess-permission"

// checkExcess warns of the rights that a token has beyond those that regkeep setup would give it. Consul shows
// a token none of its rules, so this asks about every name at once and about this node, but about no other name.
func (e *checker) checkExcess(ctx context.Context, t config.Token) {
	token := e.tokens[t.Name]
	// The rules of a block's own policies cannot be read, and nothing is known to be unused without the entries.
	if token == nil || len(t.Policies) > 0 || !e.entriesListed {
		return
	}
	meant := e.meantPolicy(t)
	excess, err := e.consul.Has(ctx, *token, slices.DeleteFunc(e.widestRights(), meant.Allows)...)
	if err == nil && len(excess) > 0 { // what every caller has is not the token's doing
		excess, err = e.consul.Lacks(ctx, consul.Anonymous(), excess...)
	}
	switch {
	case err != nil:
		e.addFor(t.Name, Unknown, excessCheck,
			fmt.Sprintf("it is unknown whether the %s token has a right too many: %v", t.Name, err), "")
	case len(excess) > 0:
		e.addFor(t.Name, Warning, excessCheck,
			fmt.Sprintf("the %s token has rights that the settings give it no use for: %s", t.Name, spell(excess)),
			"take them out of its policy; if they are meant, name the policy that has them in its block's policies")
	}
}

// meantPolicy returns the most that a token may be meant to have.
func (e *checker) meantPolicy(t config.Token) *policy.Policy {
	meant := &policy.Policy{}
	if namesNode(t.VaultCreds(), e.self.Node) {
		meant.Node = e.self.Node
	}
	t.AdoptServices = slices.Clone(t.AdoptServices)
	for i, pattern := range t.AdoptServices { // a rule can match only up to the first *
		if prefix, _, isPattern := strings.Cut(pattern, "*"); isPattern {
			t.AdoptServices[i] = prefix + "*"
		}
	}
	if meant.AllowToken(e.settings, t) != nil { // no rule can name one of its services, so it needs them all
		t.Services, t.AdoptServices = nil, []string{"*"}
		_ = meant.AllowToken(e.settings, t)
	}
	if e.hasNodeChecks(t.Name) {
		meant.AllowNodeChecks()
	}
	return meant
}

// namesNode reports whether a role is named after the node, and so is not one that nodes share.
func namesNode(creds, node string) bool {
	return regexp.MustCompile(`(^|[_.-])` + regexp.QuoteMeta(node) + `($|[_.-])`).MatchString(path.Base(creds))
}

// hasNodeChecks reports whether a token must move or register a node-level check.
func (e *checker) hasNodeChecks(name string) bool {
	for _, entry := range e.Entries {
		file := e.files[entry.Key]
		isNodeCheck := entry.Kind != registry.KindService && (file == nil || !file.Maintenance)
		if entry.InScope && entry.Role == name && isNodeCheck {
			return true
		}
	}
	return false
}

// widestRights lists what a token could do harm with. The mesh's rights are left out: a mesh gateway needs them.
func (e *checker) widestRights() []consul.Right {
	rights := []consul.Right{{Resource: "acl", Access: "read"}, e.onNode("node", "write"), e.onNode("agent", "write")}
	for _, resource := range []string{"acl", "operator", "keyring"} {
		rights = append(rights, consul.Right{Resource: resource, Access: "write"})
	}
	for _, resource := range []string{"node", "agent", "service", "key", "session", "event", "query"} {
		rights = append(rights, consul.Right{Resource: resource, Segment: consul.AnyName, Access: "write"})
	}
	return rights
}

// spell lists rights for people, without those that another of them includes.
func spell(rights []consul.Right) string {
	var words []string
	for _, r := range rights {
		onAll := consul.Right{Resource: r.Resource, Segment: consul.AnyName, Access: r.Access}
		toWrite := consul.Right{Resource: r.Resource, Segment: r.Segment, Access: "write"}
		switch {
		case r == onAll:
			words = append(words, fmt.Sprintf("%s on every %s", r.Access, r.Resource))
		case slices.Contains(rights, onAll), r != toWrite && slices.Contains(rights, toWrite):
		case r.Segment == "":
			words = append(words, r.Resource+":"+r.Access)
		default:
			words = append(words, fmt.Sprintf("%s on the %s %s", r.Access, r.Resource, r.Segment))
		}
	}
	return strings.Join(words, ", ")
}
