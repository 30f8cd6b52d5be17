package tokens

import (
	"context"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"regkeep/tokens/internal/timing"
	"regkeep/tokens/rolename"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

const (
	// MaxServices is how many services a Pool holds tokens for.
	MaxServices = 1000
	// poolWorkers is how many of a Pool's services are attended to at once.
	poolWorkers = 4
	// neededFor is how long after Need a service is kept without being named to Want.
	neededFor = 30 * time.Second
)

// Pool holds one lease for each service that is wanted. Its methods are safe for concurrent use.
//
// Each lease has the life that a Keeper gives a token, but no goroutine, timer or watch of
// its own: one loop takes the steps of all. Only a mint has a goroutine, while it lasts.
type Pool struct {
	options Options
	creds   string
	pace    *sharedMintPace
	wake    wait.Signal
	// loginChanged asks for a step of every member.
	loginChanged atomic.Bool

	mu      sync.Mutex
	members map[string]*member // by service
	list    []*Keeper          // replaced, never changed
	full    bool
}

type member struct {
	*Keeper
	woken atomic.Bool

	// These need Pool.mu.
	due, neededUntil time.Time
	stepping         bool
}

// NewPool starts from what the store holds for the block options.Role. Creds is a Vault path
// with ServicePlaceholder, and needs options.Vault. With an empty one, all its leases retire.
func NewPool(options Options, creds string) *Pool {
	p := &Pool{options: options, creds: creds, pace: newSharedMintPace(), wake: wait.NewSignal(), members: map[string]*member{}}
	for _, role := range options.Store.Roles() {
		if block, service, ofService := rolename.Split(role); ofService && block == options.Role {
			m := p.add(service)
			m.setWanted(m.wasWanted())
		}
	}
	return p
}

// add needs mu.
func (p *Pool) add(service string) *member {
	o := p.options
	o.Role, o.Source = rolename.OfService(o.Role, service), Static("none", secret.Token{})
	if p.creds != "" {
		path, invalid := ServicePath(p.creds, service)
		o.Source = serviceSource{vaultSource{o.Vault.session, path}, invalid}
	}
	m := &member{}
	m.Keeper = newPooledKeeper(o, p.pace, func() { m.woken.Store(true); p.wake.Notify() })
	at, _ := slices.BinarySearchFunc(p.list, o.Role, func(k *Keeper, role string) int {
		return strings.Compare(k.Role(), role)
	})
	p.members[service], p.list = m, slices.Insert(slices.Clone(p.list), at, m.Keeper)
	return m
}

// Keepers lists the services' keepers, in order. The caller must not change the list, or run them.
func (p *Pool) Keepers() []*Keeper {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.list
}

// Keeper returns the keeper of one service, or nil.
func (p *Pool) Keeper(service string) *Keeper {
	p.mu.Lock()
	defer p.mu.Unlock()
	if m := p.members[service]; m != nil {
		return m.Keeper
	}
	return nil
}

// Full reports whether the last call of Want named a service that got no keeper,
// because the pool had MaxServices already.
func (p *Pool) Full() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.full
}

// Want names all the services that need a token. The tokens of the others retire.
func (p *Pool) Want(services map[string]bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.full = false
	for service := range services {
		p.full = p.want(service) == nil && p.creds != "" || p.full
	}
	for service, m := range p.members {
		if !services[service] && time.Now().After(m.neededUntil) {
			m.setWanted(false)
		}
	}
}

// Need is for a service that is about to be registered. It returns nil if the service can have no token.
func (p *Pool) Need(service string) *Keeper {
	p.mu.Lock()
	defer p.mu.Unlock()
	m := p.want(service)
	if m == nil {
		return nil
	}
	m.neededUntil = time.Now().Add(neededFor)
	return m.Keeper
}

// want needs mu.
func (p *Pool) want(service string) *member {
	m := p.members[service]
	switch {
	case p.creds == "" || m == nil && len(p.members) >= MaxServices:
		return nil
	case m == nil:
		return p.add(service)
	}
	m.setWanted(true)
	return m
}

// Run does the work until ctx ends, and revokes nothing when it stops. Call it once.
func (p *Pool) Run(ctx context.Context) {
	var running sync.WaitGroup
	if p.options.Vault != nil {
		running.Go(func() { p.options.Vault.session.Subscribe(ctx, p.notifyAll) })
	}
	for {
		var next timing.NextWake
		for _, m := range p.takeDue(&next) {
			running.Go(func() { p.step(ctx, m) })
		}
		if !next.Sleep(ctx, p.wake) {
			break
		}
	}
	running.Wait()
	for _, k := range p.Keepers() {
		k.finish()
	}
}

// notifyAll is called by the Vault session with its lock held, so it takes no lock itself.
func (p *Pool) notifyAll() {
	p.loginChanged.Store(true)
	p.wake.Notify()
}

// takeDue returns as many members as there are free workers.
func (p *Pool) takeDue(next *timing.NextWake) (due []*member) {
	p.mu.Lock()
	defer p.mu.Unlock()
	free, all := poolWorkers, p.loginChanged.Swap(false)
	for _, m := range p.members {
		if all {
			m.woken.Store(true)
		}
		if m.stepping {
			free--
		} else if m.woken.Load() || !m.due.IsZero() && next.Reached(m.due) {
			due = append(due, m)
		}
	}
	due = due[:min(len(due), free)]
	for _, m := range due {
		m.stepping = true
		m.woken.Store(false)
	}
	return due
}

func (p *Pool) step(ctx context.Context, m *member) {
	due, empty := m.stepOnce(ctx)
	p.mu.Lock()
	defer p.mu.Unlock()
	defer p.wake.Notify()
	m.due, m.stepping = due, false
	if empty && !m.Wanted() {
		_, service, _ := rolename.Split(m.Role())
		delete(p.members, service)
		p.list = slices.DeleteFunc(slices.Clone(p.list), func(k *Keeper) bool { return k == m.Keeper })
		m.finish()
	}
}
