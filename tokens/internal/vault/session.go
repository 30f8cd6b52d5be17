// Package vault gets Consul tokens from Vault's Consul secrets engine.
//
// A Session is one login, shared by all who mint, renew and revoke leases with it.
// A Method is one way to log in, and has a file of its own, login_NAME.go.
//
// Vault is shared with other nodes, so a login that it refused is held back,
// also by the next process, and nothing that a cache may have given twice is
// used or revoked.
package vault

import (
	"context"
	"encoding/json"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	vaultapi "github.com/hashicorp/vault/api"
	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"regkeep/tokens/internal/lease"
	"regkeep/tokens/internal/refusal"
	"regkeep/tokens/internal/timing"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// Name is how messages name this issuer.
const Name = "Vault"

// Store keeps the login across restarts, and knows which Consul tokens are held.
type Store interface {
	// Login returns what SaveLogin was last given, or nil.
	Login() json.RawMessage
	// SaveLogin takes nil for no login. It remembers the login even if it fails.
	SaveLogin(json.RawMessage, lease.Parent) error
	// Holds reports whether any role has this Consul token.
	Holds(secret.Token) bool
}

// Config is what a Session is made from. Only StateDir is optional.
type Config struct {
	Client *vaultapi.Client
	Method Method
	Mount  string // of the auth method, without "auth/"
	Store  Store
	// StateDir is where Store writes, and where refused logins are recorded. It is
	// empty if Store is only in memory.
	StateDir string
	// LoginLock has room for one, and is shared by all sessions on one Store. A login or an unwrapping
	// may outlast its session. The next session waits for it, and finds the result in the Store.
	LoginLock chan struct{}
	// WatchFile calls changed whenever a file's content is another, until ctx ends.
	WatchFile func(ctx context.Context, path string, changed func())
	Log       hclog.Logger
}

// Session is one login to Vault. Its methods are safe for concurrent use.
type Session struct {
	config Config
	traits traits // of config.Method
	client *client
	// daemonStore reads the store of the daemon beside a command that runs once.
	daemonStore func() Store
	daemonDir   string
	// sparing says that such a command must not use up a credential.
	sparing bool

	renewal, revocation leaseAction
	mintPlaces          *semaphore.Weighted
	mintStall           stall

	wake            wait.Signal
	filesChanged    atomic.Bool
	mayBeBack       atomic.Bool // set by AskAgain
	renewalWarnings rate.Sometimes

	// loginLock is a channel so that waiting for it can end with a context. It is
	// held across requests, and guards the fields below it.
	loginLock        chan struct{}
	resumed          bool   // the store has been asked for its login
	login            *login // nil while there is none; replaced, never changed
	fileIsNewer      bool   // the method's file may hold another token than login
	loginErr         error  // why login is nil
	logins, renewals timing.Retry
	received         bool // a receiver has dealt with its file
	receipts         timing.Retry
	filesRead        bool      // a lateReader's files could be read after their last change
	unreadableSince  time.Time // zero unless they cannot be read
	losses           timing.Losses
	refusals         refusal.Log
	problems         problem.OfJobs
	loans            int

	mu            sync.Mutex
	shownLogin    *login
	shownParent   lease.Parent
	workedWith    secret.Fingerprint // the last login with which a request succeeded
	deadParent    secret.Fingerprint
	shownProblems []problem.Problem
	subscribers   []*func()
}

// NewSession takes over the client: it clears its token and turns off its retries,
// which would mint spare leases. The store is not read until the login is needed.
func NewSession(config Config) *Session {
	s := &Session{
		config: config, traits: config.Method.traits(), mintPlaces: semaphore.NewWeighted(mintsAtOnce),
		wake: wait.NewSignal(), loginLock: config.LoginLock,
		renewalWarnings: rate.Sometimes{Interval: 10 * time.Minute},
	}
	s.client = newClient(config.Client, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.announce()
	})
	// Vault's default policy allows renewal with a parameter. The policy that regkeep
	// prints allows revocation with the lease in the path.
	s.renewal.verb, s.revocation.verb = "renew", "revoke"
	s.revocation.inPath.Store(true)
	s.revocation.stall = &stall{}
	if config.StateDir != "" {
		s.refusals.Dirs = []string{config.StateDir}
	}
	return s
}

// Run keeps the login alive until ctx ends: it renews the Vault token, logs in
// again before that runs out, and follows the method's files. It revokes nothing.
func (s *Session) Run(ctx context.Context) {
	var watchers sync.WaitGroup
	defer watchers.Wait()
	for _, path := range s.traits.files {
		if path == "" {
			continue
		}
		watchers.Go(func() {
			s.config.WatchFile(ctx, path, func() {
				s.filesChanged.Store(true)
				s.wake.Notify()
			})
		})
	}
	for {
		var next timing.NextWake
		if s.lockedUntil(ctx, nil, func() { s.maintain(ctx, &next) }) != nil || !next.Sleep(ctx, s.wake) {
			return
		}
	}
}

// Version asks Vault for its version, which needs no login. The error has a
// method Remedy() string.
func (s *Session) Version(ctx context.Context) (string, error) { return s.client.version(ctx) }

// AskAgain is for when there is reason to think that an outage is over. The next request and the
// next login are not held back. It does not block.
func (s *Session) AskAgain() {
	s.client.outages.tryNow()
	s.mayBeBack.Store(true)
}

// Status never waits for I/O. The caller must not change its Problems.
func (s *Session) Status() lease.IssuerStatus {
	outage := s.client.outages.current()
	s.mu.Lock()
	defer s.mu.Unlock()
	return lease.IssuerStatus{
		Name: Name, ProblemCode: problem.Vault, IfUnknown: "check that Vault's Consul secrets engine points at this cluster",
		Parent: s.shownParent, DeadParent: s.deadParent, Problems: s.shownProblems, Outage: outage,
	}
}

// Subscribe calls changed at the start and whenever Status is another. It returns
// when ctx ends. Changed must not block, or call the Session.
func (s *Session) Subscribe(ctx context.Context, changed func()) {
	s.mu.Lock()
	s.subscribers = append(s.subscribers, &changed)
	s.mu.Unlock()
	changed()
	<-ctx.Done()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.subscribers = slices.DeleteFunc(s.subscribers, func(f *func()) bool { return f == &changed })
}

// parent needs loginLock.
func (s *Session) parent() (parent lease.Parent) {
	if l := s.login; l != nil {
		parent = lease.Parent{ID: l.ID, Token: l.Token.Token, Term: l.Term, Replaced: s.traits.makesTokens}
		if l.clockMoved() {
			parent.Term.Ends = time.Time{}
		}
	}
	return parent
}

// publish needs loginLock.
func (s *Session) publish() {
	parent, open := s.parent(), s.problems.AppendTo(nil, "")
	s.mu.Lock()
	defer s.mu.Unlock()
	s.shownLogin = s.login
	if parent == s.shownParent && slices.Equal(open, s.shownProblems) {
		return
	}
	s.shownParent, s.shownProblems = parent, open
	s.announce()
}

// announce tells Run and the subscribers that Status is another. It needs mu.
func (s *Session) announce() {
	s.wake.Notify()
	for _, changed := range s.subscribers {
		(*changed)()
	}
}
