// Package tokenhealth asks Consul about tokens: whether those that entries are on
// still live, and whether regkeep's own may read what a proxy needs.
// Every question is paced, since each goes to the servers from every node.
package tokenhealth

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v4"
	"golang.org/x/time/rate"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/task"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

const (
	// A token seen for the first time is probed once, at this rate and burst.
	firstProbeEvery = 250 * time.Millisecond
	firstProbeBurst = 16
	probeTimeout    = 3 * time.Second
	probesAtOnce    = 16
	// askAgentEvery paces the question whether the agent refuses a dead token yet.
	askAgentEvery = time.Second
)

// Status is what the servers last said of a token.
type Status struct {
	Dead    bool
	Expires time.Time
	// Refused is since when the agent, which caches tokens, is known to refuse it too.
	// Accepted is when the agent last took it although it was dead.
	Refused, Accepted time.Time

	probed, agentAsked time.Time
}

// Prober keeps the Status of the tokens that matter.
type Prober struct {
	consul *consul.Client
	status map[secret.Token]Status

	first   *rate.Limiter
	routine time.Time // of the last routine probe
	proxies time.Time // of the last probe in the proxies' own turn
	pauses  backoff.BackOff
	retry   time.Time // no probe before this, after one that got no answer
}

// NewProber returns a Prober. With unpaced it asks about all new tokens at once.
func NewProber(client *consul.Client, unpaced bool) *Prober {
	limit := rate.Every(firstProbeEvery)
	if unpaced {
		limit = rate.Inf
	}
	return &Prober{
		consul: client, status: map[secret.Token]Status{}, first: rate.NewLimiter(limit, firstProbeBurst),
		routine: time.Now(), proxies: time.Now(), pauses: task.NewBackoff(probeTimeout, probeEvery),
	}
}

// Status returns the zero Status for a token that has not been probed.
func (p *Prober) Status(token secret.Token) Status { return p.status[token] }

// Interest is what the choice of probes is made from.
type Interest struct {
	InUse map[secret.Token]node.TokenUse
	// Held tokens need no probe: once replaced, their entries move in any case.
	Held map[secret.Fingerprint]intent.Holder
	// Own are regkeep's current tokens. The Reader is tried by every poll of the agent.
	Own    []secret.Token
	Reader secret.Token
	// Named are those of Own that are neither the registration nor the cleanup token.
	Named []secret.Token
	// OfServices are regkeep's current tokens for single services, and not in Own. Each has
	// an entry on it, whose drift shows its death, so they are probed like someone else's.
	OfServices []secret.Token
	// Suspects are the tokens that may be the cause of drift.
	Suspects []Suspect
	// ServersDown stops all probes. The retries of the catalog pace the return.
	ServersDown bool
}

// Suspect is a token with the times of a difference that it may cause.
type Suspect struct {
	Token secret.Token
	// The difference began at Since, and counts as drift from Due.
	Since, Due time.Time
}

// Outcome is what a round of probes found.
type Outcome struct {
	Changed map[secret.Token]bool // they died, came back, or have another expiry
	DeadOwn []secret.Token        // their keepers verify that, so their Status is not changed
	Next    time.Time
}

// Probe asks the servers about the tokens that are due: those behind drift, those
// seen for the first time, and one more now and then.
func (p *Prober) Probe(ctx context.Context, in Interest) Outcome {
	clock := &task.Clock{Now: time.Now()}
	chosen := slices.Collect(maps.Keys(p.choose(in, clock)))
	out := Outcome{Next: clock.Next}
	if len(chosen) == 0 {
		return out
	}
	out.Changed = map[secret.Token]bool{}
	answers, errs := p.ask(ctx, chosen)
	failed := false
	for i, token := range chosen {
		old, answer := p.status[token], answers[i]
		switch {
		case answer.Dead && in.owns(token):
			out.DeadOwn = append(out.DeadOwn, token)
			continue
		case answer.Dead:
			answer.Expires, answer.Refused, answer.Accepted = old.Expires, old.Refused, old.Accepted
		case errs[i] != nil:
			failed = true
			continue
		}
		p.status[token] = answer
		if answer.Dead != old.Dead || !answer.Expires.Equal(old.Expires) {
			out.Changed[token] = true
		}
	}
	if failed {
		p.retry = time.Now().Add(p.pauses.NextBackOff())
		out.Next = wait.Earliest(out.Next, p.retry)
	} else {
		p.pauses.Reset()
	}
	return out
}

func (p *Prober) ask(ctx context.Context, tokens []secret.Token) ([]Status, []error) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	answers, errs := make([]Status, len(tokens)), make([]error, len(tokens))
	task.ForEach(tokens, probesAtOnce, func(i int, token secret.Token) {
		answers[i].probed = time.Now()
		life, err := p.consul.Lifetime(ctx, token)
		answers[i].Expires, answers[i].Dead, errs[i] = life.Expires, errors.Is(err, secret.ErrDead), err
	})
	return answers, errs
}

// AskAgent finds out whether the agent has begun to refuse a dead token.
func (p *Prober) AskAgent(ctx context.Context, token secret.Token) {
	status := p.status[token]
	if !status.Dead || !status.Refused.IsZero() || time.Since(status.agentAsked) < askAgentEvery {
		return
	}
	status.agentAsked = time.Now()
	if err := p.consul.Accepts(ctx, token); errors.Is(err, secret.ErrDead) {
		status.Refused = time.Now()
	} else if err == nil {
		status.Accepted = status.agentAsked
	}
	p.status[token] = status
}

// Hurry raises the pace of first probes. It is for a node whose workloads' tokens are to be
// extended: each of those must be asked about within its life, which may be a minute.
func (p *Prober) Hurry() {
	const perSecond = 64
	p.first.SetLimit(max(p.first.Limit(), perSecond))
	p.first.SetBurst(perSecond)
}
