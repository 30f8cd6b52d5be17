// Package crowd bounds the connections of an HTTP server, so that callers who
// hold connections open can neither keep others out nor use up the memory.
//
// When a limit is reached, the connection that has gone longest without starting
// or finishing a request is closed to admit the next. A handler exempts a
// connection with Trust or Keep. If all are exempt, new callers wait.
package crowd

import (
	"context"
	"net"
	"net/http"
	"sync"
	"time"
)

const (
	// minAge gives a new connection time to send a request, so that the handler can trust it.
	minAge = 100 * time.Millisecond
	// retryEvery is how often a waiting caller's admission is tried again.
	retryEvery = 10 * time.Millisecond
)

// Limits are the bounds of one server.
type Limits struct {
	// Open is the most connections, and Untrusted the most of them without Trust.
	Open, Untrusted int
	// Stall is the longest time that one write may take.
	Stall time.Duration
}

// Connections is the open connections of one server.
type Connections struct {
	limits Limits

	mu       sync.Mutex
	open     map[*Conn]struct{}
	lastFull time.Time
}

// New returns an empty set.
func New(limits Limits) *Connections {
	return &Connections{limits: limits, open: map[*Conn]struct{}{}}
}

// Bound sets the server's connection hooks, and returns the listener that it must serve.
func (s *Connections) Bound(server *http.Server, inner net.Listener) net.Listener {
	server.ConnState = func(conn net.Conn, state http.ConnState) { conn.(*Conn).enter(state) }
	server.ConnContext = func(ctx context.Context, conn net.Conn) context.Context {
		return conn.(*Conn).context(ctx)
	}
	closed := make(chan struct{})
	return &listener{Listener: inner, set: s, closed: closed, markClosed: sync.OnceFunc(func() { close(closed) })}
}

// Count returns how many connections are open, and how many of those are not idle.
func (s *Connections) Count() (open, working int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for conn := range s.open {
		if conn.state != http.StateIdle {
			working++
		}
	}
	return len(s.open), working
}

// LastFull is when a limit last closed a connection or kept one out; zero if never.
func (s *Connections) LastFull() time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lastFull
}

// admit adds a connection if the limits allow. Otherwise it returns the one to
// close first, or nil if none may be closed now.
func (s *Connections) admit(conn *Conn) (admitted bool, oldest *Conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now, untrusted := time.Now(), 0
	for other := range s.open {
		if other.trusted {
			continue
		}
		untrusted++
		if other.kept == 0 && (oldest == nil || other.since.Before(oldest.since)) {
			oldest = other
		}
	}
	if len(s.open) < s.limits.Open && untrusted < s.limits.Untrusted {
		s.open[conn], conn.since = struct{}{}, now
		return true, nil
	}
	if oldest != nil && now.Sub(oldest.since) < minAge {
		return false, nil
	}
	s.lastFull = now
	return false, oldest
}

type listener struct {
	net.Listener
	set        *Connections
	closed     chan struct{}
	markClosed func()
}

func (l *listener) Accept() (net.Conn, error) {
	inner, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	conn := &Conn{Conn: inner, set: l.set}
	for {
		admitted, oldest := l.set.admit(conn)
		if admitted {
			return conn, nil
		}
		if oldest != nil {
			_ = oldest.Close()
			continue
		}
		select {
		case <-time.After(retryEvery):
		case <-l.closed:
			_ = inner.Close()
			return nil, net.ErrClosed
		}
	}
}

func (l *listener) Close() error {
	l.markClosed()
	return l.Listener.Close()
}
