package gateway

import (
	"errors"
	"log"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
)

const (
	maxHeader      = 64 << 10
	maxConnections = 512
	// stallLimit is for a request's head, for its body, and for each write of the answer.
	stallLimit = 10 * time.Second
	// idleLimit is above the 90 s of Go's clients, so that they close first.
	idleLimit = 2 * time.Minute
	// In a drain, idle connections stay open for linger, so that a busy caller is
	// told to reconnect rather than cut off in the middle of sending.
	linger     = 250 * time.Millisecond
	drainLimit = 2 * time.Second
)

// Serve answers on the listener in the background. Stop closes the listener,
// answers what has been accepted, and returns within drainLimit. Call each once.
func (g *Gateway) Serve(listener net.Listener) (stop func()) {
	g.private = listener.Addr().Network() == "unix" && strings.HasPrefix(listener.Addr().String(), "/")
	bounded := &boundedListener{Listener: listener, room: make(places, maxConnections), closed: make(chan struct{})}
	server := &http.Server{
		Handler: http.HandlerFunc(g.handle), ConnState: g.conns.track, ErrorLog: g.debugLog(),
		MaxHeaderBytes: maxHeader, ReadHeaderTimeout: stallLimit, IdleTimeout: idleLimit,
	}
	var serving sync.WaitGroup
	serving.Go(func() {
		if err := server.Serve(bounded); !errors.Is(err, net.ErrClosed) {
			g.logger.Error("the gateway has stopped accepting; restart regkeep", "error", err)
		}
	})
	// Not server.Shutdown, which drops a connection whose request it has not yet read.
	return func() {
		_ = bounded.Close()
		serving.Wait()
		g.stop()
		for began := time.Now(); time.Since(began) < drainLimit; time.Sleep(holdPoll) {
			if open, working := g.conns.count(); open == 0 || working == 0 && time.Since(began) >= linger {
				break
			}
		}
		_ = server.Close()
		g.backend.Load().closeIdle()
	}
}

func (g *Gateway) debugLog() *log.Logger {
	return g.logger.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Debug})
}

// connections knows the state of each caller's connection.
type connections struct{ states sync.Map }

func (c *connections) track(conn net.Conn, state http.ConnState) {
	if state == http.StateClosed || state == http.StateHijacked {
		c.states.Delete(conn)
	} else {
		c.states.Store(conn, state)
	}
}

func (c *connections) count() (open, working int) {
	for _, state := range c.states.Range {
		if open++; state != http.StateIdle {
			working++
		}
	}
	return open, working
}

// boundedListener leaves callers beyond its room in the kernel's queue.
type boundedListener struct {
	net.Listener
	room    places
	closed  chan struct{}
	closing sync.Once
}

func (l *boundedListener) Accept() (net.Conn, error) {
	select {
	case l.room <- struct{}{}:
	case <-l.closed:
		return nil, net.ErrClosed
	}
	conn, err := l.Listener.Accept()
	if err != nil {
		l.room.give()
		return nil, err
	}
	return &boundedConn{Conn: conn, release: sync.OnceFunc(l.room.give)}, nil
}

func (l *boundedListener) Close() error {
	l.closing.Do(func() { close(l.closed) })
	return l.Listener.Close()
}

type boundedConn struct {
	net.Conn
	release func()
}

// Write gives up on a caller that does not read, which would keep its place in the budget.
func (c *boundedConn) Write(p []byte) (int, error) {
	_ = c.SetWriteDeadline(time.Now().Add(stallLimit)) // if it is closed, Write says so
	return c.Conn.Write(p)
}

// CloseWrite lets the server finish a refusal to a caller that is still sending.
func (c *boundedConn) CloseWrite() error {
	if conn, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return conn.CloseWrite()
	}
	return nil
}

func (c *boundedConn) Close() error {
	defer c.release()
	return c.Conn.Close()
}
