package consul

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// Token is an ACL token as Consul lists it, without its secret.
type Token struct {
	Accessor    string `json:"AccessorID"`
	Description string
	AuthMethod  string // empty unless a login made it
	Local       bool
	Legacy      bool      // it has rules of its own, from before Consul 1.4
	Created     time.Time `json:"CreateTime"`
	Expires     time.Time `json:"ExpirationTime"` // zero for never
	ModifyIndex uint64
	Links
}

// Links are what gives a token or a role its rights.
type Links struct {
	Policies, Roles   []Link
	ServiceIdentities []struct{ ServiceName string }
	NodeIdentities    []struct{ NodeName string }
	TemplatedPolicies []struct{ TemplateName string }
}

// Link names a policy or a role.
type Link struct{ ID, Name string }

// IsAnonymous reports whether this is the built-in token of callers that have none.
func (t Token) IsAnonymous() bool { return t.Accessor == "00000000-0000-0000-0000-000000000002" }

// IsManagement reports whether the token has the built-in policy that allows everything.
func (t Token) IsManagement() bool {
	return slices.ContainsFunc(t.Policies, func(policy Link) bool { return policy.ID == globalManagement })
}

// TokenList is every token that has not expired.
type TokenList struct {
	Tokens []Token
	// Now is the earlier of this machine's time and the agent's, so that neither clock makes a token look old.
	Now time.Time
}

// Tokens lists the tokens from the leader. It needs acl:read. With ACLs off there are none.
func (c *Client) Tokens(ctx context.Context, token secret.Token) (TokenList, error) {
	const op = "list the ACL tokens"
	list := TokenList{Now: time.Now()}
	body, header, err := c.request(ctx, token, op, http.MethodGet, "/v1/acl/tokens?consistent", nil)
	switch {
	case errors.Is(err, errACLsOff):
		return list, nil
	case err != nil:
		return list, err
	case json.Unmarshal(body, &list.Tokens) != nil:
		return TokenList{}, explain(op, token, errNotConsul)
	}
	if date, err := http.ParseTime(header.Get("Date")); err == nil {
		list.Now = wait.Earliest(list.Now, date.Add(time.Second)) // the header drops the fraction
	}
	return list, nil
}

// WholeToken is a token as the leader stores it, with its secret. It passes through as JSON, since
// each version of Consul has its own kinds of rights.
type WholeToken json.RawMessage

// ErrNoToken is returned when Consul has no token with the accessor.
var ErrNoToken = errors.New("no token has that accessor")

func tokenPath(accessor string) string { return "/v1/acl/token/" + url.PathEscape(accessor) }

// ReadToken needs acl:write, without which Consul hides the secret.
func (c *Client) ReadToken(ctx context.Context, token secret.Token, accessor string) (WholeToken, error) {
	whole, _, err := c.request(ctx, token, "read the token", http.MethodGet, tokenPath(accessor), nil)
	return whole, c.ofOtherToken(ctx, token, err)
}

// DeleteToken may return ErrNoToken for a token that is gone already.
func (c *Client) DeleteToken(ctx context.Context, token secret.Token, accessor string) error {
	_, _, err := c.request(ctx, token, "delete the token", http.MethodDelete, tokenPath(accessor), nil)
	return c.ofOtherToken(ctx, token, err)
}

// ofOtherToken is needed because Consul says "not found" alike of the caller's token and of the one asked about.
func (c *Client) ofOtherToken(ctx context.Context, caller secret.Token, err error) error {
	answer, answered := errors.AsType[*answerError](err)
	if !answered || !errors.Is(err, secret.ErrDead) && answer.status != http.StatusNotFound {
		return err
	}
	if _, err := c.Describe(ctx, caller, Stale); err != nil {
		return err
	}
	return ErrNoToken
}

// Parse returns the fields that Consul lists, and the secret. That is zero if Consul has hidden it.
func (w WholeToken) Parse() (Token, secret.Token, error) {
	var fields struct {
		Token
		SecretID string
	}
	if json.Unmarshal(w, &fields) != nil || fields.Accessor == "" {
		return Token{}, secret.Token{}, errors.New("it is not a token as Consul shows one")
	}
	if strings.HasPrefix(fields.SecretID, "<") {
		fields.SecretID = ""
	}
	return fields.Token, secret.New(fields.SecretID), nil
}

// RecreateToken makes a deleted token again, with its accessor, secret, rights and expiry.
// It cannot have its auth method, which only a login may set.
func (c *Client) RecreateToken(ctx context.Context, token secret.Token, was WholeToken, description string) error {
	_, itsSecret, err := was.Parse()
	if err != nil {
		return err
	}
	var fields map[string]json.RawMessage
	_ = json.Unmarshal(was, &fields) // Parse has checked it
	for _, name := range []string{"AuthMethod", "AuthMethodNamespace", "CreateTime", "CreateIndex", "ModifyIndex", "Hash"} {
		delete(fields, name)
	}
	fields["Description"], _ = json.Marshal(description) // it is a string
	body, _ := json.Marshal(fields)                      // they were decoded from JSON
	err = c.put(ctx, token, "make the token again", "/v1/acl/token", body)
	if answer, ok := errors.AsType[*answerError](err); ok {
		answer.text = itsSecret.Scrub(answer.text)
	}
	return err
}

// AuthMethod is what says whose logins an auth method accepts.
type AuthMethod struct {
	Type   string
	Config struct {
		JWKSURL, JWKSCACert                   string
		OIDCDiscoveryURL, OIDCDiscoveryCACert string
		JWTValidationPubKeys                  []string
		ClockSkewLeeway                       json.Number // nanoseconds
	}
}

// AuthMethod needs acl:read.
func (c *Client) AuthMethod(ctx context.Context, token secret.Token, name string) (AuthMethod, error) {
	return get[AuthMethod](ctx, c, token, "read the auth method", "/v1/acl/auth-method/"+url.PathEscape(name))
}

// Leeway is how far the clock of a JWT's issuer may be ahead of Consul's.
func (m AuthMethod) Leeway() time.Duration {
	nanoseconds, _ := m.Config.ClockSkewLeeway.Float64() // without one it is zero
	leeway := time.Duration(nanoseconds)
	if leeway == 0 {
		return time.Minute
	}
	return max(leeway, time.Second) // a JWT has whole seconds
}
