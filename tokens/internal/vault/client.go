package vault

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"time"

	vaultapi "github.com/hashicorp/vault/api"

	"regkeep/tokens/internal/lease"
	"regkeep/tokens/internal/timing"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

const (
	requestTimeout = 10 * time.Second
	// answerTimeout is for a request that makes something. It is longer than the 90 s after which
	// Vault itself gives up by default. If the caller hangs up during a mint, Vault records no
	// lease, but Consul may still make the token, and nothing ever ends that.
	answerTimeout = 100 * time.Second
	maxAnswer     = 1 << 20
	// longestRetryAfter keeps one wrong header from stopping renewals until the leases end.
	longestRetryAfter = 5 * time.Minute
	// A command that runs once goes on trying for this long.
	busyPatience      = time.Minute
	wrongNodePatience = 5 * time.Second
)

// client sends requests to Vault. It holds no token.
type client struct {
	api     *vaultapi.Client
	retries bool // for a command that runs once, which has no loop to try again

	outages outages

	mu        sync.Mutex
	postponed map[string]*requestError // by path, until their Retry-After
}

// newClient takes the function to call when Vault answers again after an outage.
func newClient(api *vaultapi.Client, isBack func()) *client {
	api.ClearToken()
	api.SetMaxRetries(0)
	api.SetClientTimeout(0) // each request has its own, whatever VAULT_CLIENT_TIMEOUT says
	return &client{api: api, outages: outages{ended: isBack}, postponed: map[string]*requestError{}}
}

// body is the parameters of a request, which are sent as JSON.
type body interface {
	// secrets lists what must be scrubbed from an error.
	secrets() []secret.Token
}

type noParameters struct{}

func (noParameters) secrets() []secret.Token { return nil }

// bodySecret is a credential in a body. Unlike a secret.Token, JSON reveals it.
type bodySecret struct{ secret.Token }

func (b bodySecret) MarshalJSON() ([]byte, error) { return json.Marshal(b.Reveal()) }

// request is sent as its token and no other. A nil body means GET.
type request struct {
	token secret.Token
	path  string
	body  body
	// makes is for a mint, a login or an unwrapping. Once it is sent, its answer is waited for
	// even if the context ends.
	//
	// It is also made unique, since a Vault Agent or Proxy with a cache answers a repeated request
	// with the first one's lease or token. Renewals are not unique, because the cache would start
	// one more renewer for each.
	makes bool
	// stall is set if Vault passes the request on to Consul.
	stall *stall
}

// reply is an answer with a status of 2xx.
type reply struct {
	*vaultapi.Secret
	raw    []byte
	cached bool // a cache answered, not Vault
}

// do makes one attempt, or several if c.retries is set. Only
// answers that show that Vault did nothing are retried.
func (c *client) do(ctx context.Context, r request) (reply, error) {
	start := time.Now()
	var tries timing.Retry
	for {
		answer, err := c.attempt(ctx, r)
		e, failed := errors.AsType[*requestError](err)
		if !failed || !c.retries || !e.busy() && !e.wrongNode() {
			return answer, err
		}
		patience := wrongNodePatience
		if e.busy() || !e.retryAt.IsZero() {
			patience = busyPatience
		}
		tries.Failed(timing.IssuerPace())
		// The backoff comes on top, so that nodes given the same time do not return together.
		pause := time.Until(tries.At) + max(time.Until(e.retryAt), 0)
		if time.Since(start)+pause > patience || !wait.Sleep(ctx, pause) {
			return answer, err
		}
	}
}

// attempt repeats the last answer for a path, without asking, until its
// Retry-After has passed.
func (c *client) attempt(ctx context.Context, r request) (reply, error) {
	c.mu.Lock()
	maps.DeleteFunc(c.postponed, func(_ string, e *requestError) bool { return lease.Passed(e.retryAt, time.Now()) })
	last := c.postponed[r.path]
	c.mu.Unlock()
	if last != nil {
		return reply{}, last
	}
	if err := ctx.Err(); err != nil {
		return reply{}, err
	}

	var answer reply
	send := func() (failure *requestError, interrupted bool) {
		answer, failure = c.send(ctx, r)
		if failure != nil {
			failure.text = r.scrub(failure.text)
		}
		return failure, failure != nil && ctx.Err() != nil
	}
	var failure *requestError
	if c.retries {
		failure, _ = send()
	} else {
		failure = c.outages.guard(r.stall, send)
	}
	if failure == nil {
		return answer, nil
	}
	if !failure.retryAt.IsZero() {
		c.mu.Lock()
		c.postponed[r.path] = failure
		c.mu.Unlock()
	}
	return reply{}, failure
}

// scrub makes the text of an error fit for a message.
func (r request) scrub(text string) string {
	text = r.token.Scrub(text)
	if r.body != nil {
		for _, credential := range r.body.secrets() {
			text = credential.Scrub(text)
		}
	}
	return problem.Excerpt(text)
}

func (c *client) send(ctx context.Context, r request) (reply, *requestError) {
	timeout := requestTimeout
	if r.makes {
		ctx, timeout = context.WithoutCancel(ctx), answerTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	req := c.api.NewRequest(http.MethodGet, "/v1/"+r.path)
	req.ClientToken, req.WrapTTL = r.token.Reveal(), ""
	// Requests are rare, and a kept connection would stay with a node that has
	// been sealed or has stepped down.
	req.Headers.Set("Connection", "close")
	if r.makes {
		req.Headers.Set("X-Regkeep-Request", rand.Text())
	}
	if r.body != nil {
		req.Method = http.MethodPut
		if err := req.SetJSONBody(r.body); err != nil {
			return reply{}, &requestError{text: err.Error()}
		}
	}
	//nolint:staticcheck // The other calls hide a 404 or a redirect, and share one token.
	resp, err := c.api.RawRequestWithContext(ctx, req)
	if resp != nil {
		defer func() { _ = resp.Body.Close() }()
	}
	if e, ok := errors.AsType[*vaultapi.ResponseError](err); ok && resp != nil {
		return reply{}, &requestError{
			status: e.StatusCode, text: strings.Join(e.Errors, "; "), retryAt: retryAt(resp.Header), foreign: e.RawError,
		}
	}
	if e, ok := errors.AsType[*url.Error](err); ok {
		err = e.Err
	}
	if err != nil {
		return reply{}, &requestError{text: "no answer from " + c.api.Address() + ": " + err.Error()}
	}
	if resp.StatusCode >= 300 {
		return reply{}, &requestError{
			status: resp.StatusCode, text: http.StatusText(resp.StatusCode), retryAt: retryAt(resp.Header),
		}
	}

	answer := reply{cached: strings.HasPrefix(resp.Header.Get("X-Cache"), "HIT")}
	answer.raw, err = io.ReadAll(io.LimitReader(resp.Body, maxAnswer))
	if err == nil {
		answer.Secret, err = vaultapi.ParseSecret(bytes.NewReader(answer.raw))
	}
	if err != nil {
		return reply{}, c.notVault()
	}
	if answer.Secret == nil {
		answer.Secret = &vaultapi.Secret{}
	}
	return answer, nil
}

func (c *client) notVault() *requestError {
	return &requestError{text: "the answer from " + c.api.Address() + " is cut short or is not Vault's"}
}

// retryAt reads Retry-After, which holds seconds or a date.
func retryAt(header http.Header) time.Time {
	value, limit := header.Get("Retry-After"), time.Now().Add(longestRetryAfter)
	if n, err := strconv.ParseUint(value, 10, 31); err == nil {
		return wait.Earliest(time.Now().Add(seconds(int(n))), limit)
	}
	at, err := http.ParseTime(value)
	if err != nil {
		return time.Time{}
	}
	serversNow, err := http.ParseTime(header.Get("Date"))
	if err != nil {
		serversNow = time.Now()
	}
	return wait.Earliest(time.Now().Add(at.Sub(serversNow)), limit)
}

// version counts a sealed Vault as an error.
func (c *client) version(ctx context.Context) (string, error) {
	start := time.Now()
	var tries timing.Retry
	for {
		answer, err := c.do(ctx, request{path: "sys/seal-status"})
		if err != nil {
			return "", err
		}
		var status vaultapi.SealStatusResponse
		if json.Unmarshal(answer.raw, &status) != nil {
			return "", c.notVault()
		}
		if !status.Sealed {
			return status.Version, nil
		}
		tries.Failed(timing.IssuerPace())
		if !c.retries || tries.At.Sub(start) > wrongNodePatience || !wait.Sleep(ctx, time.Until(tries.At)) {
			return "", &requestError{status: http.StatusServiceUnavailable, text: "it is sealed"}
		}
	}
}

// duration returns a count of seconds from the reply's data; zero if it is missing.
func (r reply) duration(key string) time.Duration {
	number, _ := r.Data[key].(json.Number)
	n, _ := number.Int64()
	return seconds(int(n))
}

func seconds(n int) time.Duration { return time.Duration(n) * time.Second }
