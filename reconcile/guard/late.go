package guard

import (
	"context"
	"sync"

	"regkeep/registry"
	"regkeep/tokens/wait"
)

// Late goes on guarding the writes that timed out. The agent carries one out when it gets
// to it, which may be after its owner has changed or deregistered the entry.
type Late struct {
	ctx     context.Context
	cancel  func()
	running sync.WaitGroup
	settled func(key registry.Key, raced bool, err error)
}

// NewLate returns a Late. settled is told how each race ended.
func NewLate(settled func(key registry.Key, raced bool, err error)) *Late {
	ctx, cancel := context.WithCancel(context.Background())
	return &Late{ctx: ctx, cancel: cancel, settled: settled}
}

// Close gives up on the writes that the agent has not answered.
func (l *Late) Close() {
	l.cancel()
	l.running.Wait()
}

// takeOver settles a race once its first write has been answered, and closes its log.
// If the Mirror has been closed by then, the race ends with ErrLost.
func (l *Late) takeOver(r *race, first write, key registry.Key) {
	l.running.Go(func() {
		defer r.log.Close()
		if !r.Answered(l.ctx) {
			return
		}
		ctx, cancel := wait.Outlive(l.ctx, stopGrace)
		defer cancel()
		r.readEvents(first)
		err := r.settle(ctx)
		l.settled(key, r.ownerWrote(), err)
	})
}
