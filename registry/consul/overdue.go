package consul

import (
	"context"
	"time"

	"regkeep/tokens/wait"
)

// AwaitOverdue waits until the agent has answered every write that timed out. It is false if ctx ends first.
func (c *Client) AwaitOverdue(ctx context.Context) bool {
	const every = 20 * time.Millisecond
	writes := c.http.Transport.(transport).Budget.entries
	for writes.overdue.Load() > 0 && ctx.Err() == nil {
		wait.Sleep(ctx, every)
	}
	return ctx.Err() == nil
}
