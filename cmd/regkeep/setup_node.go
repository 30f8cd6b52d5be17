package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/urfave/cli/v3"

	"regkeep/agent/config"
	"regkeep/agent/setup/node"
)

func setupNodeCommand(c console) *cli.Command {
	var mode setupMode
	o := node.Options{Documents: initDocuments{}, Patience: time.Minute}
	return &cli.Command{
		Name: "node", Usage: "Make all that the settings need on this machine, and start regkeep",
		Description: `
Makes the directories, groups, credentials, gateway keys and systemd units, and starts
regkeep. Once that has living tokens, it has Consul use them, and puts Nomad behind the
gateway. It names each static token in their configuration, and -force takes out those
that regkeep replaces. It restarts Consul and Nomad only with -restart. Run it as root.

-remove leads back. It refuses if Consul or Nomad would be left with no living token.

Examples:
  sudo regkeep setup node -from creds/client-1
  sudo regkeep setup node -from creds/client-1 -apply -restart -force
  sudo regkeep setup node -remove -apply -restart
  sudo regkeep setup node -root /mnt/image -from creds/client-1 -apply`,
		Flags: mode.with(
			&cli.StringFlag{
				Name: "config", Value: fleetSettings, Destination: &o.Config, Usage: "the node's settings `FILE`",
			},
			textFlag("from", once(&o.From),
				"take the settings and credentials from `DIR`, which setup servers -out wrote"),
			textFlag("root", once(&o.Root), "write into the image at `DIR`, and run nothing"),
			switchFlag("restart", &o.Restart, "restart Consul and Nomad, once regkeep has living tokens for them"),
		),
		Action: func(ctx context.Context, _ *cli.Command) error {
			o.Apply, o.Remove, o.Force = mode.apply, mode.remove, mode.force
			if err := completeNodeOptions(&o); err != nil {
				return err
			}
			plan, err := node.Run(ctx, o)
			return mode.finish(c, plan, err)
		},
	}
}

func completeNodeOptions(o *node.Options) error {
	if err := checkPath(o.Config); err != nil {
		return usagef("-config: %w; for settings that are elsewhere, give -from", err)
	}
	for name, dir := range map[string]string{"from": o.From, "root": o.Root} {
		if info, err := os.Stat(dir); dir != "" && (err != nil || !info.IsDir()) {
			return usagef("-%s: %s is not a directory", name, dir)
		}
	}
	o.FromUser, _ = strconv.Atoi(os.Getenv("SUDO_UID")) // without sudo it is root
	if o.Root != "" {
		if o.Restart {
			return usagef("-root runs nothing, so -restart means nothing; leave it out")
		}
		o.Bin = "/usr/bin/regkeep"
		return nil
	}
	var binErr, hostErr error
	o.Root, o.Machine = "/", node.ThisMachine{}
	o.Bin, binErr = ownPath()
	o.HostName, hostErr = os.Hostname()
	return cmp.Or(binErr, hostErr)
}

// initDocuments prints with the command init, which also checks what goes into a document.
type initDocuments struct{}

func (initDocuments) Print(args ...string) ([]byte, error) {
	var out, problem bytes.Buffer
	// The caller's context would make this a sub-command of the one that is running.
	if run(context.Background(), append([]string{"init"}, args...), console{&out, &problem}) != exitOK {
		why := errors.New(strings.TrimPrefix(strings.TrimSpace(problem.String()), "regkeep: "))
		return nil, usageError{fmt.Errorf("regkeep init %s: %w", args[0], why)}
	}
	return out.Bytes(), nil
}

func (initDocuments) PrintSinks(settings *config.Settings) ([]byte, error) {
	p := &parameters{Config: settings.File}
	if err := p.takeSinks(settings); err != nil {
		return nil, usageError{err}
	}
	all := documents()
	return all[slices.IndexFunc(all, func(doc document) bool { return doc.name == "systemd-tokens" })].render(p)
}
