package main

import (
	"context"
	"errors"
	"flag"
	"net/http"
	"syscall"
	"time"

	"regkeep/agent/config"
	"regkeep/cmd/regkeep/internal/consulunit"
)

func watchStartCommand() command {
	return command{
		name: "watch-start", summary: "Restart a Consul agent whose start is stuck on a dead token",
		help: `
With auto_encrypt, a Consul agent that starts on a dead token never opens its API, and
never reads its tokens again. This watches one start, and has systemd restart the agent
if its API stays closed after regkeep has put other tokens in agent_tokens_file. It exits
0 once the API is open. It needs root: regkeep init systemd-consul-start prints its unit.

Examples:
  sudo regkeep watch-start -config /etc/regkeep/regkeep.hcl`,
		bind: func(fs *flag.FlagSet) func(context.Context, console) error {
			file := fs.String("config", "/etc/regkeep/regkeep.hcl", "the daemon's settings `FILE`")
			unit := fs.String("unit", "consul.service", "the `NAME` of the Consul agent's systemd unit")
			return func(ctx context.Context, c console) error {
				settings, err := config.Describe(*file)
				if err != nil {
					return usageError{err}
				}
				logger := settings.Logger(c.err)
				if settings.AgentTokensFile == "" {
					logger.Info("there is nothing to watch, since the settings have no agent_tokens_file", "file", *file)
					return nil
				}
				consul, err := settings.Consul()
				if err != nil {
					return usageError{err}
				}
				agent := consulunit.Agent{Unit: *unit, TokensFile: settings.AgentTokensFile, APIRefuses: refusal(consul)}
				consulunit.WatchStart(ctx, agent, logger)
				return nil
			}
		},
	}
}

// refusal returns a test of whether nothing listens at the agent's address.
func refusal(consul config.Endpoint) func(context.Context) bool {
	return func(ctx context.Context) bool {
		ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
		defer cancel()
		req, err := http.NewRequestWithContext(ctx, http.MethodHead, consul.URL.String(), nil)
		if err != nil {
			return false
		}
		resp, err := consul.Transport.RoundTrip(req)
		if err == nil {
			_ = resp.Body.Close()
		}
		return errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.ENOENT)
	}
}
