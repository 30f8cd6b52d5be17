package tokens

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	vaultapi "github.com/hashicorp/vault/api"

	"regkeep/tokens/secret"
)

const vaultTimeout = 10 * time.Second

// vaultError is a failed request, in one line and free of secrets.
type vaultError struct {
	status int // 0 if Vault did not answer
	text   string
}

func (e *vaultError) Error() string {
	if e.status == 0 {
		return e.text
	}
	return strings.TrimSuffix(fmt.Sprintf("Vault answered %d: %s", e.status, e.text), ": ")
}

// answered reports whether Vault gave this status and, if any phrases are
// listed, one of them.
func answered(err error, status int, phrases ...string) bool {
	e, ok := errors.AsType[*vaultError](err)
	if !ok || e.status != status {
		return false
	}
	for _, phrase := range phrases {
		if strings.Contains(e.text, phrase) {
			return true
		}
	}
	return len(phrases) == 0
}

// explain adds what was being done and the next step; ifRefused is the step
// for a request that Vault understood and turned down.
func explain(err error, doing, ifRefused string) error {
	e, ok := errors.AsType[*vaultError](err)
	next := "check that Vault is reachable and unsealed, and that it can reach Consul"
	switch {
	case !ok:
		return err
	case e.status >= 300 && e.status < 400:
		next = "redirects are not followed, so give the address of the active node or of a standby that forwards requests"
	case e.status >= 400 && e.status < 500 && e.status != http.StatusTooManyRequests:
		next = ifRefused
	}
	return fmt.Errorf("cannot %s: %w; %s", doing, err, next)
}

// vaultBody holds the parameters of every request that has any.
type vaultBody struct {
	LeaseID  string `json:"lease_id,omitempty"`
	RoleID   plain  `json:"role_id,omitzero"`
	SecretID plain  `json:"secret_id,omitzero"`
}

// request makes one attempt, as token and no other. A nil body means GET. The
// reply is never nil without an error.
func (v *Vault) request(ctx context.Context, token secret.Token, path string, body *vaultBody) (*vaultapi.Secret, error) {
	ctx, cancel := context.WithTimeout(ctx, vaultTimeout)
	defer cancel()
	fail := func(status int, text string) (*vaultapi.Secret, error) {
		if text = token.Scrub(text); body != nil {
			text = body.SecretID.Scrub(body.RoleID.Scrub(text))
		}
		return nil, &vaultError{status, oneLine(text)}
	}

	req := v.client.NewRequest(http.MethodGet, "/v1/"+path)
	req.ClientToken, req.WrapTTL = token.Reveal(), ""
	if body != nil {
		req.Method = http.MethodPut
		if err := req.SetJSONBody(body); err != nil {
			return fail(0, err.Error())
		}
	}
	//nolint:staticcheck // The other calls hide a 404 or a redirect, and share one token.
	resp, err := v.client.RawRequestWithContext(ctx, req)
	if resp != nil {
		defer func() { _ = resp.Body.Close() }()
	}
	if e, ok := errors.AsType[*vaultapi.ResponseError](err); ok {
		return fail(e.StatusCode, strings.Join(e.Errors, "; "))
	}
	if e, ok := errors.AsType[*url.Error](err); ok {
		return fail(0, "no answer from "+v.client.Address()+": "+e.Err.Error())
	}
	if err != nil {
		return fail(0, "no answer from "+v.client.Address()+": "+err.Error())
	}
	if resp.StatusCode >= 300 {
		return fail(resp.StatusCode, "a redirect")
	}
	reply, err := vaultapi.ParseSecret(resp.Body)
	if err != nil {
		return fail(0, "the answer from "+v.client.Address()+" is cut short or is not Vault's")
	}
	if reply == nil {
		reply = &vaultapi.Secret{}
	}
	return reply, nil
}

// Version asks Vault for its version, which needs no login.
func (v *Vault) Version(ctx context.Context) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, vaultTimeout)
	defer cancel()
	status, err := v.client.Sys().SealStatusWithContext(ctx)
	switch {
	case err != nil:
		return "", errors.New(oneLine(err.Error()))
	case status.Sealed:
		return "", errors.New("it is sealed")
	}
	return status.Version, nil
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
