package main

import (
	"context"
	"os"
	"slices"

	"github.com/urfave/cli/v3"

	"regkeep/agent/config"
	"regkeep/agent/connect"
	"regkeep/agent/control"
	"regkeep/cmd/regkeep/internal/process"
)

func validateCommand(c console) *cli.Command {
	bound := bindSettings(config.Agent)
	return &cli.Command{
		Name: "validate", Usage: "Check the daemon's settings before they are used",
		Description: `
Takes the flags of regkeep agent, and exits 0 if they and the settings file are valid, or
else 2. It writes nothing and tries no credential. The files that the settings name need
not exist, and the definitions in services_dir are not checked; regkeep doctor does that.

With -daemon it checks what a running daemon would read if it started again: the systemd
unit does that at each reload, and the package before an upgrade. Like a daemon that holds
leases, it then refuses a file that gives no token a source, or a new address for Vault that
does not answer while the old one does. That is the only time that it contacts a server.

Examples:
  regkeep validate -config /etc/regkeep/regkeep.hcl
  regkeep validate -config regkeep.hcl -node-name client-1
  sudo regkeep validate -daemon "$(systemctl show -p MainPID --value regkeep.service)"`,
		Flags: bound.with(
			&cli.IntFlag{Name: "daemon", Usage: "take the flags, environment and user of the daemon with this `PID` (Linux)"},
			&cli.BoolFlag{Name: "reload", Usage: "with -daemon, also refuse a change that needs a restart"},
		),
		Action: func(ctx context.Context, cmd *cli.Command) error {
			var settings *config.Settings
			var err error
			given := cmd.LocalFlagNames()
			switch {
			case len(given) == 0:
				return usagef("there is nothing to check; give -config with the settings file")
			case cmd.Bool("reload") && !cmd.IsSet("daemon"):
				return usagef("-reload needs -daemon, with the ID of the daemon that is to reload")
			case !cmd.IsSet("daemon"):
				settings, err = bound.LoadAnywhere(getenvAssumingSecrets)
			case slices.ContainsFunc(given, func(name string) bool { return name != "daemon" && name != "reload" }):
				return usagef("-daemon takes that daemon's flags; give no others")
			default:
				settings, err = loadAsDaemon(cmd.Int("daemon"))
			}
			if err == nil && cmd.Bool("reload") {
				err = control.Client{StateDir: settings.StateDir}.ConfirmReload(ctx, settings)
			}
			if err != nil {
				return usageError{err}
			}
			p := newPrinter(c.out)
			if settings.File == "" {
				p.line("The flags are valid.")
			} else {
				p.line("The settings in %s are valid.", settings.File)
			}
			if settings.ConfigDir != "" {
				p.line("So are those in %s.", settings.ConfigDir)
			}
			if settings.UsesNode() {
				p.line("They were read for the node %s.", settings.Consul.NodeName)
			}
			if cmd.IsSet("daemon") {
				p.line("No credential was tried and no services_dir was checked; regkeep doctor does that.")
			} else {
				p.line("The files and servers that they name were not checked; regkeep doctor does that.")
			}
			return p.flush()
		},
	}
}

// getenvAssumingSecrets answers as if the daemon will be given VAULT_TOKEN, the only
// variable with a secret that settings can need.
func getenvAssumingSecrets(name string) string {
	if name == "VAULT_TOKEN" {
		return "assumed"
	}
	return os.Getenv(name)
}

// loadAsDaemon reads the settings as the daemon with that process ID would.
func loadAsDaemon(pid int) (*config.Settings, error) {
	daemon, err := process.ReadInvocation(pid)
	if err != nil {
		return nil, usagef("-daemon: %w; give the ID of a running regkeep agent, as its user or as root", err)
	}
	if len(daemon.Args) < 2 || daemon.Args[1] != "agent" {
		return nil, usagef("-daemon: process %d is not regkeep agent; give the daemon's ID, or use -config", pid)
	}
	loader, err := parseDaemonFlags(daemon.Args[2:]...)
	if err != nil {
		return nil, usagef("-daemon: the command line of process %d: %w", pid, err)
	}
	if err := daemon.Imitate(); err != nil {
		return nil, usagef("-daemon: take the user and directory of process %d: %w; run this as that user", pid, err)
	}
	return loader.LoadForDaemon(daemon.Getenv, connect.Network{}.ReachVault)
}
