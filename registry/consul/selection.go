package consul

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/hashicorp/consul/api"

	"regkeep/registry"
	"regkeep/tokens/secret"
)

// Selection narrows a reading to some entries. IDs match in any letter case.
// Consul still goes through all of the node's rows, but sends only these.
type Selection struct {
	Services []string // each with its checks, and the services named as its sidecar with theirs
	Checks   []string
}

// maxSelection keeps a request's URL within what proxies commonly accept.
const maxSelection = 4 << 10

// Fits reports whether the selection is small enough for one request.
func (s Selection) Fits() bool { return len(s.filters().checks) <= maxSelection }

// filters are query parameters, each ending where another can follow.
type filters struct{ services, checks string }

// filters has no needless term, since Consul evaluates each for every row.
func (s Selection) filters() filters {
	parameter := func(expression string) string { return "filter=" + url.QueryEscape(expression) + "&" }
	services, checks := `ID == ""`, []string{}
	if len(s.Services) > 0 {
		withSidecars := pattern(s.Services, "("+registry.SidecarID("")+")*")
		services, checks = "ID matches "+withSidecars, append(checks, "ServiceID matches "+withSidecars)
	}
	if len(s.Checks) > 0 || len(checks) == 0 {
		checks = append(checks, "CheckID matches "+pattern(s.Checks, ""))
	}
	return filters{parameter(services), parameter(strings.Join(checks, " or "))}
}

// pattern is a quoted regular expression for the IDs. A filter's strings have no
// escape for their own quotes, so every sign is written as its number.
func pattern(ids []string, suffix string) string {
	var alternatives []string
	for _, id := range ids {
		var b strings.Builder
		for _, r := range id {
			if 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9' || strings.ContainsRune("-_:", r) {
				b.WriteRune(r)
			} else {
				fmt.Fprintf(&b, `\x{%x}`, r)
			}
		}
		alternatives = append(alternatives, b.String())
	}
	return "`(?i)^(" + strings.Join(alternatives, "|") + ")" + suffix + "$`"
}

// AgentViewOf is AgentView for a selection.
func (c *Client) AgentViewOf(ctx context.Context, token secret.Token, some Selection) (*registry.View, error) {
	return c.agentView(ctx, token, some.filters())
}

// AgentViewByID asks for each service with its checks. Unlike a filter, that costs the
// agent nothing for its other rows. The IDs must be spelled as the agent has them. The
// checks lack some fields, so they are not fit to be written to the catalog.
func (c *Client) AgentViewByID(ctx context.Context, token secret.Token, serviceIDs []string) (*registry.View, error) {
	var services []*registry.Service
	var checks []*registry.Check
	for _, id := range serviceIDs {
		if !registry.Addressable(id) {
			return nil, errUnaddressable
		}
		var answer struct {
			Service *registry.Service
			Checks  []*registry.Check
		}
		asking, cancel := under(ctx, token, requestTimeout)
		body, _, err := c.send(asking, http.MethodGet, "/v1/agent/health/service/id/"+url.PathEscape(id), nil)
		cancel()
		// The status is 429 for a service that warns, and 503 for one that is critical.
		if status, refused := errors.AsType[api.StatusError](err); refused {
			if status.Code == http.StatusNotFound {
				continue
			}
			body = []byte(status.Body)
		}
		if json.Unmarshal(body, &answer) != nil || answer.Service == nil || slices.Contains(answer.Checks, nil) {
			return nil, explain("ask the agent for a service's health", token, cmp.Or(err, errNotConsul))
		}
		ofNode := func(check *registry.Check) bool { return check.ServiceID == "" }
		services, checks = append(services, answer.Service), append(checks, slices.DeleteFunc(answer.Checks, ofNode)...)
	}
	slices.SortFunc(checks, func(a, b *registry.Check) int { return cmp.Compare(a.ID, b.ID) })
	return registry.NewView(services, checks), nil
}

// CatalogOf is Catalog for a selection. It also has the node and its serfHealth.
func (c *Client) CatalogOf(ctx context.Context, token secret.Token, node string, f Freshness, some Selection) (*registry.Catalog, error) {
	some.Checks = append([]string{registry.SerfCheckID}, some.Checks...)
	return c.catalog(ctx, token, node, f, some.filters())
}
