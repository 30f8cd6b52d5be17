package consul

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"github.com/hashicorp/consul/api"

	"regkeep/tokens/secret"
)

// Errors wrap one of these, or secret.ErrDead, where the answer was that clear.
var (
	// ErrDenied is returned when the token lives but lacks a rule.
	ErrDenied = errors.New("permission denied")
	// ErrUnknownID is returned when the agent holds no entry with the ID.
	ErrUnknownID = errors.New("unknown ID")
	// ErrRefused is returned when the agent finds fault with a definition.
	ErrRefused = errors.New("refused")
	// ErrTooMany is returned when the agent or a server is past a limit on
	// connections or requests.
	ErrTooMany = errors.New("too many requests")
	// ErrNotStored is returned when the agent has carried out a request, and could not
	// write that to its data directory.
	ErrNotStored = errors.New("the agent cannot write to its data directory")
	// ErrBlocked is returned when the agent's http_config.block_endpoints covers the request.
	// The error's text names the path and the remedy.
	ErrBlocked = errors.New("the Consul agent blocks an endpoint that regkeep needs")

	errACLsOff  = errors.New("ACLs are off")
	errReadOnly = errors.New("a dry run writes nothing")
)

// reachPrimary is the next step when a secondary datacenter is cut off.
const reachPrimary = "check consul members -wan on a server, and that the primary has a leader"

// fileError matches what the agent says when it cannot write a service, a check or a heartbeat.
var fileError = regexp.MustCompile(`failed persisting|\b(open|write|sync|close|chmod|rename|mkdir) .*\b(services|checks)\b`)

// answerError is an answer other than 200.
type answerError struct {
	op     string
	status int
	text   string
}

func (e *answerError) Error() string {
	return fmt.Sprintf("%s: Consul answered %d: %s", e.op, e.status, e.text)
}

func (e *answerError) says(phrases ...string) bool {
	return slices.ContainsFunc(phrases, func(phrase string) bool { return strings.Contains(e.text, phrase) })
}

// Unwrap classifies the answer. Old versions use 500 for nearly everything, so
// the text counts as well as the status.
func (e *answerError) Unwrap() error {
	text := strings.ToLower(e.text)
	clientError := e.status/100 == 4
	switch {
	case clientError && (strings.Contains(text, "acl not found") || strings.Contains(text, "token does not exist")):
		return secret.ErrDead
	case clientError && strings.Contains(text, "acl support disabled"):
		return errACLsOff
	case strings.Contains(text, "primary-dc-down"): // an outage, although it reads like a denial
	case e.status == http.StatusForbidden && strings.Contains(text, "permission denied"):
		return ErrDenied
	case (e.status == http.StatusNotFound || e.status == http.StatusInternalServerError) &&
		(strings.HasPrefix(text, "unknown service") || strings.HasPrefix(text, "unknown check")):
		return ErrUnknownID
	case e.status == http.StatusTooManyRequests:
		return ErrTooMany
	case e.status == http.StatusBadRequest || strings.HasPrefix(text, "scripts are disabled"):
		return ErrRefused
	case e.status == http.StatusInternalServerError && fileError.MatchString(text):
		return ErrNotStored
	}
	return nil
}

// noAnswer is a failure to connect, or a connection that broke.
type noAnswer struct{ error }

func (e noAnswer) Unwrap() []error { return []error{e.error, secret.ErrNoAnswer} }

// NotListening reports whether a connection failed because nothing listens at the address.
func NotListening(err error) bool {
	connecting, ok := errors.AsType[*net.OpError](err)
	return ok && (errors.Is(connecting, syscall.ECONNREFUSED) || errors.Is(connecting, fs.ErrNotExist))
}

// explain names the operation and keeps the token out of the message.
func explain(op string, token secret.Token, err error) error {
	if err == nil {
		return nil
	}
	if status, ok := errors.AsType[api.StatusError](err); ok {
		answer := &answerError{op, status.Code, fmt.Sprintf("%.300s", strings.TrimSpace(token.Scrub(status.Body)))}
		if answer.says("No path to datacenter", "Remote DC has no server", "primary-dc-down") {
			return secret.Explained(fmt.Errorf("%w; the primary datacenter cannot be reached; %s", answer, reachPrimary))
		}
		return answer
	}
	if request, ok := errors.AsType[*url.Error](err); ok {
		err = request.Err
		refused := errors.Is(err, errReadOnly) || errors.Is(err, ErrBlocked)
		if !request.Timeout() && !refused && !errors.Is(err, context.Canceled) {
			err = noAnswer{err}
		}
	}
	return fmt.Errorf("%s: %w", op, err)
}
