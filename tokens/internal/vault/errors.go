package vault

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"regkeep/tokens/internal/lease"
)

// requestError is a failed request, in one line and free of secrets.
type requestError struct {
	status  int // 0 if Vault did not answer
	text    string
	retryAt time.Time // from Retry-After; zero without one
	foreign bool      // the answer is not in the form of Vault's errors
	outage  int       // see lease.OutageError
}

func (e *requestError) Error() string {
	if e.status == 0 {
		return e.text
	}
	return strings.TrimSuffix(fmt.Sprintf("Vault answered %d: %s", e.status, e.text), ": ")
}

func (e *requestError) says(phrases ...string) bool {
	return slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(e.text, phrase) })
}

// busy is an answer that asks for the same request a little later.
func (e *requestError) busy() bool {
	return e.status == http.StatusTooManyRequests || e.status == http.StatusPreconditionFailed
}

// Is makes a busy answer match lease.ErrBusy.
func (e *requestError) Is(target error) bool { return target == lease.ErrBusy && e.busy() }

// wrongNode is an answer that another node behind the same address may not give.
func (e *requestError) wrongNode() bool {
	return e.status == http.StatusServiceUnavailable || e.status == http.StatusTemporaryRedirect
}

// Remedy is the next step, whatever was asked. It is empty if the text has one.
func (e *requestError) Remedy() string {
	switch {
	case e.status == 0 && e.says("-vault-"):
		return ""
	case e.status == 0 && e.says("tls:"):
		return "check Vault's certificate and the TLS settings for Vault"
	case e.status == 0:
		return "check -vault-addr, and that Vault is running and can be reached"
	case e.status/100 == 3:
		return "redirects are not followed, so give the address of the active node or of a standby that forwards requests"
	case e.status == http.StatusTooManyRequests:
		return "a quota in Vault is used up; if this lasts, see sys/quotas"
	case e.status == http.StatusPreconditionFailed:
		return "this Vault node lags behind the active one; if this lasts, give the address of the active node"
	case e.status == http.StatusServiceUnavailable:
		return "check that Vault is unsealed and has an active node"
	case e.status/100 == 4:
		return "check that -vault-addr is Vault's address, with the right scheme"
	}
	return "see the log of Vault, and of any proxy before it"
}

// answered reports whether Vault gave this status and, if any phrases are
// listed, one of them.
func answered(err error, status int, phrases ...string) bool {
	e, ok := errors.AsType[*requestError](err)
	return ok && e.status == status && (len(phrases) == 0 || e.says(phrases...))
}

// refusedCredential reports whether Vault may have counted a login as failed.
func refusedCredential(err error) bool {
	e, ok := errors.AsType[*requestError](err)
	return ok && e.status == http.StatusBadRequest && !e.foreign && !e.says("missing client token", "source address")
}

// needsToken reports whether Vault has answered as it does when a path needs a token
// and gets none.
func needsToken(err error) bool {
	return answered(err, http.StatusForbidden) || answered(err, http.StatusBadRequest, "missing client token")
}

// turnedDown reports whether Vault has understood a request, and would not grant it again either.
func turnedDown(err error) bool {
	e, ok := errors.AsType[*requestError](err)
	return ok && e.status/100 == 4 && !e.busy() && !e.foreign
}

// explain adds what was being done and the next step; ifRefused is the step
// for a request that Vault understood and turned down.
func explain(err error, doing, ifRefused string) error {
	e, ok := errors.AsType[*requestError](err)
	if !ok {
		return err
	}
	next := e.Remedy()
	if turnedDown(err) {
		next = ifRefused
	}
	if next == "" {
		return fmt.Errorf("cannot %s: %w", doing, err)
	}
	return fmt.Errorf("cannot %s: %w; %s", doing, err, next)
}

// explainEngine is explain for a request that Vault passes on to Consul. Vault
// reports a failure there as 400 or 500, with the words of its Consul client.
// The path is that of a role's credentials, or of a lease.
func explainEngine(err error, path, doing, ifRefused string) error {
	e, ok := errors.AsType[*requestError](err)
	if !ok || e.status != http.StatusBadRequest && e.status != http.StatusInternalServerError {
		return explain(err, doing, ifRefused)
	}
	mount, _, _ := strings.Cut(path, "/creds/")
	switch {
	case e.says("No such ACL", "no such ACL"):
		return fmt.Errorf("cannot %s: %w; the role under %s/roles names a policy or role that Consul does not have", doing, err, mount)
	case e.says("Endpoint is blocked"):
		return fmt.Errorf("cannot %s: %w; the Consul agent in %s/config/access has /v1/acl/token in "+
			"http_config.block_endpoints, so give Vault another agent, or lift that block", doing, err, mount)
	case e.says("Unexpected response code", "/v1/acl/", "config/access"):
		return fmt.Errorf("cannot %s: %w; Vault itself cannot use Consul, so check the address and the token in %s/config/access, and that Consul has a leader", doing, err, mount)
	}
	return explain(err, doing, ifRefused)
}
