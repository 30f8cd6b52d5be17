package control

import (
	"context"
	"errors"
	"fmt"
	"strings"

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
	var changed []string
	note := func(key string, differs bool) {
		if differs {
			changed = append(changed, key)
		}
	}
	note("state_dir", next.StateDir != f.StateDir)
	note("gateway", next.Gateway != f.Gateway)
	note("gateway_grpc", next.GatewayGRPC != f.GatewayGRPC)
	note("http", next.HTTP != f.HTTP)
	note("log_json", next.LogJSON != f.LogJSON)
	if len(changed) > 0 {
		return fmt.Errorf("%s can change only with a restart; restart regkeep, or change that back and reload", strings.Join(changed, " and "))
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
