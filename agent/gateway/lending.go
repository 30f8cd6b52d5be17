package gateway

import (
	"bytes"
	"encoding/json"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"

	"regkeep/tokens/secret"
)

// isACL is true for Consul's ACL API, to which a key holder goes without a token:
// a login needs none, and most of the rest would show it the one it was lent.
func isACL(u *url.URL) bool { return canonical(u) && under(u.EscapedPath(), "/v1/acl") }

// mayLend says why a key holder's request cannot have the token, if it cannot.
func mayLend(method string, u *url.URL, body []byte) error {
	read := method == http.MethodGet || method == http.MethodHead
	write := method == http.MethodPut || method == http.MethodPost || method == http.MethodDelete
	switch {
	case !canonical(u):
		return refuse(http.StatusForbidden, "the token is not lent to a path with empty, dot or twice-escaped segments")
	case !read && !write || !lendable(u.EscapedPath()):
		return refuse(http.StatusForbidden, "the token is not lent to this endpoint; use a token of your own")
	case write && under(u.Path, "/v1/agent") && runsCommand(body):
		return refuse(http.StatusForbidden, "the token is not lent to register a script or Docker check, which could read it; use a token of your own")
	}
	return nil
}

// lendable lists what is allowed, so that an endpoint that a later Consul adds is
// closed. Left out on purpose, because they show tokens, store them or run
// commands: internal, snapshot, debug, operator, the agent's monitor and tokens,
// the definitions of prepared queries, and firing events.
//
// The path is the escaped one, so an endpoint's name has only one spelling.
func lendable(escaped string) bool {
	rest, ok := strings.CutPrefix(escaped, "/v1/")
	if !ok {
		return false
	}
	if executesQuery, _ := path.Match("query/*/execute", rest); executesQuery {
		return true
	}
	return slices.ContainsFunc([]string{
		"agent/check", "agent/checks", "agent/connect", "agent/health", "agent/maintenance", "agent/members",
		"agent/metrics", "agent/self", "agent/service", "agent/services", "agent/version",
		"catalog", "config", "connect/ca/roots", "connect/intentions", "coordinate", "discovery-chain", "event/list",
		"exported-services", "health", "imported-services", "kv", "namespaces", "partitions", "peerings",
		"session", "status", "txn",
	}, func(root string) bool { return under(rest, root) })
}

func under(p, root string) bool {
	rest, ok := strings.CutPrefix(p, root)
	return ok && (rest == "" || rest[0] == '/')
}

// canonical is false for a path that Consul, or a proxy in front of it, might
// resolve to another one.
func canonical(u *url.URL) bool {
	lower := strings.ToLower(u.Path)
	if clean := path.Clean(u.Path); u.Path != clean && u.Path != clean+"/" || strings.ContainsFunc(lower, func(r rune) bool { return r < ' ' }) {
		return false
	}
	return !slices.ContainsFunc([]string{`\`, "/..;", "/.;", "%2e", "%2f", "%5c", "%25"}, func(s string) bool { return strings.Contains(lower, s) })
}

// runsCommand finds a check that has arguments. The agent would run them as its
// own user, who can read tokens in the data directory, and publish the output.
// It reads tokens, not a map, since Consul merges repeated keys and ignores case.
func runsCommand(body []byte) bool {
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.UseNumber()
	for named := false; ; {
		token, err := decoder.Token()
		if err != nil {
			return false // the end, or JSON that Consul will not get past either
		}
		if named && token == json.Delim('[') && decoder.More() {
			return true
		}
		name, _ := token.(string)
		name = strings.ReplaceAll(name, "_", "")
		named = strings.EqualFold(name, "args") || strings.EqualFold(name, "scriptargs")
	}
}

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
	takeKeys(Keys{digestOf(tokens[0])}, c.query, r.Header)
	r.URL.RawQuery = c.query.Encode()
	return true
}
