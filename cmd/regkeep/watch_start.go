package main

import (
	"context"

	"github.com/urfave/cli/v3"

	"regkeep/agent/config"
	"regkeep/cmd/regkeep/internal/consulunit"
)

func watchStartCommand(c console) *cli.Command {
	return &cli.Command{
		Name: "watch-start", Usage: "Restart a Consul agent whose start is stuck on a dead token",
		Description: `
With auto_encrypt, a Consul agent that starts on a dead token never opens its API, and
never reads its tokens again. This watches one start, and has systemd restart the agent
if its API stays closed after regkeep has put other tokens in agent_tokens_file. It exits
0 once the API is open. It needs root: regkeep init systemd-consul-start prints its unit.

Examples:
  sudo regkeep watch-start -config /etc/regkeep/regkeep.hcl`,
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "config", Value: "/etc/regkeep/regkeep.hcl", Usage: "the daemon's settings `FILE`"},
			&cli.StringFlag{Name: "unit", Value: "consul.service", Usage: "the `NAME` of the Consul agent's systemd unit"},
		},
		Action: func(ctx context.Context, cmd *cli.Command) error {
			settings, err := settingsInForce(cmd.String("config"))
			if err != nil {
				return usageError{err}
			}
			logger := c.logger(settings)
			if settings.AgentTokensFile == "" {
				logger.Info("there is nothing to watch without agent_tokens_file", "file", cmd.String("config"))
				return nil
			}
			api, err := settings.Consul.Parse()
			if err != nil {
				return usagef("-consul-addr: %w", err)
			}
			agent := consulunit.Agent{Unit: cmd.String("unit"), TokensFile: settings.AgentTokensFile, API: api}
			consulunit.WatchStart(ctx, agent, logger)
			return nil
		},
	}
}

// settingsInForce falls back on the last good settings if the file is bad, as the daemon does.
func settingsInForce(file string) (*config.Settings, error) {
	settings, refused := describeForThisNode(file)
	if refused == nil {
		return settings, nil
	}
	loader, err := parseDaemonFlags("-config", file)
	if err != nil {
		return nil, err
	}
	if kept, _ := loader.Resume(getenvAssumingSecrets, ""); kept != nil {
		return kept, nil
	}
	return nil, refused
}

func describeForThisNode(file string) (*config.Settings, error) {
	settings, err := config.Describe(file)
	if err != nil {
		return nil, err
	}
	return settings.ForNode("")
}
