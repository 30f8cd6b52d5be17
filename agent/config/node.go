package config

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"regkeep/registry/consul"
)

// NodePlaceholder stands for the Consul node's name, so that one file serves a whole fleet.
const NodePlaceholder = "{node}"

// HasNode reports whether a value differs from node to node.
func HasNode(value string) bool { return strings.Contains(value, NodePlaceholder) }

// pathSafeName is what Vault takes as the name of a role.
var pathSafeName = regexp.MustCompile(`^\w([\w.-]*\w)?$`)

// CheckNodeName refuses a name that would change the meaning of a path.
func CheckNodeName(name string) error {
	if !pathSafeName.MatchString(name) || len(name) > 128 || strings.Contains(name, "..") {
		return fmt.Errorf("the node's name %.80q cannot be part of a path; "+
			"give the node up to 128 letters, digits and _, with . and - only between them", name)
	}
	return nil
}

// UsesNode reports whether any setting was given with {node}.
func (s *Settings) UsesNode() bool { return s.usesNode }

// CheckNode returns a *consul.WrongNodeError if the settings are for another node than the agent's.
// Settings with neither {node} nor node_name fit any node.
func (s *Settings) CheckNode(agentName string) error {
	return consul.CheckNode(s.Consul.NodeName, agentName)
}

var (
	// freeText are the settings in which {node} is left as it is: it may be the shell's or another program's.
	freeText = []string{"on-rotate", "token-sink-template"}
	// sameOnEveryNode are those that the servers' shared objects are made from, or that are needed to find the name.
	sameOnEveryNode = []string{"node-name", "config-dir", "adopt-services", "services"}
)

// nodeValue is a setting that has {node}.
type nodeValue struct {
	in   origins
	name string
}

// findNode lists the settings that have {node}. A variable has none, since other tools read it too.
func findNode(from origins, blocks []*block) (found []nodeValue, err error) {
	all := []origins{from}
	for _, b := range blocks {
		all = append(all, b.from)
	}
	for _, o := range all {
		for _, name := range slices.Sorted(maps.Keys(o)) {
			switch g := o[name]; {
			case !g.explicit() || !slices.ContainsFunc(g.values, HasNode) || slices.Contains(freeText, name):
			case slices.Contains(sameOnEveryNode, name):
				return nil, o.errorf(name, "{node} is not replaced here; write the value out")
			default:
				found = append(found, nodeValue{o, name})
			}
		}
	}
	return found, nil
}

// putNode replaces {node} in all that was given, before any of it is applied. It also gives
// node_name its default, but only where the name is used: other settings fit a host of any name.
func putNode(from origins, uses []nodeValue, hostname func() (string, error)) error {
	if len(uses) == 0 {
		return nil
	}
	if from["node-name"].blank() {
		host, err := hostname()
		if err != nil {
			return fmt.Errorf("%s: read the host name for {node}: %w; set node_name", uses[0].where(), err)
		}
		from["node-name"] = given{where: uses[0].where(), values: []string{host}}
	}
	name := from["node-name"].last()
	if err := CheckNodeName(name); err != nil {
		return from.errorf("node-name", "%w", err)
	}
	for _, use := range uses {
		g := use.in[use.name]
		g.written, g.values = g.last(), slices.Clone(g.values) // a flag's values are the Loader's own
		for i, value := range g.values {
			g.values[i] = strings.ReplaceAll(value, NodePlaceholder, name)
		}
		use.in[use.name] = g
	}
	return nil
}

func (v nodeValue) where() string { return v.in.where(v.name) }

// mayName reports whether text is what pattern becomes on some node.
func mayName(pattern, text string) bool {
	quoted := strings.ReplaceAll(regexp.QuoteMeta(pattern), regexp.QuoteMeta(NodePlaceholder), `.+`)
	matched, err := regexp.MatchString("(?i)^"+quoted+"$", text)
	return matched || err != nil
}
