package tokens

import (
	"context"
	"maps"
	"sync"
	"time"
)

// stopPatience is how long a process that stops waits for answers. It is below the 90 s after
// which systemd kills a service.
const stopPatience = time.Minute

// mintCall is one request for a token. Hanging up on it could leave a token that never expires, so
// it belongs to the Store and outlasts its Keeper. A role has at most one.
type mintCall struct {
	reason string
	began  time.Time
	ended  chan struct{}

	mu       sync.Mutex
	progress mintProgress
	notify   func() // wakes the keeper that follows it
}

// mintProgress has a record or an error once the call has ended.
type mintProgress struct {
	overdue bool
	rec     *tokenRecord
	err     error
}

// follow returns the progress, and has notify called when that is another.
func (c *mintCall) follow(notify func()) mintProgress {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.notify = notify
	return c.progress
}

func (c *mintCall) markOverdue() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.progress.overdue = true
	c.notify()
}

func (c *mintCall) end(rec *tokenRecord, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if rec != nil {
		rec.Reason = c.reason
	}
	c.progress.rec, c.progress.err = rec, err
	close(c.ended)
	c.notify()
}

func (s *Store) beginMint(role, reason string, notify func()) *mintCall {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.mints[role] = &mintCall{reason: reason, began: time.Now(), ended: make(chan struct{}), notify: notify}
	return s.mints[role]
}

// mintOf returns nil if the role has no call whose answer is yet to be taken.
func (s *Store) mintOf(role string) *mintCall {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.mints[role]
}

func (s *Store) endMint(role string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.mints, role)
}

// Close waits up to a minute for the mints and the Vault login that are under way, and
// records what they bring for the next start. Call it before the process ends, when all keepers
// and issuers have stopped. It then leaves the files as an earlier release needs them.
func (s *Store) Close() {
	ctx, cancel := context.WithTimeout(context.Background(), stopPatience)
	defer cancel()
	defer time.AfterFunc(time.Second, func() {
		s.log.Info("waiting for the answers to requests for tokens, so that none is left behind",
			"at_most", stopPatience.String())
	}).Stop()

	s.mu.Lock()
	calls := maps.Clone(s.mints)
	s.mu.Unlock()
	var waiting sync.WaitGroup
	for role, call := range calls {
		waiting.Go(func() { s.awaitMint(ctx, role, call) })
	}
	waiting.Wait()
	select {
	case s.loginLock <- struct{}{}:
		<-s.loginLock
	case <-ctx.Done():
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = s.gatherNames() // if it fails, the next start finds them where they are
}

func (s *Store) awaitMint(ctx context.Context, role string, call *mintCall) {
	select {
	case <-call.ended:
	case <-ctx.Done():
		s.log.Warn("stopped without the answer to a request for a token, which Consul may still make", "role", role,
			"remedy", "look for a token of this time in consul acl token list, and delete it")
		return
	}
	s.endMint(role)
	rec := call.follow(func() {}).rec
	if rec == nil {
		return
	}
	held := s.role(role)
	if held.Pending == nil {
		held.Pending = rec
	} else {
		held.Unwanted = append(held.Unwanted, rec)
	}
	if err := s.saveRole(role, &held); err != nil {
		s.log.Warn("a new lease could not be recorded, and lives until it expires", "role", role, "error", err)
	}
}
