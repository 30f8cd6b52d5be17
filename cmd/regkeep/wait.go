package main

import (
	"context"

	"github.com/urfave/cli/v3"

	"regkeep/agent/config"
	"regkeep/agent/control"
)

func waitCommand(c console) *cli.Command {
	bound := bindSettings(config.Client)
	return &cli.Command{
		Name: "wait", Usage: "Wait until the Consul agent can start from its tokens file",
		Description: `
Exits 0 once the daemon's agent_tokens_file has its current tokens, and none is known to
have ended. It says of each whether Consul has confirmed it, which a stopped agent cannot.
Exits 1 if time runs out. Consul may still start on the file.
While the agent is down, the daemon gets new tokens for the file, in case the old ones
were deleted. It waits for the daemon too. Run it just before Consul starts:
regkeep init systemd-consul prints the drop-in that does.

Examples:
  regkeep wait
  regkeep wait -timeout 5m -config /etc/regkeep/regkeep.hcl`,
		Flags: bound.with(timeoutFlag("give up after `DURATION`")),
		Action: bound.action(func(ctx context.Context, cmd *cli.Command, settings *config.Settings) error {
			file, err := control.Client{StateDir: settings.StateDir}.AwaitTokensFile(ctx, cmd.Duration("timeout"))
			if err != nil {
				return err
			}
			return show(c, settings.JSON, file, printTokensFile)
		}),
	}
}

func printTokensFile(p printer, file control.TokensFile) {
	p.line("%s has the daemon's current tokens.", file.File)
	for _, token := range file.Tokens {
		switch token.Basis {
		case control.BasisConsul:
			p.line("The %s token is alive: Consul has confirmed it.", token.Name)
		case control.BasisLease:
			p.wrap(0, "The %s token's lease has not ended, but Consul has not confirmed it: %s", token.Name, token.Reason)
		default:
			p.wrap(0, "The %s token is the one from its file, but Consul has not confirmed it: %s", token.Name, token.Reason)
		}
	}
}
