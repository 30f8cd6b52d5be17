// Package consul talks to the local Consul agent, and through it to the servers.
//
// Every call names its token; none falls back on the environment. Redirects are
// never followed, because the agent redirects some IDs to other IDs. A read-only
// client refuses every write in its transport, which is how a dry run is
// enforced. Definitions pass as raw JSON, since the library's types drop fields.
//
// A Budget keeps the requests below the agent's limit on connections.
package consul

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/hashicorp/consul/api"

	"regkeep/tokens/secret"
)

// requestTimeout is longer than the 7 s for which an agent holds a request
// while there is no leader, so that the agent's own error gets through.
const requestTimeout = 15 * time.Second

// Options describe the agent's address.
type Options struct {
	URL                  *url.URL
	Transport            http.RoundTripper
	Namespace, Partition string
	ReadOnly             bool
	// Node, if it is set, is what the agent must be called for Self to succeed.
	Node string
	// Without a Budget, only the writes to the agent's entries are counted.
	Budget *Budget
}

// Client is safe for concurrent use.
type Client struct {
	// LearnedAccessor, if set before the first request, is told the accessor of each token that is looked up.
	LearnedAccessor func(token secret.Fingerprint, accessor string)

	base       string
	namespace  string
	partition  string
	node       string
	http       *http.Client
	api        *api.Client
	pool       http.RoundTripper
	datacenter datacenter
}

// New makes a client without contacting the agent.
func New(o Options) (*Client, error) {
	if o.Budget == nil {
		o.Budget = &Budget{entries: newEntriesLane()}
	}
	httpClient := &http.Client{
		Transport:     transport(o),
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	base := strings.TrimSuffix(o.URL.String(), "/")
	// The placeholder keeps the library from reading a token file named in the
	// environment. The transport replaces it.
	typed, err := api.NewClient(&api.Config{Address: base, Scheme: o.URL.Scheme, HttpClient: httpClient, Token: "per-request"})
	if err != nil {
		return nil, fmt.Errorf("set up the Consul client: %w", err)
	}
	return &Client{
		base: base, namespace: o.Namespace, partition: o.Partition, http: httpClient, api: typed, pool: o.Transport,
		node: o.Node,
	}, nil
}

// CloseIdle closes the connections that are not in use, which the agent counts too. Those
// that are in use are closed when their requests end.
func (c *Client) CloseIdle() {
	if pool, ok := c.pool.(interface{ CloseIdleConnections() }); ok {
		pool.CloseIdleConnections()
	}
}

type tokenKey struct{}

// noNamespaceKey marks a request that is not about the configured namespace.
type noNamespaceKey struct{}

// allNamespaces is the one namespace that a request may choose for itself.
const allNamespaces = "*"

// transport gives each request the token of its call, and nothing else.
type transport Options

func (t transport) RoundTrip(req *http.Request) (*http.Response, error) {
	if t.ReadOnly && req.Method != http.MethodGet && (req.Method != http.MethodPost || !strings.HasSuffix(req.URL.Path, authorizePath)) {
		return nil, errReadOnly
	}
	req = req.Clone(req.Context())
	req.Header.Del("X-Consul-Token")
	if token, _ := req.Context().Value(tokenKey{}).(secret.Token); !token.IsZero() {
		req.Header.Set("X-Consul-Token", token.Reveal())
	}
	query := req.URL.Query()
	for name, value := range map[string]string{"ns": t.Namespace, "partition": t.Partition} {
		if name == "ns" && query.Get(name) == allNamespaces {
			continue
		}
		query.Del(name)
		if value != "" {
			query.Set(name, value)
		}
	}
	if req.Context().Value(noNamespaceKey{}) != nil {
		query.Del("ns")
	}
	req.URL.RawQuery = query.Encode()
	return t.Budget.roundTrip(t.Transport, req)
}

// under gives one request, of the library's or ours, its token and its time limit.
func under(ctx context.Context, token secret.Token, limit time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithValue(ctx, tokenKey{}, token), limit)
}

// send makes a raw request. The path is already escaped.
func (c *Client) send(ctx context.Context, method, path string, body []byte) ([]byte, http.Header, error) {
	req, err := http.NewRequestWithContext(ctx, method, c.base+path, bytes.NewReader(body))
	if err != nil {
		return nil, nil, err
	}
	resp, err := c.http.Do(req)
	if err != nil {
		return nil, nil, err
	}
	defer func() { _ = resp.Body.Close() }()
	answer, err := io.ReadAll(resp.Body)
	if err != nil {
		return nil, nil, err
	}
	if resp.StatusCode != http.StatusOK {
		return nil, nil, api.StatusError{Code: resp.StatusCode, Body: string(answer)}
	}
	return answer, resp.Header, nil
}

var errNotConsul = errors.New("the answer is not what a Consul agent sends; check -consul-addr")

// request is send under a token and the usual time limit.
func (c *Client) request(ctx context.Context, token secret.Token, op, method, path string, body []byte) (
	answer []byte, header http.Header, err error,
) {
	ctx, cancel := under(ctx, token, requestTimeout)
	defer cancel()
	answer, header, err = c.send(ctx, method, path, body)
	return answer, header, explain(op, token, err)
}

func get[T any](ctx context.Context, c *Client, token secret.Token, op, path string) (out T, err error) {
	answer, _, err := c.request(ctx, token, op, http.MethodGet, path, nil)
	if err == nil && json.Unmarshal(answer, &out) != nil {
		return out, explain(op, token, errNotConsul)
	}
	return out, err
}

func (c *Client) put(ctx context.Context, token secret.Token, op, path string, body []byte) error {
	_, _, err := c.request(ctx, token, op, http.MethodPut, path, body)
	return err
}
