package reconcile

import (
	"context"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/hashicorp/go-hclog"

	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/registry/intent"
	"regkeep/registry/nomad"
	"regkeep/tokens/secret"
)

// Options are the parts of a Reconciler.
type Options struct {
	Consul *consul.Client
	Nomad  *nomad.Witness // nil if Nomad is not consulted
	// DataDir has an empty Path if there is none to read. Without Mirror it is
	// listed on each pass, and nothing can be moved.
	DataDir datadir.Dir
	Mirror  *datadir.Mirror
	Log     *intent.Log
	Logger  hclog.Logger
	Rules   Rules
	DryRun  bool // plan everything, apply nothing
	GC      bool
	// ProbeAll lifts the limit on token probes, for a run that is soon over.
	ProbeAll bool
	// Wake asks for another pass. It must not block.
	Wake func()
}

// Input is what a pass is given. A token is nil while there is no valid one; with
// ACLs off it is the zero token.
type Input struct {
	Registration, Cleanup *secret.Token
	// Held are registration tokens that regkeep has or had, dead ones included.
	Held     []secret.Token
	Declared *registry.Declarations // nil without a services directory
}

// Report is the outcome of a pass.
type Report struct {
	Self consul.Self // zero until the agent has answered
	// Observed is set if the agent was read, and Complete if the catalog was too.
	Observed, Complete bool
	Entries            []EntryStatus
	Orphans            []*Orphan
	Problems           []Problem
	// OnToken counts the entries that need each token; maintenance checks do not.
	OnToken map[secret.Fingerprint]int
	// Waiting counts those of them that move by themselves after their next probe.
	Waiting map[secret.Fingerprint]int
	// Busy is set while moves or repairs are owed, and Unconfirmed until the
	// catalog has been read after the last of them.
	Busy, Unconfirmed bool
	// Err is why the agent was not read, if a fault is to blame.
	Err error
	// Reader is the token that the agent was read with.
	Reader secret.Token
	// Dead lists those of the Input's tokens that Consul called dead.
	Dead []secret.Token
	// Next is when a pass is due even if nothing happens.
	Next           time.Time
	Moves, Repairs int
}

// Reconciler runs passes for the local node. Pass is not for concurrent use.
type Reconciler struct {
	Options
	reader   reader
	watchdog *watchdog
	probes   probes
	ledger   ledger
	rights   rights
	fights   fights
	// agentToken has the signs that the Consul agent's own token is dead or weak.
	agentToken agentToken
	// journaled is set once this process has compared the log with the agent's files.
	journaled bool
	// broken lists the files that cannot be used, and has done so since brokenSince.
	broken      []string
	brokenSince time.Time

	self      consul.Self
	selfRead  time.Time
	selfToken secret.Token
	catalog   *consul.Watch
	allocs    *nomad.Watch
	// prefer is a registration token that reads more than the cleanup token does.
	prefer secret.Token

	confirm     bool // the last pass wrote, so this one reads consistently
	serverRetry backoff.BackOff
	serverWait  time.Time
	serverErr   error

	since    sinceMap
	touched  map[registry.Key]time.Time // by regkeep's own move or delete, folded
	setbacks setbacks

	mu       sync.Mutex // for what moves share: setbacks, fights, touched, notices
	notices  map[Problem]time.Time
	overflow int
}

const (
	// restEvery is the longest gap between passes.
	restEvery = 10 * time.Second
	// retryEvery is the gap while the local agent cannot be read.
	retryEvery = time.Second
	// noticeFor is how long a one-off problem stays in the report.
	noticeFor = time.Hour
)

// New starts the TTL watchdog, if there is a Mirror. Close stops it.
func New(o Options) *Reconciler {
	r := &Reconciler{
		Options:  o,
		reader:   reader{consul: o.Consul},
		probes:   probes{standing: map[secret.Token]standing{}},
		touched:  map[registry.Key]time.Time{},
		setbacks: setbacks{},
		fights:   fights{},
		notices:  map[Problem]time.Time{},
		serverRetry: backoff.NewExponentialBackOff(backoff.WithInitialInterval(250*time.Millisecond),
			backoff.WithMaxInterval(15*time.Second), backoff.WithMaxElapsedTime(0)),
	}
	switch {
	case o.Mirror != nil:
		r.reader.files = o.Mirror
		if !o.DryRun {
			r.watchdog = startWatchdog(o)
		}
	case o.DataDir.Path != "":
		r.reader.files = o.DataDir
	}
	return r
}

// Close ends the background work.
func (r *Reconciler) Close() {
	r.stopWatches()
	if r.watchdog != nil {
		r.watchdog.stop()
	}
}

func (r *Reconciler) stopWatches() {
	if r.catalog != nil {
		r.catalog.Stop()
	}
	if r.allocs != nil {
		r.allocs.Stop()
	}
	r.catalog, r.allocs = nil, nil
}

// pass is the state of one pass.
type pass struct {
	*Reconciler
	in     Input
	report Report
	snap   *snapshot
}

// Pass observes, plans and applies once. Queries that it starts run until ctx
// ends or the Reconciler is closed.
func (r *Reconciler) Pass(ctx context.Context, in Input) Report {
	p := &pass{Reconciler: r, in: in}
	p.report.Next = time.Now().Add(restEvery)
	if pl := p.decide(ctx); pl != nil {
		p.report.Observed, p.report.Complete = true, p.snap.catalog != nil
		p.report.Entries, p.report.Orphans, p.report.OnToken = pl.entries, pl.orphans, pl.onToken
		p.report.Problems = append(p.report.Problems, pl.problems...)
		p.report.Busy, p.report.Waiting = pl.busy, pl.waiting
		p.report.Problems = append(p.report.Problems, r.agentToken.problems(p.snap)...)
		p.wakeAt(pl.next)
		if !r.DryRun {
			p.apply(ctx, pl)
		}
	} else {
		p.listFromFiles()
		r.ledger.interrupt()
		clear(r.fights)
		r.since, r.selfRead = nil, time.Time{}
		p.wakeAt(time.Now().Add(retryEvery))
	}
	if r.watchdog != nil {
		r.watchdog.setToken(p.in.Registration)
	}
	_ = p.flush()
	p.reportNotices()
	p.report.Self = r.self
	return p.report
}

// decide returns the plan, or nil if the agent cannot be read.
func (p *pass) decide(ctx context.Context) *plan {
	for fresh := p.confirm; ; fresh = true {
		p.report.Problems = nil
		if p.snap = p.observe(ctx, fresh); p.snap == nil {
			return nil
		}
		pl := makePlan(p.snap)
		if fresh || p.DryRun || len(pl.repairs)+len(pl.deletes)+len(pl.burials) == 0 {
			return pl
		}
	}
}

func (p *pass) wakeAt(t time.Time) {
	if !t.IsZero() && t.Before(p.report.Next) {
		p.report.Next = t
	}
}

func (p *pass) problem(code string, err error) {
	p.report.Problems = append(p.report.Problems, Problem{code, err.Error()})
}

// flush writes the log. It has reported the error that it returns.
func (p *pass) flush() error {
	err := p.Log.Flush()
	for _, note := range p.Log.Notes() {
		p.Logger.Warn("state was set aside", "detail", note)
	}
	if err != nil {
		problem := Problem{codeState, err.Error() + "; moves go on, deletes wait until the state directory can be written"}
		if n := len(p.report.Problems); n == 0 || p.report.Problems[n-1] != problem {
			p.report.Problems = append(p.report.Problems, problem)
		}
		p.wakeAt(time.Now().Add(2 * retryEvery))
	}
	return err
}

// notice keeps a one-off problem in the report for a while.
func (r *Reconciler) notice(code, message string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	const maxNotices = 100
	if len(r.notices) < maxNotices {
		r.notices[Problem{code, message}] = time.Now()
	}
}

func (p *pass) reportNotices() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for problem, at := range p.notices {
		if time.Since(at) > noticeFor {
			delete(p.notices, problem)
		} else {
			p.report.Problems = append(p.report.Problems, problem)
		}
	}
}
