package fleet

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v4"
	"golang.org/x/time/rate"

	"regkeep/registry/consul"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

const (
	sessionName = "regkeep"
	// A summary is written at most once in writeEvery, after the first writeBurst.
	writeEvery  = 30 * time.Second
	writeBurst  = 10
	lookEvery   = time.Second
	leaveWithin = time.Second
)

// Target is where and how a node's summary is kept. The zero Target is nowhere.
type Target struct {
	Consul       *consul.Client
	Token        secret.Token
	Prefix, Node string
	TTL          time.Duration
}

func (t Target) key() string { return KeyOf(t.Prefix, t.Node) }

// Publisher keeps one node's summary current.
type Publisher struct {
	// look returns false while it cannot tell, as during a reload. Nothing is renewed then.
	look    func() (Target, Summary, bool)
	failure atomic.Pointer[string]

	// The rest belongs to Run.
	target           Target // of the session
	session          string
	written          []byte // nil unless the session holds the key
	renewAt, retryAt time.Time
	writes           *rate.Limiter
	pauses           backoff.BackOff
}

// NewPublisher returns a Publisher that calls look about once a second.
func NewPublisher(look func() (Target, Summary, bool)) *Publisher {
	return &Publisher{
		look: look, writes: rate.NewLimiter(rate.Every(writeEvery), writeBurst),
		pauses: backoff.NewExponentialBackOff(backoff.WithInitialInterval(time.Second), backoff.WithMaxInterval(time.Minute), backoff.WithMaxElapsedTime(0)),
	}
}

// Failure says why the summary cannot be kept, or is "".
func (p *Publisher) Failure() string {
	if text := p.failure.Load(); text != nil {
		return *text
	}
	return ""
}

// Run works until ctx ends, and then removes the summary.
func (p *Publisher) Run(ctx context.Context) {
	for p.pause(ctx) {
		target, summary, known := p.look()
		if !known || time.Now().Before(p.retryAt) && target == p.target {
			continue
		}
		if target.key() != p.target.key() || target.TTL != p.target.TTL {
			p.leave(ctx)
			p.failure.Store(nil)
		}
		p.target = target
		if target.Prefix != "" {
			p.note(ctx, p.step(ctx, summary))
		}
	}
	p.leave(ctx)
}

// pause keeps to the beat only while nothing is sent. That is the same on every node, and the
// fleet's requests should not come together.
func (p *Publisher) pause(ctx context.Context) bool {
	if p.target.Prefix == "" {
		return wait.UntilBeat(ctx, 2*wait.Beat)
	}
	return wait.Sleep(ctx, lookEvery)
}

func (p *Publisher) note(ctx context.Context, err error) {
	if err == nil || ctx.Err() != nil {
		return
	}
	next := "mend that, since regkeep fleet shows this node as missing meanwhile"
	if errors.Is(err, consul.ErrDenied) {
		next = "give the cleanup token the rules that regkeep init policy-cleanup -fleet-prefix prints"
	}
	p.failure.Store(new(fmt.Sprintf("the node's summary cannot be kept: %v; %s", err, next)))
	p.retryAt = time.Now().Add(p.pauses.NextBackOff())
}

// leave has the servers delete the key now. If that fails, they do when the session ends.
func (p *Publisher) leave(ctx context.Context) {
	if p.session != "" {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), leaveWithin)
		defer cancel()
		_ = p.target.Consul.EndSession(ctx, p.target.Token, p.session)
	}
	p.session, p.written = "", nil
}

// step renews the session only while the summary can be written, so that an old one does not stay.
func (p *Publisher) step(ctx context.Context, summary Summary) error {
	if err := p.publish(ctx, summary); err != nil {
		return err
	}
	if p.written == nil || time.Now().Before(p.renewAt) {
		return nil
	}
	t := p.target
	err := t.Consul.RenewSession(ctx, t.Token, p.session)
	if errors.Is(err, consul.ErrNoSession) {
		p.session, p.written = "", nil
		return nil
	}
	if err == nil {
		err = p.audit(ctx)
	}
	if err == nil {
		p.renewAt = nextRenewal(t.TTL)
		p.failure.Store(nil)
		p.pauses.Reset()
	}
	return err
}

func nextRenewal(ttl time.Duration) time.Time { return time.Now().Add(ttl/2 + rand.N(ttl/5)) }

// publish writes a summary that has changed, as far as the limit allows.
func (p *Publisher) publish(ctx context.Context, summary Summary) error {
	value, err := summary.encode()
	if err != nil || bytes.Equal(value, p.written) {
		return err
	}
	left := p.writes.Tokens()
	if !mayWrite(left-1, true) {
		// The next change may have to wait, and it may be a token that someone is looking for.
		summary.Incomplete = true
		value, err = summary.encode()
	}
	if err != nil || bytes.Equal(value, p.written) || !mayWrite(left, summary.Well) {
		return err
	}
	if err := p.write(ctx, value); err != nil {
		return err
	}
	p.writes.Allow() // only now, so that the tries during an outage use up nothing
	p.failure.Store(nil)
	p.pauses.Reset()
	return nil
}

// mayWrite leaves one write unused when all is well, so that trouble can always follow at once.
func mayWrite(left float64, well bool) bool { return left >= 2 || !well && left >= 1 }

// audit mends the key, since anyone with the right may change or delete it. That is not held
// to the limit on writes, which someone else could otherwise use up.
func (p *Publisher) audit(ctx context.Context) error {
	key, err := p.target.Consul.Key(ctx, p.target.Token, p.target.key())
	if err != nil || key.Session == p.session && bytes.Equal(key.Value, p.written) {
		return err
	}
	return p.write(ctx, p.written)
}

func (p *Publisher) write(ctx context.Context, value []byte) (err error) {
	t := p.target
	p.written = nil
	if p.session != "" { // it may have ended since its last renewal
		err = t.Consul.RenewSession(ctx, t.Token, p.session)
	}
	if p.session == "" || errors.Is(err, consul.ErrNoSession) {
		p.session, err = t.Consul.NewSession(ctx, t.Token, sessionName, t.TTL)
	}
	if err != nil {
		return err
	}
	key := consul.Key{Key: t.key(), Value: value, Session: p.session}
	held, err := t.Consul.HoldKey(ctx, t.Token, key)
	if err == nil && !held {
		err = p.takeOver(ctx, key)
	}
	if err != nil {
		p.leave(ctx)
		return err
	}
	p.written, p.renewAt = value, nextRenewal(t.TTL)
	return nil
}

// takeOver ends the session of a daemon that was killed on this node, and no other. If another session
// holds a summary in this node's name, it deletes that. Any other value may be another program's lock.
func (p *Publisher) takeOver(ctx context.Context, key consul.Key) error {
	t := p.target
	taken := errors.New("another session holds " + key.Key)
	old, err := t.Consul.Key(ctx, t.Token, key.Key)
	if err != nil || old.Session == "" {
		return cmp.Or(err, taken)
	}
	session, err := t.Consul.Session(ctx, t.Token, old.Session)
	switch _, notSummary := decode(old.Value); {
	case err != nil:
	case session.Name == sessionName && strings.EqualFold(session.Node, t.Node):
		err = t.Consul.EndSession(ctx, t.Token, old.Session)
	case notSummary == nil:
		err = t.Consul.DeleteKey(ctx, t.Token, old)
	default:
		err = taken
	}
	if err != nil {
		return err
	}
	wait.Sleep(ctx, 10*time.Millisecond) // for that session's lock delay
	if held, err := t.Consul.HoldKey(ctx, t.Token, key); err != nil || !held {
		return cmp.Or(err, taken)
	}
	return nil
}
