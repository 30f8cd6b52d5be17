package agent

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"regkeep/agent/config"
	"regkeep/agent/internal/control"
)

// ConfirmReload returns nil only if the daemon has answered, and needs no restart for these settings.
func (c Control) ConfirmReload(ctx context.Context, next *config.Settings) error {
	fixed, err := control.Ask[fixedSettings](ctx, c.StateDir, http.MethodGet, "/fixed-settings", 0)
	switch {
	case errors.Is(err, ErrNotRunning):
		return fmt.Errorf("the daemon does not answer in %s; if state_dir has changed, that needs a restart", c.StateDir)
	case err != nil:
		return fmt.Errorf("it is unknown whether the daemon can take these settings without a restart: %w", err)
	}
	return fixed.checkReload(next)
}
