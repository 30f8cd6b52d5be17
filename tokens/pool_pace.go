package tokens

import (
	"context"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"
)

const (
	// poolMintsAtOnce is half of what a Vault session allows, which leaves room for the other names.
	poolMintsAtOnce = 16
	mintsPerSecond  = 20
	// rescuesPerSecond is for services whose token has died or ended, and whose health is frozen until they get another.
	rescuesPerSecond = 100
)

// sharedMintPace spaces the mints of all the services in a Pool.
type sharedMintPace struct {
	routine, rescues *rate.Limiter
	places           *semaphore.Weighted
}

func newSharedMintPace() *sharedMintPace {
	return &sharedMintPace{
		routine: rate.NewLimiter(mintsPerSecond, mintsPerSecond),
		rescues: rate.NewLimiter(rescuesPerSecond, rescuesPerSecond),
		places:  semaphore.NewWeighted(poolMintsAtOnce),
	}
}

// enter waits for a mint's turn. Call leave when the mint has ended. A nil pace has no limit.
func (p *sharedMintPace) enter(ctx context.Context, rescue bool) (leave func(), err error) {
	if p == nil {
		return func() {}, nil
	}
	limiter := p.routine
	if rescue {
		limiter = p.rescues
	}
	if err := limiter.Wait(ctx); err != nil {
		return nil, err
	}
	if err := p.places.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	return func() { p.places.Release(1) }, nil
}
