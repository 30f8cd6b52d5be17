package consul

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/hashicorp/hcl"
	"github.com/hashicorp/hcl/hcl/ast"

	"regkeep/tokens/secret"
)

// OwnRules is what a token's own rules show. Asking Consul about one name at a time cannot show either.
type OwnRules struct {
	// Writes names a policy or an identity that lets the token write something, or is "".
	Writes string
	// Hides names a policy that denies it some service or node, or is "".
	Hides string
}

// OwnRules reads the token's policies, and those of its roles. It needs acl:read.
func (c *Client) OwnRules(ctx context.Context, token secret.Token) (found OwnRules, err error) {
	const op = "read the token's own rules"
	own, err := get[struct {
		Links
		Rules string
	}](ctx, c, token, op, "/v1/acl/token/self")
	switch {
	case errors.Is(err, errACLsOff):
		return found, nil
	case token.IsZero() && errors.Is(err, secret.ErrDead): // the agent has no default token
		return c.OwnRules(ctx, Anonymous())
	case err != nil:
		return found, err
	}
	all := []Links{own.Links}
	for _, link := range own.Roles {
		role, err := get[Links](ctx, c, token, op, "/v1/acl/role/"+url.PathEscape(link.ID))
		if err != nil {
			return found, err
		}
		all = append(all, role)
	}
	if err := found.add("its own rules", own.Rules); err != nil {
		return found, err
	}
	for _, links := range all {
		if len(links.ServiceIdentities)+len(links.NodeIdentities)+len(links.TemplatedPolicies) > 0 {
			found.Writes = "an identity or a templated policy"
		}
		for _, link := range links.Policies {
			policy, err := get[struct{ Rules string }](ctx, c, token, op, "/v1/acl/policy/"+url.PathEscape(link.ID))
			if err == nil {
				err = found.add(fmt.Sprintf("the policy %q", link.Name), policy.Rules)
			}
			if err != nil {
				return found, err
			}
		}
	}
	return found, nil
}

// add reads rules as Consul does: HCL 1 or JSON.
func (r *OwnRules) add(name, rules string) (err error) {
	defer func() {
		if recover() != nil { // The library panics on some malformed JSON, and on a bad escape in a string.
			err = fmt.Errorf("read %s: it is neither HCL nor JSON", name)
		}
	}()
	file, err := hcl.Parse(rules)
	if err != nil {
		return fmt.Errorf("read %s: %w", name, err)
	}
	if hasAccess(file, "write") {
		r.Writes = name
	}
	ast.Walk(file, func(n ast.Node) (ast.Node, bool) {
		if item, ok := n.(*ast.ObjectItem); ok && slices.ContainsFunc(item.Keys, isCatalogRule) && hasAccess(item, "deny") {
			r.Hides = name
		}
		return n, true
	})
	return nil
}

func isCatalogRule(key *ast.ObjectKey) bool {
	resource := strings.TrimSuffix(strings.ToLower(fmt.Sprint(key.Token.Value())), "_prefix")
	return resource == "service" || resource == "node" || resource == "namespace"
}

// hasAccess reports whether any value under a node is the access. Names are keys, and do not count.
func hasAccess(root ast.Node, access string) (has bool) {
	ast.Walk(root, func(n ast.Node) (ast.Node, bool) {
		if value, ok := n.(*ast.LiteralType); ok {
			has = has || strings.EqualFold(strings.TrimSpace(fmt.Sprint(value.Token.Value())), access)
		}
		return n, !has
	})
	return has
}

// CatalogHidden says why lists of the whole catalog may be filtered for the token, or returns "".
// Without acl:read it cannot notice a rule that denies one name.
func (c *Client) CatalogHidden(ctx context.Context, token secret.Token) (string, error) {
	lacking, err := c.Lacks(ctx, token, Right{"node", AnyName, "read"}, Right{"service", AnyName, "read"})
	if err != nil {
		return "", err
	}
	var rules []string
	for _, right := range lacking {
		rules = append(rules, Right{right.Resource + "_prefix", "", right.Access}.Rule())
	}
	if len(rules) > 0 {
		return "the token lacks " + strings.Join(rules, " and "), nil
	}
	switch own, err := c.OwnRules(ctx, token); {
	case own.Hides != "":
		return own.Hides + " denies the token a service or a node", nil
	case !errors.Is(err, ErrDenied):
		return "", err
	}
	return "", nil
}
