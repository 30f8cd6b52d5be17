package control

import (
	"context"
	"errors"
	"fmt"

	"regkeep/agent/config"
)

// FixedSettings are those that a reload cannot change.
type FixedSettings struct {
	StateDir, HTTP, Gateway, GatewayGRPC string
	LogJSON                              bool
	// AgentName is the Consul agent's, if it has given it. Settings for another node are refused.
	AgentName string
}

// FixedSettingsOf picks them.
func FixedSettingsOf(s *config.Settings) FixedSettings {
	return FixedSettings{StateDir: s.StateDir, HTTP: s.HTTP, Gateway: s.Gateway, GatewayGRPC: s.GatewayGRPC, LogJSON: s.LogJSON}
}

// CheckReload returns an error if the next settings need a restart.
func (f FixedSettings) CheckReload(next *config.Settings) error {
	asked := FixedSettingsOf(next)
	asked.AgentName = f.AgentName
	if f != asked {
		return errors.New("state_dir, http, gateway, gateway_grpc and log_json change only with a restart; " +
			"restart regkeep, or change that back and reload")
	}
	return next.CheckNode(f.AgentName)
}

// ConfirmReload returns nil only if the daemon has answered, and needs no restart for these settings.
func (c Client) ConfirmReload(ctx context.Context, next *config.Settings) error {
	fixed, err := ask[FixedSettings](ctx, c, routeFixedSettings, nothing{}, 0)
	switch {
	case errors.Is(err, ErrNotRunning):
		return fmt.Errorf("the daemon does not answer in %s; if state_dir has changed, that needs a restart",
			c.StateDir)
	case err != nil:
		return fmt.Errorf("it is unknown whether the daemon can take these settings without a restart: %w", err)
	}
	return fixed.CheckReload(next)
}
