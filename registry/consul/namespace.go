package consul

import (
	"slices"

	"regkeep/registry"
)

// IsNamespaced reports whether Consul Enterprise keeps a kind of resource in namespaces, as far as
// regkeep asks about it. Nodes, agents and the mesh are outside them.
func IsNamespaced(resource string) bool {
	return slices.Contains([]string{"service", "key", "session"}, resource)
}

// inAllNamespaces is the query that also reaches the default namespace, if the client keeps to
// another. It ends where a parameter can follow.
func (c *Client) inAllNamespaces() string {
	if registry.SameNamespace(c.namespace, "") {
		return ""
	}
	return "ns=" + allNamespaces + "&"
}

// placedRight is a right as it is asked about. Consul ignores that request's ns and partition
// parameters, and takes both from each item.
type placedRight struct {
	Right
	Namespace string `json:",omitempty"`
	Partition string `json:",omitempty"`
}

func (c *Client) placed(rights []Right) []placedRight {
	list := make([]placedRight, len(rights))
	for i, right := range rights {
		list[i] = placedRight{Right: right, Partition: c.partition}
		if IsNamespaced(right.Resource) {
			list[i].Namespace = c.namespace
		}
	}
	return list
}
