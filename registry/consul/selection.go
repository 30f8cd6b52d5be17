package consul

import (
	"context"
	"fmt"
	"net/url"
	"strings"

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

func (s Selection) filters() filters {
	parameter := func(expression string) string { return "filter=" + url.QueryEscape(expression) + "&" }
	services, checks := `ID == ""`, "CheckID matches "+pattern(append([]string{registry.SerfCheckID}, s.Checks...), "")
	if len(s.Services) > 0 {
		withSidecars := pattern(s.Services, "("+registry.SidecarID("")+")*")
		services, checks = "ID matches "+withSidecars, "ServiceID matches "+withSidecars+" or "+checks
	}
	return filters{parameter(services), parameter(checks)}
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

// CatalogOf is Catalog for a selection. It also has the node and its serfHealth.
func (c *Client) CatalogOf(ctx context.Context, token secret.Token, node string, f Freshness, some Selection) (*registry.Catalog, error) {
	return c.catalog(ctx, token, node, f, some.filters())
}
