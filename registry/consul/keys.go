package consul

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/consul/api"

	"regkeep/tokens/secret"
)

// Key is a key of the KV store.
type Key struct {
	Key         string
	Value       []byte
	Session     string // that holds it; empty if none does
	ModifyIndex uint64
}

// Keys reads every key under a prefix from the leader. Consul leaves out, without an error,
// those that the token may not read.
func (c *Client) Keys(ctx context.Context, token secret.Token, prefix string) ([]Key, error) {
	return c.keys(ctx, token, prefix, "?recurse")
}

// Key reads one key from any server. It is the zero Key if there is none.
func (c *Client) Key(ctx context.Context, token secret.Token, key string) (Key, error) {
	keys, err := c.keys(ctx, token, key, "?stale")
	if len(keys) == 0 {
		return Key{}, err
	}
	return keys[0], err
}

// keyPath escapes a key, but not its slashes.
func keyPath(key string) string { return (&url.URL{Path: "/v1/kv/" + key}).EscapedPath() }

func (c *Client) keys(ctx context.Context, token secret.Token, key, query string) ([]Key, error) {
	keys, err := get[[]Key](ctx, c, token, "read "+key+" from the KV store", keyPath(key)+query)
	if answer, ok := errors.AsType[*answerError](err); ok && answer.status == http.StatusNotFound && answer.text == "" {
		return nil, nil
	}
	return keys, err
}

// HoldKey writes a key under a session. It reports false if another session holds the key.
func (c *Client) HoldKey(ctx context.Context, token secret.Token, key Key) (held bool, err error) {
	path := keyPath(key.Key) + "?acquire=" + url.QueryEscape(key.Session)
	answer, _, err := c.request(ctx, token, "write "+key.Key+" to the KV store", http.MethodPut, path, key.Value)
	return strings.TrimSpace(string(answer)) == "true", err
}

// DeleteKey deletes a key unless it has changed since it was read, even if a session holds it.
func (c *Client) DeleteKey(ctx context.Context, token secret.Token, key Key) error {
	path := keyPath(key.Key) + "?cas=" + strconv.FormatUint(key.ModifyIndex, 10)
	_, _, err := c.request(ctx, token, "delete "+key.Key+" from the KV store", http.MethodDelete, path, nil)
	return err
}

// ErrNoSession is returned when a session has ended.
var ErrNoSession = errors.New("the session has ended")

// NewSession makes a session on the agent's node. The servers end it, and delete its keys, when
// the node fails, or between one and two times ttl after its last renewal.
func (c *Client) NewSession(ctx context.Context, token secret.Token, name string, ttl time.Duration) (id string, err error) {
	ctx, cancel := under(ctx, token, requestTimeout)
	defer cancel()
	// The library takes a delay of zero for the default of 15 s.
	entry := &api.SessionEntry{Name: name, TTL: ttl.String(), Behavior: api.SessionBehaviorDelete, LockDelay: time.Millisecond}
	id, _, err = c.api.Session().Create(entry, new(api.WriteOptions).WithContext(ctx))
	return id, explain("create a session", token, err)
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
