package main

import (
	"context"
	"flag"
	"time"

	"regkeep/agent"
	"regkeep/agent/config"
)

func waitCommand() command {
	return command{
		name: "wait", summary: "Wait until the Consul agent can start from its tokens file",
		help: `
Exits 0 once every token in the daemon's agent_tokens_file has a live lease, and 1 if
time runs out. The file is then as good as it can be, and Consul may still start on it.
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
				path, err := agent.Control{StateDir: settings.StateDir}.Wait(ctx, *timeout)
				switch {
				case err != nil:
					return err
				case settings.JSON:
					return printJSON(c.out, struct {
						File string `json:"file"`
					}{path})
				}
				p := newPrinter(c.out)
				p.line("Every token in %s is alive.", path)
				return p.flush()
			}
		},
	}
}
