package policy

import (
	"fmt"
	"strings"

	"regkeep/registry"
	"regkeep/registry/consul"
)

// Text writes the rules in Consul's language, each after its reason. namespace is the setting consul_namespace.
// Go quotes printable text as HCL 1 reads it.
func (p *Policy) Text(namespace string) string {
	var outside, inside []string
	for _, r := range p.Rules {
		if registry.SameNamespace(namespace, "") || !consul.IsNamespaced(strings.TrimSuffix(r.Resource, "_prefix")) {
			outside = append(outside, r.text(""))
			continue
		}
		inside = append(inside, r.text("  "))
		if r.ForSlot { // a slot only reads services, although another use may write them
			r.Access, r.Reason = "read", "The agent keeps to no namespace."
			outside = append(outside, r.text(""))
		}
	}
	if len(inside) > 0 {
		nodes := Rule{
			Right:  consul.Right{Resource: "node_prefix", Access: "read"},
			Reason: "Consul hides this namespace's rows unless their node can be read in it.",
		}
		const advice = "# Create this policy in the default namespace. Only there can it have rules outside this block."
		outside = append(outside,
			fmt.Sprintf("%s\nnamespace %q {\n%s\n%s}\n", advice, namespace, nodes.text("  "), strings.Join(inside, "\n")))
	}
	return strings.Join(outside, "\n")
}

func (r Rule) text(indent string) string {
	lines := "# " + strings.ReplaceAll(r.Reason, "\n", "\n# ") + "\n"
	if r.Resource == "acl" || r.Resource == "operator" { // these have no names
		lines += fmt.Sprintf("%s = %q", r.Resource, r.Access)
	} else {
		lines += fmt.Sprintf("%s %q {\n  policy = %q\n}", r.Resource, r.Segment, r.Access)
	}
	return indent + strings.ReplaceAll(lines, "\n", "\n"+indent) + "\n"
}
