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
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	vaultapi "github.com/hashicorp/vault/api"
	"golang.org/x/time/rate"

	"regkeep/tokens/internal/lease"
	"regkeep/tokens/internal/problems"
	"regkeep/tokens/internal/refusal"
	"regkeep/tokens/internal/timing"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

const (
	// Name is how messages name this issuer.
	Name = "Vault"
	// ProblemCode is the code of every problem with Vault.
	ProblemCode = "vault"
)

// Store keeps the login across restarts, and knows which Consul tokens are held.
type Store interface {
	// Login returns what SaveLogin was last given, or nil.
	Login() json.RawMessage
	// SaveLogin takes nil for no login. It remembers the login even if it fails.
	SaveLogin(json.RawMessage) error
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

	wake            wait.Signal
	filesChanged    atomic.Bool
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
	losses           timing.Losses
	refusals         refusal.Log
	problems         problems.Set
	loans            int

	mu            sync.Mutex
	shownParent   lease.Parent
	deadParent    secret.Fingerprint
	shownProblems []secret.Problem
	subscribers   []*func()
}

// NewSession takes over the client: it clears its token and turns off its retries,
// which would mint spare leases. The store is not read until the login is needed.
func NewSession(config Config) *Session {
	s := &Session{
		config: config, traits: config.Method.traits(), client: newClient(config.Client),
		wake: wait.NewSignal(), loginLock: make(chan struct{}, 1),
		renewalWarnings: rate.Sometimes{Interval: 10 * time.Minute},
	}
	// Vault's default policy allows renewal with a parameter. The policy that regkeep
	// prints allows revocation with the lease in the path.
	s.renewal.verb, s.revocation.verb = "renew", "revoke"
	s.revocation.inPath.Store(true)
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
		_ = s.locked(ctx, func() { s.maintain(ctx, &next) }) // it fails only when ctx has ended
		if !next.Sleep(ctx, s.wake) {
			return
		}
	}
}

// Version asks Vault for its version, which needs no login. The error has a
// method Remedy() string.
func (s *Session) Version(ctx context.Context) (string, error) { return s.client.version(ctx) }

// Status never waits for I/O. The caller must not change its Problems.
func (s *Session) Status() lease.IssuerStatus {
	s.mu.Lock()
	defer s.mu.Unlock()
	return lease.IssuerStatus{
		Name: Name, ProblemCode: ProblemCode, IfUnknown: "check that Vault's Consul secrets engine points at this cluster",
		Parent: s.shownParent, DeadParent: s.deadParent, Problems: s.shownProblems,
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

// locked runs f with loginLock held, and then brings Status up to date.
func (s *Session) locked(ctx context.Context, f func()) error {
	select {
	case s.loginLock <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	defer func() { <-s.loginLock }()
	if !s.resumed {
		s.resumed = true
		s.resume()
	}
	f()
	s.publish()
	return nil
}

// publish needs loginLock.
func (s *Session) publish() {
	var parent lease.Parent
	if l := s.login; l != nil {
		parent = lease.Parent{ID: l.ID, Token: l.Token.Token, Term: l.Term, Replaced: s.traits.makesTokens}
	}
	open := s.problems.AppendTo(nil)

	s.mu.Lock()
	defer s.mu.Unlock()
	if parent == s.shownParent && slices.Equal(open, s.shownProblems) {
		return
	}
	s.shownParent, s.shownProblems = parent, open
	s.wake.Notify()
	for _, changed := range s.subscribers {
		(*changed)()
	}
}

// withLogin calls f with the login. If Vault refuses because that has died, it
// logs in and calls f once more; a refused request has minted nothing.
func (s *Session) withLogin(ctx context.Context, f func(login) error) error {
	first, err := s.loginAfter(ctx, login{}, nil)
	if err != nil {
		return err
	}
	denial := f(first)
	if !answered(denial, http.StatusForbidden) {
		return denial
	}
	second, err := s.loginAfter(ctx, first, denial)
	if err != nil {
		return err
	}
	if second.ID == first.ID {
		return denial
	}
	return f(second)
}

// loginAfter returns a login, having dropped the refused one if it is dead.
func (s *Session) loginAfter(ctx context.Context, refused login, denial error) (l login, err error) {
	interrupted := s.locked(ctx, func() {
		if denial != nil && s.login != nil && s.login.ID == refused.ID {
			s.dropIfDead(ctx, denial)
		}
		if s.login == nil {
			s.logInIfDue(ctx, &timing.NextWake{})
		}
		if s.login == nil {
			err = s.loginErr
		} else {
			l = *s.login
		}
	})
	if interrupted != nil {
		return login{}, interrupted
	}
	return l, err
}
