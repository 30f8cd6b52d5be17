package nomad

import (
	"context"
	"errors"
	"net/http"

	"github.com/hashicorp/nomad/api"
)

// Lacks returns the policy rules that the token is missing.
func (c *Client) Lacks(ctx context.Context) (rules []string, err error) {
	for _, probe := range []struct{ rule, path, namespace string }{
		{`node { policy = "read" }`, "/v1/nodes", ""},
		// Only a rule for every namespace covers one that does not exist.
		{`namespace "*" { capabilities = ["read-job"] }`, "/v1/allocations", "no-such-namespace-7f3a"},
	} {
		_, _, err := query[[]struct{}](ctx, c.api, probe.path, api.QueryOptions{Namespace: probe.namespace, PerPage: 1, AllowStale: true})
		if answer, ok := errors.AsType[*answerError](err); ok && answer.status == http.StatusForbidden {
			rules = append(rules, probe.rule)
		} else if err != nil {
			return nil, err
		}
	}
	return rules, nil
}

// Version returns the Nomad version that a client runs, or "".
func (c *Client) Version(ctx context.Context, nodeID string) string {
	node, _, _ := query[struct {
		Attributes struct {
			Version string `json:"nomad.version"`
		}
	}](ctx, c.api, "/v1/node/"+nodeID, api.QueryOptions{AllowStale: true})
	return node.Attributes.Version
}
