package main

import (
	"context"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"

	"github.com/urfave/cli/v3"

	"regkeep/agent"
	"regkeep/agent/config"
	"regkeep/agent/connect"
)

func agentCommand(c console) *cli.Command {
	bound := bindSettings(config.Agent)
	return &cli.Command{
		Name: "agent", Usage: "Run the daemon: move entries to each new token, mend drift, remove orphans",
		Description: `
Runs beside one Consul agent, as that agent's user. SIGHUP reloads the settings.

Examples:
  # See what it would do
  regkeep agent -dry-run -token-file /run/secrets/consul-token

  # Follow the token file that Vault Agent renders for Nomad
  regkeep agent -token-file /run/secrets/consul-token \
    -cleanup-token-file /run/secrets/cleanup-token -adopt '_nomad-*'

  # Get tokens from Vault, and hand each one on
  regkeep agent -vault-creds consul/creds/web \
    -token-sink /run/regkeep/token -on-rotate '/usr/local/bin/reload-web'`,
		Flags: bound.flags,
		Action: func(ctx context.Context, _ *cli.Command) error {
			// The heap is small and mostly at rest, so collecting it early costs
			// little, and every node saves the memory.
			if os.Getenv("GOGC") == "" {
				debug.SetGCPercent(30)
			}
			hangups := make(chan os.Signal, 1)
			signal.Notify(hangups, syscall.SIGHUP)
			return agent.Run(ctx, agent.Options{
				Version: buildVersion(), Logs: c.err, Reload: hangups,
				Load:   func() (*config.Settings, error) { return bound.LoadForDaemon(os.Getenv, connect.Network{}.ReachVault) },
				Resume: func(host string) (*config.Settings, bool) { return bound.Resume(os.Getenv, host) },
			})
		},
	}
}
