package tokens

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"time"

	"regkeep/tokens/internal/bearer"
	"regkeep/tokens/internal/lease"
	"regkeep/tokens/internal/refusal"
	"regkeep/tokens/internal/timing"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// LoginClient reaches Consul's auth methods.
type LoginClient interface {
	// Login makes a new token at every call, and puts the name in its description. Its
	// error does not show the bearer token, and may wrap secret.ErrNoMethod, secret.ErrNoBinding
	// or secret.ErrBadBearer.
	Login(ctx context.Context, method string, bearer secret.Token, name string) (secret.Login, error)
	// Logout is idempotent: a token that is already gone is no error.
	Logout(ctx context.Context, token secret.Token) error
}

// ConsulAuth issues tokens by logging in to Consul. They cannot be renewed.
type ConsulAuth struct {
	client   LoginClient
	stateDir string
}

// NewConsulAuth records refused logins beside the store, which may be nil.
func NewConsulAuth(client LoginClient, store *Store) *ConsulAuth {
	c := &ConsulAuth{client: client}
	if store != nil {
		c.stateDir = store.dir()
	}
	return c
}

// Login returns a source that logs in at an auth method for the token with the given name.
func (c *ConsulAuth) Login(name, method, bearerFile string) Source {
	s := &consulSource{consulIssuer: consulIssuer{c.client}, role: name, method: method, file: bearerFile, watchFile: watchFile}
	if c.stateDir != "" {
		s.refusals.Dirs = []string{c.stateDir}
	}
	return s
}

// issuer returns nil for a nil ConsulAuth.
func (c *ConsulAuth) issuer() issuer {
	if c == nil {
		return nil
	}
	return consulIssuer{c.client}
}

type consulIssuer struct{ client LoginClient }

func (consulIssuer) Status() lease.IssuerStatus {
	return lease.IssuerStatus{Name: "Consul", ProblemCode: problem.ConsulLogin, IfUnknown: "check that the Consul servers are in step, and that nothing deletes new tokens"}
}

func (consulIssuer) Renew(_ context.Context, l lease.Lease) (lease.Term, error) { return l.Term, nil }

func (i consulIssuer) Revoke(ctx context.Context, l lease.Lease) error {
	if err := i.client.Logout(ctx, l.Token); err != nil {
		return errors.New(secret.Advise("cannot "+problem.Excerpt(err.Error()), err, reachConsul))
	}
	return nil
}

// consulSource is for one Keeper or one Borrow at a time.
type consulSource struct {
	consulIssuer
	role, method, file string
	watchFile          func(ctx context.Context, path string, changed func())

	fileChanges atomic.Int64
	unreadable  atomic.Pointer[fileFault] // nil while the file can be read
	refusals    refusal.Log
}

// fileFault is why a file cannot be read, and from when that is reported.
type fileFault struct {
	err      error
	reportAt time.Time
}

func (s *consulSource) name() string   { return "consul login " + s.method + " with " + s.file }
func (s *consulSource) issuer() issuer { return s }

func (s *consulSource) Status() lease.IssuerStatus {
	status := s.consulIssuer.Status()
	status.Credentials = s.fileChanges.Load()
	if fault := s.unreadable.Load(); fault != nil && !time.Now().Before(fault.reportAt) {
		status.Problems = []problem.Problem{
			problem.New(problem.ConsulLogin, "the next login to Consul will fail: %v", fault.err).Of(s.role),
		}
	}
	return status
}

func (s *consulSource) watch(ctx context.Context, changed func()) {
	s.watchFile(ctx, s.file, func() {
		s.fileChanges.Add(1)
		s.checkFile(changed)
		changed()
	})
}

// checkFile notes whether the next login can read the JWT. If not, it calls changed when Status begins to say so.
func (s *consulSource) checkFile(changed func()) {
	_, err := bearer.Read(s.file)
	switch earlier := s.unreadable.Load(); {
	case err == nil:
		s.unreadable.Store(nil)
	case earlier != nil:
		s.unreadable.Store(&fileFault{err, earlier.reportAt})
	default:
		s.unreadable.Store(&fileFault{err, time.Now().Add(timing.ReplaceTakes)})
		time.AfterFunc(timing.ReplaceTakes, changed)
	}
}

func (s *consulSource) obtain(ctx context.Context) (lease.Lease, error) {
	jwt, err := bearer.Read(s.file)
	if err != nil || ctx.Err() != nil {
		return lease.Lease{}, errors.Join(err, ctx.Err())
	}
	id := secret.New(strings.Join([]string{s.role, s.method, jwt.Reveal()}, " ")).Fingerprint()
	if earlier := s.refusals.Find(id, refusal.Short()); earlier.Holds() {
		return lease.Lease{}, fmt.Errorf("cannot log in at the auth method %q: Consul has refused this JWT; %s; %s",
			s.method, cmp.Or(earlier.Cause, "regkeep doctor says why"), earlier.Outlook())
	}
	start := time.Now()
	// Nobody can log out a token whose answer was abandoned.
	login, err := s.client.Login(context.WithoutCancel(ctx), s.method, jwt.Token, s.role)
	if err != nil {
		next := reachConsul
		if cause := s.whyRefused(jwt, err); cause != "" {
			next = cause + "; " + s.refusals.Add(id, refusal.Short(), cause).Outlook()
		}
		return lease.Lease{}, errors.New(secret.Advise("cannot "+problem.Excerpt(err.Error()), err, next))
	}
	s.refusals.Remove(id)
	var ttl time.Duration // by the servers' clock alone
	if !login.Expires.IsZero() {
		ttl = max(login.Expires.Sub(login.Created), time.Second)
	}
	return lease.Lease{Token: login.Token, ID: login.Accessor, Issuer: s.Status().Name, Term: lease.NewTerm(start, ttl, false, rand.Float64())}, nil
}

// whyRefused returns "" if the same login may well work a moment later.
func (s *consulSource) whyRefused(jwt bearer.JWT, err error) string {
	switch {
	case errors.Is(err, secret.ErrNoMethod):
		return "Consul has no such auth method; check -consul-login-method against consul acl auth-method list"
	case errors.Is(err, secret.ErrNoBinding):
		return "the JWT in " + s.file + " is valid, but no binding rule matches it, or the rule's role does not exist; see consul acl binding-rule list"
	case errors.Is(err, secret.ErrBadBearer):
		return cmp.Or(jwt.Diagnose(err.Error()), "the auth method does not accept the JWT in "+s.file+"; see the log of the Consul leader")
	}
	return ""
}

var loginKind = SourceKind{
	Keys: []SourceKey{
		{Name: "consul-login-method", What: "the auth method",
			Help: "get {name} tokens by logging in at the Consul auth method `NAME`"},
		{Name: "consul-bearer-token-file", What: "the file with the JWT", IsFile: true,
			Help: "the `FILE` with the JWT for the {name} token's login, which is read anew each time"},
	},
	Issuer: ByConsul,
	open:   func(role string, args []string, i Issuers) Source { return i.Consul.Login(role, args[0], args[1]) },
}
