package standin

import (
	"fmt"
	"io"
	"net/http"
)

// right is a question about a token, and its answer.
type right struct {
	Resource, Access string
	Allow            bool
}

// denial is a right that a token is said to lack.
type denial struct{ token, resource, access string }

// anonymous is the secret of the token that has no right.
const anonymous = "anonymous"

// Accessor returns the AccessorID of a token.
func Accessor(secret string) string {
	digits := hashed(secret)
	return fmt.Sprintf("%s-%s-%s-%s-%s", digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:32])
}

// Mint makes a secret a living token with every right.
func (c *Consul) Mint(secret string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.tokens[secret] = true
}

// Revoke ends a token at once.
func (c *Consul) Revoke(secret string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.tokens, secret)
}

// Deny has Consul say, when it is asked, that a token lacks an access such as "write" to each of
// some resources, such as "service". It refuses no request for that.
func (c *Consul) Deny(secret, access string, resources ...string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, resource := range resources {
		c.denials[denial{secret, resource, access}] = true
	}
}

// Slot returns the token that was last put in one of the agent's slots.
func (c *Consul) Slot(name string) string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.slots[name]
}

func (c *Consul) routeACL() {
	c.tokens[anonymous] = true
	route(c, "GET /v1/acl/token/self", nil, func(r call) (struct{ AccessorID string }, error) {
		return struct{ AccessorID string }{Accessor(r.token)}, nil
	})
	route(c, "POST /v1/internal/acl/authorize", nil, func(r call) ([]right, error) {
		rights, err := decode[[]right](r)
		for i, asked := range rights {
			rights[i].Allow = r.token != anonymous && !c.denials[denial{r.token, asked.Resource, asked.Access}]
		}
		return rights, err
	})
	route(c, "PUT /v1/agent/token/{slot}", nil, func(r call) (bool, error) {
		value, err := decode[struct{ Token string }](r)
		c.slots[r.PathValue("slot")] = value.Token
		return true, err
	})
	for path, answer := range map[string]string{"/v1/status/leader": `"127.0.0.1:8300"`, "/v1/acl/replication": "{}"} {
		c.mux.HandleFunc("GET "+path, func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, answer) })
	}
}
