// Command regkeep keeps a Consul node's catalog true while ACL tokens rotate.
//
// Each subcommand has a file. Results go to stdout and logs to stderr; main only
// turns a subcommand's error into a message and an exit code.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/hashicorp/go-hclog"

	"regkeep/agent/config"
	"regkeep/agent/logs"
	"regkeep/registry"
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

// usageError is a mistake in the command line or the configuration.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// command is a subcommand.
type command struct {
	name, args string
	summary    string
	help       string // what it does, and examples
	// bind declares the flags, and returns what to run once they are parsed.
	bind func(fs *flag.FlagSet) func(ctx context.Context, c console) error
}

func commands() []command {
	return []command{
		agentCommand(), cleanupCommand(), doctorCommand(), validateCommand(), statusCommand(), logCommand(),
		rotateCommand(), waitCommand(), watchStartCommand(), fleetCommand(), evictCommand(), undoCommand(),
		initCommand(), completionCommand(), versionCommand(),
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
	err := dispatch(ctx, args, c)
	switch {
	case err == nil:
		return exitOK
	case errors.Is(err, errProblems):
		return exitProblems
	}
	_, _ = fmt.Fprintln(c.err, "regkeep:", registry.OneLine(err.Error()))
	if _, usage := errors.AsType[usageError](err); usage || errors.Is(err, config.ErrSetup) {
		return exitUsage
	}
	return exitFailed
}

func dispatch(ctx context.Context, args []string, c console) error {
	if len(args) == 0 {
		printOverview(c.err)
		return usagef("name a command")
	}
	name, args := args[0], args[1:]
	switch strings.TrimLeft(name, "-") {
	case "h", "help":
		if len(args) == 0 {
			printOverview(c.out)
			return nil
		}
		name, args = args[0], []string{"-h"}
	case "v", "version":
		name = "version"
	}
	for _, cmd := range commands() {
		if cmd.name == name {
			return cmd.run(ctx, args, c)
		}
	}
	return usagef("there is no command %q; regkeep -h lists them", name)
}

func (cmd command) run(ctx context.Context, args []string, c console) error {
	fs := flag.NewFlagSet(cmd.name, flag.ContinueOnError)
	fs.SetOutput(io.Discard)
	run := cmd.bind(fs)
	// An argument may stand before the flags, as in "init systemd -user consul".
	var leading []string
	if cmd.args != "" && len(args) > 0 && !strings.HasPrefix(args[0], "-") {
		leading, args = args[:1], args[1:]
	}
	err := fs.Parse(args)
	if err == nil && leading != nil {
		err = fs.Parse(append(leading, fs.Args()...))
	}
	switch {
	case errors.Is(err, flag.ErrHelp):
		cmd.printHelp(c.out, fs)
		return nil
	case err != nil:
		return usagef("%w; see regkeep %s -h", err, cmd.name)
	case cmd.args == "" && fs.NArg() > 0:
		return usagef("unexpected argument %q (a switch takes its value as in -gc=false); see regkeep %s -h", fs.Arg(0), cmd.name)
	}
	return run(ctx, c)
}

func printOverview(w io.Writer) {
	p := newPrinter(w)
	p.line("regkeep keeps a Consul node's catalog true while ACL tokens rotate.\n\nUsage: regkeep COMMAND [flags]\n")
	for _, cmd := range commands() {
		p.row("  "+cmd.name, cmd.summary)
	}
	p.line("\nregkeep COMMAND -h shows a command's flags, with examples.")
	p.line("Exit codes: 0 all is well, 1 failed, 2 bad usage or configuration, 3 problems found and left.")
	_ = p.flush()
}

func (cmd command) printHelp(w io.Writer, fs *flag.FlagSet) {
	_, _ = fmt.Fprintf(w, "Usage: regkeep %s [flags]\n\n%s\n\nFlags:\n", strings.TrimSpace(cmd.name+" "+cmd.args), strings.TrimSpace(cmd.help))
	fs.SetOutput(w)
	fs.PrintDefaults()
}
