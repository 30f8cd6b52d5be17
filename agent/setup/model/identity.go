package model

import (
	"errors"
	"fmt"
	"regexp"
	"strings"

	"regkeep/agent/config"
)

// identity is what a machine must prove of itself to log in. It may hold {node}.
type identity struct {
	flag string
	// scope is the claim of a JWT, or the namespace of a service account.
	scope, value string
}

func (b *builder) identity(method string) (identity, error) {
	switch method {
	case JWT:
		claim, value, _ := strings.Cut(b.options.BoundClaim, "=")
		if claim == "" || value == "" || isPerNode(claim) || isPattern(claim) {
			return identity{}, errors.New("-bound-claim: give a claim and its value, such as sub=node:{node}")
		}
		return identity{"-bound-claim", claim, value}, nil
	case Kubernetes:
		namespace, name, _ := strings.Cut(b.options.ServiceAccount, "/")
		if b.options.Removing && b.options.ServiceAccount == "" { // only the names matter, and those are each node's
			return identity{"-service-account", "any", config.NodePlaceholder}, nil
		}
		if namespace == "" || name == "" {
			return identity{}, errors.New("the kubernetes login must know whose pods may log in; " +
				"give -service-account NAMESPACE/NAME, such as consul/regkeep-{node}")
		}
		return identity{"-service-account", namespace, name}, nil
	}
	return identity{"-common-name", "", b.options.CommonName}, nil
}

func (i identity) isPerNode() bool { return isPerNode(i.scope + i.value) }

// fits refuses an identity that would let a node into another's role, or only one node into a shared role.
// key is the setting that names the role.
func (i identity) fits(roleIsPerNode bool, key string) error {
	switch {
	case roleIsPerNode && !i.isPerNode():
		return fmt.Errorf("%s: %s has {node}, and with this value each node could log in as any other; "+
			"put {node} in it too", i.flag, key)
	case !roleIsPerNode && i.isPerNode():
		return fmt.Errorf("%s has no {node}, so all nodes share one role; put {node} in it, "+
			"or give %s a value that matches every node, with a * in place of the name", key, i.flag)
	}
	return nil
}

// selects writes Consul's condition that a field has a value. checkIdentity admits no quote.
func selects(field, value string) string {
	if !isPattern(value) {
		return fmt.Sprintf(`%s == "%s"`, field, value)
	}
	return fmt.Sprintf("%s matches `^%s$`", field, strings.ReplaceAll(regexp.QuoteMeta(value), `\*`, ".*"))
}
