package consul

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
	"slices"

	"github.com/hashicorp/consul/api"

	"regkeep/registry"
	"regkeep/tokens/secret"
)

// Sight says how much of a node's rows a token is shown.
type Sight int

const (
	// SeesPart means that ACLs hide some services from the token, or would hide them.
	SeesPart Sight = iota
	// SeesAllUnlessDenied means that the token may read services in general. A rule that denies
	// it one name may still hide rows, since Consul before 1.11 does not say when it has filtered a list.
	SeesAllUnlessDenied
	// SeesAll means that nothing is hidden.
	SeesAll
)

// globalManagement is the ID of Consul's built-in policy that allows everything.
const globalManagement = "00000000-0000-0000-0000-000000000001"

// saysWhenFiltered reports whether Consul marks the lists that ACLs have shortened. It is false for the zero Self.
func (s Self) saysWhenFiltered() bool { return s.Version != "" && s.atLeast(1, 11, 0) }

// SightOf finds out whether ACLs hide any of a node's services from a token.
func (c *Client) SightOf(ctx context.Context, token secret.Token, self Self, node string) (Sight, error) {
	// Only a rule for every service covers a name that nobody has thought of.
	lacking, err := c.Lacks(ctx, token, ReadOn(rand.Text()))
	if err != nil || len(lacking) > 0 {
		return SeesPart, err
	}
	rows, filtered, err := c.servicesAt(ctx, token, servicesPath(node))
	switch {
	case err != nil || filtered:
		return SeesPart, err
	case self.saysWhenFiltered() && !token.IsZero(): // Consul does not tell an anonymous caller
		return SeesAll, nil
	}
	if unlimited, err := c.isUnlimited(ctx, token); err != nil {
		return SeesPart, err
	} else if unlimited {
		return SeesAll, nil
	}
	// This older list is filtered by ID instead of by name, so it has most rows that the other hides.
	byID, err := get[struct{ Services map[string]*registry.Service }](ctx, c, token,
		"read the node's services from the catalog", "/v1/catalog/node/"+url.PathEscape(node)+"?consistent")
	if err != nil {
		return SeesPart, err
	}
	listed := registry.NewView(rows.Services, nil)
	var rights []Right
	for _, service := range values(byID.Services) {
		if listed.Service(service.ID) == nil { // it is hidden, or has just been registered
			rights = append(rights, ReadOn(service.Name))
		}
	}
	if lacking, err := c.Lacks(ctx, token, rights...); err != nil || len(lacking) > 0 {
		return SeesPart, err
	}
	return SeesAllUnlessDenied, nil
}

// HasServicesElsewhere reports whether a node has services outside the client's namespace, or may
// have. Only Consul Enterprise has namespaces, and it gives serfHealth one.
func (c *Client) HasServicesElsewhere(ctx context.Context, token secret.Token,
	reading *registry.Catalog,
) (bool, error) {
	if serf := reading.Check(registry.SerfCheckID); serf == nil || serf.Namespace == "" {
		return false, nil
	}
	rows, filtered, err := c.servicesAt(ctx, token, servicesPath(reading.Node.Name)+"ns="+allNamespaces+"&")
	if err != nil {
		return false, err
	}
	return filtered || len(c.newCatalog(rows, nil).Services) > len(reading.Services), nil
}

// servicesAt reads a list of a node's services, and reports whether Consul says that ACLs have hidden some.
func (c *Client) servicesAt(ctx context.Context, token secret.Token,
	path string,
) (rows nodeServices, filtered bool, err error) {
	const op = "read the node's services from the catalog"
	body, header, err := c.request(ctx, token, op, http.MethodGet, path+string(Consistent), nil)
	if err == nil && (json.Unmarshal(body, &rows) != nil || slices.Contains(rows.Services, nil)) {
		return rows, false, explain(op, token, errNotConsul)
	}
	return rows, header.Get("X-Consul-Results-Filtered-By-ACLs") == "true", err
}

// isUnlimited reports whether no rule can deny the token anything: ACLs are off, or
// the management policy is all that it has.
func (c *Client) isUnlimited(ctx context.Context, token secret.Token) (bool, error) {
	self, err := get[api.ACLToken](ctx, c, token, "look up the token", "/v1/acl/token/self")
	if errors.Is(err, errACLsOff) {
		return true, nil
	}
	if token.IsZero() {
		return false, nil // the anonymous token cannot always look itself up
	}
	return len(self.Roles) == 0 && len(self.Policies) == 1 && self.Policies[0].ID == globalManagement, err
}
