package gateway

import (
	"crypto/sha256"
	"net/http"

	"regkeep/tokens/secret"
)

// Extender decides what is lent to a request that comes with a workload's expired token.
type Extender interface {
	// Extend returns nil if the request is to pass as it came.
	Extend(r *http.Request, body []byte, token secret.Token) Tokens
}

// UseExtender is to be called before Serve.
func (g *Gateway) UseExtender(e Extender) { g.extender = e }

// extend swaps the request's only token, if that is extended for what the request does.
func (c *call) extend() bool {
	r := c.request
	tokens := presented(c.query, r.Header)
	if c.gateway.extender == nil || len(c.keys) > 0 || len(tokens) != 1 || r.Method != http.MethodPut {
		return false
	}
	if !under(r.URL.Path, "/v1/agent") || mayLend(r.Method, r.URL, c.body) != nil {
		return false
	}
	c.tokens = c.gateway.extender.Extend(r, c.body, secret.New(tokens[0]))
	if c.tokens == nil {
		return false
	}
	takeKeys(Keys{sha256.Sum256([]byte(tokens[0]))}, c.query, r.Header)
	r.URL.RawQuery = c.query.Encode()
	return true
}
