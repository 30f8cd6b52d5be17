package model

import (
	"crypto/sha256"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"regkeep/agent/config"
)

func isPerNode(template string) bool { return config.HasNode(template) }

func isPattern(text string) bool { return strings.Contains(text, "*") }

func expand(template, node string) string {
	return strings.ReplaceAll(template, config.NodePlaceholder, node)
}

// ownerOf returns the Node of the object that a template names for a node.
func ownerOf(template, node string) string {
	if isPerNode(template) {
		return node
	}
	return ""
}

const markText = "Made by regkeep setup"

// mark is the first sentence of the description of each object that can have one.
func mark(node string) string {
	if node == "" {
		return markText + "."
	}
	return fmt.Sprintf("%s for the node %q.", markText, node)
}

var markPattern = regexp.MustCompile(`^(?:# )?` + markText + `(?: for the node "([^"]+)")?\.`)

// Marked reports whether setup wrote a description, or the rules of a Vault policy, and for which node.
// The node is "" for a shared object.
func Marked(text string) (node string, ok bool) {
	match := markPattern.FindStringSubmatch(text)
	if match == nil {
		return "", false
	}
	return match[1], true
}

// NamePrefix begins the name of each policy and Consul role that setup makes.
const NamePrefix = "regkeep-setup"

// HasOwnName reports whether any of the policies is named as setup names its own.
func HasOwnName(policies ...string) bool {
	return slices.ContainsFunc(policies, ownNamePattern.MatchString)
}

var (
	ownNamePattern = regexp.MustCompile(`^` + NamePrefix + `-[a-z0-9_-]*-[0-9a-f]{8}$`)
	notInNames     = regexp.MustCompile(`[^a-z0-9_-]+`)
)

// ownName returns a name that Consul and Vault both take as it is. They ignore case, and Consul takes no dot
// and at most 127 characters. So the label is only for people, and a hash of the key tells objects apart.
func ownName(label string, key ...string) string {
	const longestLabel = 96
	label = notInNames.ReplaceAllString(strings.ToLower(label), "-")
	sum := sha256.Sum256([]byte(strings.Join(key, "\x00")))
	return fmt.Sprintf("%s-%s-%x", NamePrefix, label[:min(len(label), longestLabel)], sum[:4])
}

// claim is a name that the settings choose, with {node} still in it.
type claim struct {
	template, token string
	// The text before the first {node} and after the last, in lower case. Without one, prefix is all of it.
	prefix, suffix string
}

func newClaim(template, token string) claim {
	parts := strings.Split(strings.ToLower(template), config.NodePlaceholder)
	c := claim{template: template, token: token, prefix: parts[0]}
	if len(parts) > 1 {
		c.suffix = parts[len(parts)-1]
	}
	return c
}

func (c claim) fixedLength() int { return len(c.prefix) + len(c.suffix) }

// covers reports whether the claim may lead to a name in lower case, on some node.
func (c claim) covers(name string) bool {
	if !strings.HasPrefix(name, c.prefix) || !strings.HasSuffix(name, c.suffix) {
		return false
	}
	if isPerNode(c.template) {
		return len(name) > c.fixedLength()
	}
	return name == c.prefix
}

// checkClaims refuses a node that would get a name which another token has, on any node: with {node}-c and
// {node}-b-c, the nodes a-b and a would share a role. The other node may be set up in another run, so a name
// always belongs to the template with the most fixed text.
func checkClaims(key string, claims []claim, nodes []string) error {
	for i, own := range claims {
		for _, node := range nodes {
			name := strings.ToLower(expand(own.template, node))
			for j, other := range claims {
				if i != j && other.fixedLength() >= own.fixedLength() && other.covers(name) {
					return fmt.Errorf("%s: %s would serve both the %s token of the node %s and the %s token, "+
						"which has %s; give each token a name that the other's cannot lead to",
						key, name, own.token, node, other.token, other.template)
				}
			}
			if !isPerNode(own.template) {
				break
			}
		}
	}
	return nil
}
