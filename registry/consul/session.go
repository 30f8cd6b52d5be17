package consul

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"time"

	"github.com/hashicorp/consul/api"

	"regkeep/tokens/secret"
)

// ErrNoSession is returned when a session has ended.
var ErrNoSession = errors.New("the session has ended")

// NewSession makes a session on the agent's node. The servers end it, and delete its keys, when
// the node fails, or between one and two times ttl after its last renewal.
func (c *Client) NewSession(ctx context.Context, token secret.Token, name string, ttl time.Duration) (id string, err error) {
	err = call(ctx, token, "create a session", requestTimeout, func(ctx context.Context) error {
		// The library takes a delay of zero for the default of 15 s.
		entry := &api.SessionEntry{Name: name, TTL: ttl.String(), Behavior: api.SessionBehaviorDelete, LockDelay: time.Millisecond}
		id, _, err = c.api.Session().Create(entry, new(api.WriteOptions).WithContext(ctx))
		return err
	})
	return id, err
}

// RenewSession costs the servers no write. It returns ErrNoSession for one that has ended.
func (c *Client) RenewSession(ctx context.Context, token secret.Token, id string) error {
	err := c.put(ctx, token, "renew the session", "/v1/session/renew/"+url.PathEscape(id), nil)
	if answer, ok := errors.AsType[*answerError](err); ok && answer.status == http.StatusNotFound && !errors.Is(err, secret.ErrDead) {
		return ErrNoSession
	}
	return err
}

// EndSession is idempotent.
func (c *Client) EndSession(ctx context.Context, token secret.Token, id string) error {
	return c.put(ctx, token, "end the session", "/v1/session/destroy/"+url.PathEscape(id), nil)
}

// Session says whose a session is.
type Session struct{ Name, Node string }

// Session returns the zero Session for one that has ended, or that the token may not read.
func (c *Client) Session(ctx context.Context, token secret.Token, id string) (Session, error) {
	sessions, err := get[[]Session](ctx, c, token, "read the session", "/v1/session/info/"+url.PathEscape(id))
	if len(sessions) == 0 {
		return Session{}, err
	}
	return sessions[0], err
}
