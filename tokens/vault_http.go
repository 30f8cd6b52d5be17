package tokens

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
	"time"

	vaultapi "github.com/hashicorp/vault/api"

	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

const (
	vaultTimeout = 10 * time.Second
	maxAnswer    = 1 << 20
	// longestRetryAfter keeps one wild header from outlasting the leases.
	longestRetryAfter = 5 * time.Minute
	// A command that runs once goes on trying for this long.
	busyPatience      = time.Minute
	wrongNodePatience = 5 * time.Second
)

// vaultBody holds the parameters of every request that has any.
type vaultBody struct {
	LeaseID  string `json:"lease_id,omitempty"`
	RoleID   plain  `json:"role_id,omitzero"`
	SecretID plain  `json:"secret_id,omitzero"`
}

// vaultRequest is sent as its token and no other. A nil body means GET.
type vaultRequest struct {
	token secret.Token
	path  string
	body  *vaultBody
	// unique is for a mint or a login. A Vault Agent or Proxy with a cache answers
	// a repeated request with the first one's lease or token. Renewals are not
	// unique, because the cache would start one more renewer for each.
	unique bool
}

// vaultReply is an answer with a status of 2xx.
type vaultReply struct {
	*vaultapi.Secret
	raw    []byte
	cached bool // a cache answered, not Vault
}

// request makes one attempt, or for a command that runs once, several. Only
// answers that show that Vault did nothing are retried.
func (v *Vault) request(ctx context.Context, r vaultRequest) (vaultReply, error) {
	start := time.Now()
	for tries := (retry{}); ; {
		reply, err := v.attempt(ctx, r)
		e, failed := errors.AsType[*vaultError](err)
		if !failed || !v.oneShot || !e.busy() && !e.wrongNode() {
			return reply, err
		}
		patience := wrongNodePatience
		if e.busy() || !e.retryAt.IsZero() {
			patience = busyPatience
		}
		tries.failed(vaultPace())
		// The backoff comes on top, so that nodes given the same time do not return together.
		pause := time.Until(tries.at) + max(time.Until(e.retryAt), 0)
		if time.Since(start)+pause > patience || !wait.Sleep(ctx, pause) {
			return reply, err
		}
	}
}

// attempt repeats the last answer for a path, without asking, until its
// Retry-After has passed.
func (v *Vault) attempt(ctx context.Context, r vaultRequest) (vaultReply, error) {
	v.mu.Lock()
	maps.DeleteFunc(v.postponed, func(_ string, e *vaultError) bool { return passed(e.retryAt, time.Now()) })
	last := v.postponed[r.path]
	v.mu.Unlock()
	if last != nil {
		return vaultReply{}, last
	}

	reply, failure := v.send(ctx, r)
	if failure == nil {
		return reply, nil
	}
	failure.text = r.token.Scrub(failure.text)
	if r.body != nil {
		failure.text = r.body.SecretID.Scrub(r.body.RoleID.Scrub(failure.text))
	}
	failure.text = oneLine(failure.text)
	if !failure.retryAt.IsZero() {
		v.mu.Lock()
		v.postponed[r.path] = failure
		v.mu.Unlock()
	}
	return vaultReply{}, failure
}

func (v *Vault) send(ctx context.Context, r vaultRequest) (vaultReply, *vaultError) {
	ctx, cancel := context.WithTimeout(ctx, vaultTimeout)
	defer cancel()
	req := v.client.NewRequest(http.MethodGet, "/v1/"+r.path)
	req.ClientToken, req.WrapTTL = r.token.Reveal(), ""
	// Requests are rare, and a kept connection would stay with a node that has
	// been sealed or has stepped down.
	req.Headers.Set("Connection", "close")
	if r.unique {
		req.Headers.Set("X-Regkeep-Request", rand.Text())
	}
	if r.body != nil {
		req.Method = http.MethodPut
		if err := req.SetJSONBody(r.body); err != nil {
			return vaultReply{}, &vaultError{text: err.Error()}
		}
	}
	//nolint:staticcheck // The other calls hide a 404 or a redirect, and share one token.
	resp, err := v.client.RawRequestWithContext(ctx, req)
	if resp != nil {
		defer func() { _ = resp.Body.Close() }()
	}
	if e, ok := errors.AsType[*vaultapi.ResponseError](err); ok && resp != nil {
		return vaultReply{}, &vaultError{e.StatusCode, strings.Join(e.Errors, "; "), retryAt(resp.Header), e.RawError}
	}
	if e, ok := errors.AsType[*url.Error](err); ok {
		err = e.Err
	}
	if err != nil {
		return vaultReply{}, &vaultError{text: "no answer from " + v.client.Address() + ": " + err.Error()}
	}
	if resp.StatusCode >= 300 {
		return vaultReply{}, &vaultError{resp.StatusCode, http.StatusText(resp.StatusCode), retryAt(resp.Header), false}
	}

	reply := vaultReply{cached: strings.HasPrefix(resp.Header.Get("X-Cache"), "HIT")}
	reply.raw, err = io.ReadAll(io.LimitReader(resp.Body, maxAnswer))
	if err == nil {
		reply.Secret, err = vaultapi.ParseSecret(bytes.NewReader(reply.raw))
	}
	if err != nil {
		return vaultReply{}, v.notVault()
	}
	if reply.Secret == nil {
		reply.Secret = &vaultapi.Secret{}
	}
	return reply, nil
}

func (v *Vault) notVault() *vaultError {
	return &vaultError{text: "the answer from " + v.client.Address() + " is cut short or is not Vault's"}
}

// retryAt reads Retry-After, which holds seconds or a date.
func retryAt(header http.Header) time.Time {
	value, limit := header.Get("Retry-After"), time.Now().Add(longestRetryAfter)
	if n, err := strconv.ParseUint(value, 10, 31); err == nil {
		return earliest(time.Now().Add(seconds(int(n))), limit)
	}
	if at, err := http.ParseTime(value); err == nil {
		return earliest(at, limit)
	}
	return time.Time{}
}

// Version asks Vault for its version, which needs no login. The error has a
// method Remedy() string.
func (v *Vault) Version(ctx context.Context) (string, error) {
	start := time.Now()
	for tries := (retry{}); ; {
		reply, err := v.request(ctx, vaultRequest{path: "sys/seal-status"})
		if err != nil {
			return "", err
		}
		var status vaultapi.SealStatusResponse
		if json.Unmarshal(reply.raw, &status) != nil {
			return "", v.notVault()
		}
		if !status.Sealed {
			return status.Version, nil
		}
		tries.failed(vaultPace())
		if !v.oneShot || tries.at.Sub(start) > wrongNodePatience || !wait.Sleep(ctx, time.Until(tries.at)) {
			return "", &vaultError{status: http.StatusServiceUnavailable, text: "it is sealed"}
		}
	}
}

// duration returns a count of seconds from the reply's data; zero if it is missing.
func (r vaultReply) duration(key string) time.Duration {
	number, _ := r.Data[key].(json.Number)
	n, _ := number.Int64()
	return seconds(int(n))
}

// oneLine makes someone else's text fit in a message. Scrub it first.
func oneLine(text string) string {
	const limit = 400
	text = strings.Join(strings.FieldsFunc(text, func(r rune) bool { return r <= ' ' || r == 0x7f }), " ")
	if len(text) > limit {
		text = text[:limit] + "..."
	}
	return strings.ToValidUTF8(text, "")
}

func seconds(n int) time.Duration { return time.Duration(n) * time.Second }
