package crowd

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/http"
	"time"
)

const (
	// maxHeaderLines is needed beside a limit in bytes, because a parsed header
	// takes about 100 bytes of memory, however short it is.
	maxHeaderLines = 200
	// headerRead bounds the lines that one read can add before they are counted.
	headerRead = 1 << 10
)

var errHeaderLines = errors.New("too many header lines")

// Conn is one caller's connection.
type Conn struct {
	net.Conn
	set *Connections

	// set.mu guards these.
	state       http.ConnState
	since       time.Time // of the last change of state
	trusted     bool
	kept        int
	headerLines int // read since the last change of state
	cancel      context.CancelFunc
}

type connKey struct{}

// Of returns the connection of a request to a server that Bound has set up.
func Of(r *http.Request) *Conn { return r.Context().Value(connKey{}).(*Conn) }

// context ends when the connection is closed. The server's own context does not
// while a body is unread.
func (c *Conn) context(parent context.Context) context.Context {
	c.set.mu.Lock()
	defer c.set.mu.Unlock()
	ctx, cancel := context.WithCancel(parent)
	c.cancel = cancel
	return context.WithValue(ctx, connKey{}, c)
}

// Trust exempts the connection, for as long as it lasts, from being closed to admit another.
func (c *Conn) Trust() {
	c.set.mu.Lock()
	defer c.set.mu.Unlock()
	c.trusted = true
}

// Keep exempts the connection until release is called, which must be once.
func (c *Conn) Keep() (release func()) {
	add := func(n int) {
		c.set.mu.Lock()
		defer c.set.mu.Unlock()
		c.kept, c.since = c.kept+n, time.Now()
	}
	add(1)
	return func() { add(-1) }
}

func (c *Conn) enter(state http.ConnState) {
	c.set.mu.Lock()
	defer c.set.mu.Unlock()
	c.state, c.since, c.headerLines = state, time.Now(), 0
}

// Read fails once a request's head has too many lines; the server then answers 400.
func (c *Conn) Read(p []byte) (int, error) {
	c.set.mu.Lock()
	state, lines := c.state, c.headerLines
	c.set.mu.Unlock()
	if state == http.StateActive { // the head has been read
		return c.Conn.Read(p)
	}
	if lines > maxHeaderLines {
		return 0, errHeaderLines
	}
	n, err := c.Conn.Read(p[:min(len(p), headerRead)])
	c.set.mu.Lock()
	defer c.set.mu.Unlock()
	c.headerLines += bytes.Count(p[:n], []byte("\n"))
	return n, err
}

// Write gives up on a caller that does not read.
func (c *Conn) Write(p []byte) (int, error) {
	_ = c.SetWriteDeadline(time.Now().Add(c.set.limits.Stall)) // if it is closed, Write says so
	return c.Conn.Write(p)
}

// CloseWrite lets the server finish a refusal to a caller that is still sending.
func (c *Conn) CloseWrite() error {
	if conn, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return conn.CloseWrite()
	}
	return nil
}

// Close removes the connection from its set, and ends the context of its request.
func (c *Conn) Close() error {
	c.set.mu.Lock()
	delete(c.set.open, c)
	cancel := c.cancel
	c.set.mu.Unlock()
	if cancel != nil {
		cancel()
	}
	return c.Conn.Close()
}
