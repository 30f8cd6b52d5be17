package main

import (
	"context"
	"flag"
	"time"

	"regkeep/agent/config"
	"regkeep/agent/control"
)

func waitCommand() command {
	return command{
		name: "wait", summary: "Wait until the Consul agent can start from its tokens file",
		help: `
Exits 0 once the daemon's agent_tokens_file has its current tokens, and none is known to
have ended. It says of each whether Consul has confirmed it, which a stopped agent cannot.
Exits 1 if time runs out. Consul may still start on the file.
While the agent is down, the daemon gets new tokens for the file, in case the old ones
were deleted. It waits for the daemon too. Run it just before Consul starts:
regkeep init systemd-consul prints the drop-in that does.

Examples:
  regkeep wait
  regkeep wait -timeout 5m -config /etc/regkeep/regkeep.hcl`,
		bind: func(fs *flag.FlagSet) func(context.Context, console) error {
			loader := config.Bind(fs, config.Client)
			timeout := fs.Duration("timeout", time.Minute, "give up after `DURATION`")
			return func(ctx context.Context, c console) error {
				settings, err := load(loader)
				if err != nil {
					return err
				}
				if *timeout <= 0 {
					return usagef("-timeout must be positive, such as 1m")
				}
				file, err := control.Client{StateDir: settings.StateDir}.AwaitTokensFile(ctx, *timeout)
				switch {
				case err != nil:
					return err
				case settings.JSON:
					return printJSON(c.out, file)
				}
				return printTokensFile(newPrinter(c.out), file)
			}
		},
	}
}

func printTokensFile(p printer, file control.TokensFile) error {
	p.line("%s has the daemon's current tokens.", file.File)
	for _, token := range file.Tokens {
		switch token.Basis {
		case control.BasisConsul:
			p.line("The %s token is alive: Consul has confirmed it.", token.Name)
		case control.BasisLease:
			p.line("The %s token's lease has not ended, but Consul has not confirmed it: %s", token.Name, token.Reason)
		default:
			p.line("The %s token is the one from its file, but Consul has not confirmed it: %s", token.Name, token.Reason)
		}
	}
	return p.flush()
}
