// Command regkeep keeps a Consul node's catalog true while ACL tokens rotate.
//
// Each command has a file, and a line in rootCommand. Results go to stdout and logs to
// stderr; main only turns a command's error into a message and an exit code.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/hashicorp/go-hclog"
	"github.com/urfave/cli/v3"

	"regkeep/agent/config"
	"regkeep/agent/logs"
	_ "regkeep/cmd/regkeep/internal/cleanenv"
)

// Exit codes.
const (
	exitOK       = 0
	exitFailed   = 1
	exitUsage    = 2
	exitProblems = 3
)

// errProblems is returned by a command that found problems, has shown them, and
// left them.
var errProblems = errors.New("problems were found")

func problemsIf(found bool) error {
	if found {
		return errProblems
	}
	return nil
}

// usageError is a mistake in the command line or the configuration.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

func rootCommand(c console) *cli.Command {
	root := &cli.Command{
		Name: "regkeep", Usage: "Run one of the commands below", ArgsUsage: "COMMAND", Writer: c.out, ErrWriter: c.err,
		Description: `
regkeep keeps a Consul node's catalog true while ACL tokens rotate.
regkeep COMMAND -h shows a command's flags, with examples.
Exit codes: 0 all is well, 1 failed, 2 bad usage or configuration, 3 problems found and left.`,
		Commands: []*cli.Command{
			agentCommand(c), auditCommand(c), cleanupCommand(c), doctorCommand(c), validateCommand(c), statusCommand(c),
			logCommand(c), rotateCommand(c), waitCommand(c), watchStartCommand(c), fleetCommand(c), evictCommand(c), undoCommand(c),
			setupCommand(c), initCommand(c), versionCommand(c),
		},
		ArgValidator:          checkArguments,
		HideHelpCommand:       true, // Every command would have one, and "undo help" must put back the entry "help".
		EnableShellCompletion: true, ConfigureShellCompletionCommand: configureCompletion,
		ExitErrHandler: func(context.Context, *cli.Command, error) {}, // The library's own would call os.Exit.
	}
	setHandlers(root)
	return root
}

// setHandlers sets what a sub-command does not inherit.
func setHandlers(cmd *cli.Command) {
	cmd.OnUsageError, cmd.ShellComplete = onUsageError, offer
	for _, sub := range cmd.Commands {
		setHandlers(sub)
	}
}

// console is where a command writes.
type console struct{ out, err io.Writer }

func (c console) logger(s *config.Settings) hclog.Logger {
	return logs.New(c.err, s.LogLevel, s.LogJSON)
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	os.Exit(run(ctx, os.Args[1:], console{os.Stdout, os.Stderr}))
}

func run(ctx context.Context, args []string, c console) int {
	err := rootCommand(c).Run(ctx, commandLine(args))
	switch {
	case err == nil:
		return exitOK
	case errors.Is(err, errProblems):
		return exitProblems
	}
	printError(c.err, err)
	if _, usage := errors.AsType[usageError](err); usage || errors.Is(err, config.ErrSetup) {
		return exitUsage
	}
	return exitFailed
}

// printError wraps the message for a person, and keeps it on one line for a log.
func printError(w io.Writer, err error) {
	p := newPrinter(w)
	if isTerminal(w) {
		p.wrap(0, "regkeep: %s", err.Error())
	} else {
		p.line("regkeep: %s", err.Error())
	}
	_ = p.flush() // There is nowhere else to say it.
}

// commandLine gives the library its own spelling of help and version.
func commandLine(args []string) []string {
	switch {
	case len(args) == 0:
	case args[0] == "help" || args[0] == "h":
		return append([]string{"regkeep", "-h", "--"}, args[1:]...)
	case slices.Contains([]string{"v", "version"}, strings.TrimLeft(args[0], "-")):
		return append([]string{"regkeep", "version"}, args[1:]...)
	}
	return append([]string{"regkeep"}, args...)
}

func onUsageError(_ context.Context, cmd *cli.Command, err error, _ bool) error {
	return usagef("%w; see %s -h", err, cmd.FullName())
}

// checkArguments lets a command have as many arguments as its ArgsUsage has words.
func checkArguments(_ context.Context, cmd *cli.Command) error {
	if len(cmd.Commands) > 0 {
		return noSuchCommand(cmd, cmd.Args().First())
	}
	if extra := len(strings.Fields(cmd.ArgsUsage)); cmd.NArg() > extra {
		argument, hint := cmd.Args().Get(extra), ""
		if _, err := strconv.ParseBool(argument); err == nil {
			hint = " (a switch takes its value as in -gc=false)"
		}
		return usagef("unexpected argument %q%s; see %s -h", argument, hint, cmd.FullName())
	}
	// The library reads -apply= as -apply, and an unset shell variable must not start a delete.
	words := cmd.Root().Args().Slice()
	for _, f := range cmd.Flags {
		name := f.Names()[0]
		if !takesValue(f) && (slices.Contains(words, "-"+name+"=") || slices.Contains(words, "--"+name+"=")) {
			return usagef("-%s: its value is empty; give true or false", name)
		}
	}
	return nil
}

func noSuchCommand(parent *cli.Command, name string) error {
	var names []string
	for _, cmd := range parent.VisibleCommands() {
		names = append(names, cmd.Name)
	}
	path, all := parent.FullName(), strings.Join(names, ", ")
	if name == "" {
		return usagef("give one of %s; see %s -h", all, path)
	}
	return usagef("%s has no %q; give one of %s", path, name, all)
}
