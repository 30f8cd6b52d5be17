package consul

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"

	"regkeep/tokens/secret"
)

// Right is one thing that a token may be allowed.
type Right struct{ Resource, Segment, Access string }

// AnyName is the Segment that asks about every name of a resource: only a rule for the empty prefix covers it.
const AnyName = "7f3a-no-such-name"

// ReadOn is the right to read the services of a name, and their checks.
func ReadOn(name string) Right { return Right{"service", name, "read"} }

// WriteOn is the right to write the services of a name, and their checks.
func WriteOn(name string) Right { return Right{"service", name, "write"} }

// RightToWrite is the right to write a service's rows, or with "" the node's own checks.
func RightToWrite(service, node string) Right {
	if service == "" {
		return Right{"node", node, "write"}
	}
	return WriteOn(service)
}

// Rule spells the policy rule that grants the right.
func (r Right) Rule() string {
	return fmt.Sprintf("%s %q { policy = %q }", r.Resource, r.Segment, r.Access)
}

// authorizePath is what Consul's own UI asks. It takes a POST and changes nothing.
const authorizePath = "/v1/internal/acl/authorize"

// Lacks returns the rights that the token does not have, without using any.
// With ACLs off it lacks none.
func (c *Client) Lacks(ctx context.Context, token secret.Token, rights ...Right) (lacking []Right, err error) {
	const mostAtOnce = 64
	const op = "ask for the token's rights"
	for chunk := range slices.Chunk(rights, mostAtOnce) {
		body, _ := json.Marshal(c.placed(chunk)) // it holds only strings
		body, _, err := c.request(ctx, token, op, http.MethodPost, authorizePath, body)
		var answers []struct{ Allow bool }
		switch {
		case errors.Is(err, errACLsOff):
			return nil, nil
		case err != nil:
			return nil, err
		case json.Unmarshal(body, &answers) != nil || len(answers) != len(chunk):
			return nil, explain(op, token, errNotConsul)
		}
		for i, answer := range answers {
			if !answer.Allow {
				lacking = append(lacking, chunk[i])
			}
		}
	}
	return lacking, nil
}

// Has returns those of the rights that the token has.
func (c *Client) Has(ctx context.Context, token secret.Token, rights ...Right) ([]Right, error) {
	lacking, err := c.Lacks(ctx, token, rights...)
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(slices.Clone(rights), func(r Right) bool { return slices.Contains(lacking, r) }), nil
}
