package gateway

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

const (
	maxStreams = 1024
	// maxPassedStreams is for those that are lent nothing.
	maxPassedStreams = 768
	// Streams leave a replaced token within this share of the time that it has left.
	spreadShare = 0.8
)

// streamSet has the open gRPC calls.
type streamSet struct {
	mu     sync.Mutex
	open   map[*stream]bool
	passed int
	// leaveBy has, for each replaced token, when the last of its streams is to have ended.
	leaveBy  map[secret.Token]time.Time
	lastFull time.Time

	agentErr atomic.Pointer[agentFailure] // nil if the agent answered the last call
}

type agentFailure struct {
	at  time.Time
	err error
}

// add refuses at once past a limit. Envoy comes back by itself.
func (set *streamSet) add(s *stream) (leave func(), err error) {
	set.mu.Lock()
	defer set.mu.Unlock()
	passed := 1
	if s.lend {
		passed = 0
	}
	if len(set.open) >= maxStreams || set.passed+passed > maxPassedStreams {
		set.lastFull = time.Now()
		return nil, limitReached(streamLimits)
	}
	set.open[s], set.passed = true, set.passed+passed
	return func() {
		set.mu.Lock()
		defer set.mu.Unlock()
		delete(set.open, s)
		set.passed -= passed
	}, nil
}

var streamLimits = fmt.Sprintf("%d streams, or %d with tokens of their own", maxStreams, maxPassedStreams)

// takeCurrent lends a stream the current token, if there is one. Under the lock, that token cannot
// be replaced and pass EndStreamsOn unseen.
func (set *streamSet) takeCurrent(s *stream) (ok bool) {
	set.mu.Lock()
	defer set.mu.Unlock()
	token, ok := s.tokens.Current()
	if ok {
		s.token = token
	}
	return ok
}

func (set *streamSet) noteAgent(address string, err error) {
	if err == nil {
		set.agentErr.Store(nil)
		return
	}
	set.agentErr.Store(&agentFailure{time.Now(), fmt.Errorf("%s: %w", address, err)})
}

// byToken lists the streams by the token that they are lent.
func (set *streamSet) byToken() map[secret.Token][]*stream {
	set.mu.Lock()
	defer set.mu.Unlock()
	on := map[secret.Token][]*stream{}
	for s := range set.open {
		on[s.token] = append(on[s.token], s)
	}
	return on
}

// move ends a stream so that its proxy connects again and is lent the current token.
func (s *stream) move() {
	s.end(errMoved)
	s.gateway.counts.streamMoves.Inc()
}

// EndStreamsOn is called before a token is revoked. As a rule its streams have left it by then.
func (g *Gateway) EndStreamsOn(token secret.Token) {
	if token.IsZero() {
		return
	}
	for _, s := range g.streams.byToken()[token] {
		s.move()
	}
}

// reviewStreams ends the streams whose loan is withdrawn, and this beat's share of those on each replaced token.
func (g *Gateway) reviewStreams() {
	on := g.streams.byToken()
	maps.DeleteFunc(g.streams.leaveBy, func(token secret.Token, _ time.Time) bool { return on[token] == nil })
	if len(on) == 0 {
		return
	}
	files := g.readKeys()
	for token, streams := range on {
		for _, s := range streams {
			if err := s.stillGranted(g.stopping, files); err != nil {
				s.end(err)
			}
		}
		if !token.IsZero() {
			g.moveSome(token, streams)
		}
	}
}

func (g *Gateway) moveSome(token secret.Token, streams []*stream) {
	lender := streams[0].tokens
	if current, ok := lender.Current(); !ok || current == token {
		return
	}
	by := time.Now().Add(time.Duration(spreadShare * float64(lender.TimeLeft(token))))
	by = wait.Earliest(by, g.streams.leaveBy[token])
	g.streams.leaveBy[token] = by
	share := math.Ceil(float64(len(streams)) * float64(reviewEvery) / float64(max(time.Until(by), reviewEvery)))
	// Consul watches for a proxy with the token of its registration. If that moves last, the proxy starts over twice.
	ready := slices.DeleteFunc(streams, func(s *stream) bool { return g.mesh.RegisteredWith(s.proxy) == token })
	for _, s := range ready[:min(int(share), len(ready))] {
		s.move()
	}
}

// Way says on whose token a proxy's stream is.
type Way string

// The ways.
const (
	ByKey       Way = "key"
	ByExtension Way = "extended"
	ByOwnToken  Way = "own"
)

// Stream is an open stream of a proxy.
type Stream struct {
	Proxy string
	Way   Way
	// Token is the one that Consul sees.
	Token secret.Fingerprint
	Since time.Time
}

// Streams lists those whose proxy is known and that the agent has accepted, in no order.
func (g *Gateway) Streams() (list []Stream) {
	for token, streams := range g.streams.byToken() {
		for _, s := range streams {
			one := Stream{s.proxy, ByExtension, token.Fingerprint(), s.began}
			if s.holder {
				one.Way = ByKey
			} else if !s.lend {
				one.Way, one.Token = ByOwnToken, s.presented.Fingerprint()
			}
			if s.proxy != "" && s.answered.Load() {
				list = append(list, one)
			}
		}
	}
	return list
}

// AgentError says why the agent's xDS port did not answer the last call, if that was in the last minute.
func (g *Gateway) AgentError() error {
	if last := g.streams.agentErr.Load(); last != nil && time.Since(last.at) < fullFor {
		return last.err
	}
	return nil
}
