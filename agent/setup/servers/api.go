package servers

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

	"github.com/cenkalti/backoff/v4"

	"regkeep/agent/config"
	"regkeep/agent/connect"
	"regkeep/tokens/secret"
)

const (
	// requestTimeout is longer than the 90 s after which Vault gives up by itself.
	requestTimeout = 100 * time.Second
	// maxAnswer leaves room for a list of some 200,000 tokens.
	maxAnswer = 256 << 20
)

// api sends an administrator's requests to Consul or to Vault. The libraries' clients are not used, since
// the objects of both servers are read, compared and written in the same way.
type api struct {
	title    string // "Consul" or "Vault"
	variable string // where the token is from
	endpoint connect.Endpoint
	token    secret.Token
	// namespace is one of Vault Enterprise, or "".
	namespace string
}

func newAPI(network connect.Network, server config.Server, variable string, token secret.Token) (*api, error) {
	if token.IsZero() {
		return nil, config.BadSetup("%s is not set; put an administrator's %s token in it", variable, server.Title)
	}
	endpoint, err := network.Endpoint(server)
	return &api{title: server.Title, variable: variable, endpoint: endpoint, token: token}, err
}

// request has a path without "/v1/" and without escapes.
type request struct {
	method, path, query string
	body                []byte
	wrapFor             time.Duration // has Vault answer with a wrapping token
	// hide is a secret in the body, which an error must not repeat.
	hide secret.Token
}

// refusal is an answer other than 2xx. Its text ends with the next step.
type refusal struct {
	status  int
	says    string // the server's own words
	message string
}

func (r *refusal) Error() string { return r.message }

func hasStatus(err error, status int) bool {
	refused, ok := errors.AsType[*refusal](err)
	return ok && refused.status == status
}

func says(err error, phrase string) bool {
	refused, ok := errors.AsType[*refusal](err)
	return ok && strings.Contains(refused.says, phrase)
}

// send tries again only what the server has turned away untried: for its rate limit, or because a standby lags.
func (a *api) send(ctx context.Context, r request) ([]byte, error) {
	pauses := backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(100*time.Millisecond), backoff.WithMaxElapsedTime(time.Minute))
	return backoff.RetryWithData(func() ([]byte, error) {
		answer, err := a.sendOnce(ctx, r)
		if hasStatus(err, http.StatusTooManyRequests) || hasStatus(err, http.StatusPreconditionFailed) {
			return nil, err
		}
		return answer, backoff.Permanent(err)
	}, backoff.WithContext(pauses, ctx))
}

func (a *api) sendOnce(ctx context.Context, r request) ([]byte, error) {
	if r.method != http.MethodGet {
		ctx = context.WithoutCancel(ctx) // so that the plan can say whether it was done
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	target := *a.endpoint.URL
	target.Path, target.RawQuery = target.Path+"/v1/"+r.path, r.query
	req, err := http.NewRequestWithContext(ctx, r.method, target.String(), bytes.NewReader(r.body))
	if err != nil {
		return nil, err
	}
	req.Header.Set("X-"+a.title+"-Token", a.token.Reveal())
	if a.title == "Vault" {
		req.Header.Set("X-Vault-Request", "true")
	}
	if a.namespace != "" {
		req.Header.Set("X-Vault-Namespace", a.namespace)
	}
	if r.wrapFor > 0 {
		req.Header.Set("X-Vault-Wrap-TTL", r.wrapFor.String())
	}
	resp, err := a.endpoint.Transport.RoundTrip(req)
	if err != nil {
		return nil, a.noAnswer(err)
	}
	defer func() { _ = resp.Body.Close() }()
	answer, err := io.ReadAll(io.LimitReader(resp.Body, maxAnswer))
	switch {
	case err != nil:
		return nil, a.noAnswer(err)
	case resp.StatusCode/100 != 2:
		return nil, a.explain(r, resp.StatusCode, answer)
	}
	return answer, nil
}

func (a *api) addressVariable() string {
	return strings.TrimSuffix(a.variable, "TOKEN") + "ADDR"
}

func (a *api) noAnswer(err error) error {
	message := fmt.Sprintf("%s at %s does not answer: %v", a.title, a.endpoint.Address, err)
	return errors.New(secret.Advise(message, err, "check "+a.addressVariable()+", and run this again"))
}

func (a *api) explain(r request, status int, answer []byte) error {
	var fromVault struct{ Errors []string }
	text := string(answer)
	if json.Unmarshal(answer, &fromVault) == nil {
		text = strings.Join(fromVault.Errors, "; ")
	}
	text = fmt.Sprintf("%.300s", strings.Join(strings.Fields(r.hide.Scrub(a.token.Scrub(text))), " "))
	refused := &refusal{status: status, says: text}
	switch {
	case strings.Contains(text, "Vault is sealed"):
		refused.message = errSealed.Error()
	case strings.Contains(text, "ACL support disabled"):
		refused.message = "Consul has ACLs off, so there is nothing to set up; turn them on first"
	case strings.Contains(text, "ACL not found"), strings.Contains(text, "invalid token"):
		refused.message = fmt.Sprintf("%s does not know the token in %s; put an administrator's token in it",
			a.title, a.variable)
	case status == http.StatusForbidden:
		refused.message = fmt.Sprintf("the token in %s may not %s %s; give one that %s",
			a.variable, r.verb(), r.path, a.rightFor(r))
	default:
		refused.message = fmt.Sprintf("%s answered %d when asked to %s %s: %s; mend that, and run this again",
			a.title, status, r.verb(), r.path, text)
	}
	return refused
}

var errSealed = errors.New("the Vault server is sealed; run vault operator unseal, and then this again")

func (r request) verb() string {
	switch {
	case r.query == listQuery:
		return "list"
	case r.method == http.MethodGet:
		return "read"
	case r.method == http.MethodDelete:
		return "delete"
	}
	return "write"
}

func (a *api) rightFor(r request) string {
	switch {
	case a.title == "Vault" && strings.HasPrefix(r.path, "sys/leases/"):
		return "may, with sudo"
	case a.title == "Vault":
		return "may"
	case strings.HasPrefix(r.path, "agent/"):
		return `has agent_prefix "" { policy = "read" }`
	}
	return `has acl = "write"`
}

// ask decodes the answer. An empty one gives the zero value.
func ask[T any](ctx context.Context, a *api, r request) (value T, err error) {
	answer, err := a.send(ctx, r)
	if err == nil && len(answer) > 0 && json.Unmarshal(answer, &value) != nil {
		return value, fmt.Errorf("the answer for %s is not what %s sends; check %s",
			r.path, a.title, a.addressVariable())
	}
	return value, err
}

func get[T any](ctx context.Context, a *api, path string) (T, error) {
	return ask[T](ctx, a, request{method: http.MethodGet, path: path})
}

// vaultAnswer is how Vault encloses what it reads. Data is nil if there is nothing.
type vaultAnswer[T any] struct{ Data *T }

// readVault returns nil if there is nothing at the path.
func readVault[T any](ctx context.Context, a *api, path string) (*T, error) {
	answer, err := get[vaultAnswer[T]](ctx, a, path)
	if hasStatus(err, http.StatusNotFound) {
		return nil, nil
	}
	return answer.Data, err
}

var listQuery = url.Values{"list": {"true"}}.Encode()

// listVault returns the names under a path.
func listVault(ctx context.Context, a *api, path string) ([]string, error) {
	type names struct{ Keys []string }
	answer, err := ask[vaultAnswer[names]](ctx, a, request{method: http.MethodGet, path: path, query: listQuery})
	switch {
	case hasStatus(err, http.StatusNotFound):
		return nil, nil
	case err != nil || answer.Data == nil:
		return nil, err
	}
	return answer.Data.Keys, nil
}

// encode is for the bodies of this package, which always can be encoded.
func encode[T any](body T) []byte {
	text, _ := json.Marshal(body)
	return text
}

func put[T any](path string, body T) request {
	return request{method: http.MethodPut, path: path, body: encode(body)}
}

func remove(path string) request { return request{method: http.MethodDelete, path: path} }
