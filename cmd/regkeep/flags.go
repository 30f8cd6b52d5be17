package main

import (
	"context"
	"errors"
	"flag"
	"os"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/urfave/cli/v3"

	"regkeep/agent/config"
)

// settingFlags are the flags of a command's settings, with the loader that remembers what they were given.
type settingFlags struct {
	*config.Loader
	flags []cli.Flag
}

func bindSettings(command config.Command) settingFlags {
	fs := flag.NewFlagSet("", flag.ContinueOnError)
	bound := settingFlags{Loader: config.Bind(fs, command)}
	fs.VisitAll(func(f *flag.Flag) {
		text := &cli.StringFlag{Name: f.Name, Usage: f.Usage, Value: f.DefValue, Validator: f.Value.Set}
		if value, ok := f.Value.(interface{ IsBoolFlag() bool }); ok && value.IsBoolFlag() {
			bound.flags = append(bound.flags, settingSwitch{text})
		} else {
			bound.flags = append(bound.flags, text)
		}
	})
	return bound
}

// settingSwitch passes its value on as text, so that the loader reads it as it does a file's.
type settingSwitch struct{ *cli.StringFlag }

func (settingSwitch) IsBoolFlag() bool { return true }
func (settingSwitch) TakesValue() bool { return false }

// with returns a command's own flags, and then those of its settings.
func (b settingFlags) with(own ...cli.Flag) []cli.Flag { return append(own, b.flags...) }

// action loads the settings, and then calls run.
func (b settingFlags) action(run func(context.Context, *cli.Command, *config.Settings) error) cli.ActionFunc {
	return func(ctx context.Context, cmd *cli.Command) error {
		settings, err := b.Load(os.Getenv)
		if err != nil {
			return usageError{err}
		}
		return run(ctx, cmd, settings)
	}
}

// parseDaemonFlags reads what follows "regkeep agent" in a daemon's command line.
func parseDaemonFlags(args ...string) (*config.Loader, error) {
	bound := bindSettings(config.Agent)
	cmd := &cli.Command{Flags: bound.flags, HideHelp: true, OnUsageError: onUsageError}
	cmd.Action = func(context.Context, *cli.Command) error { return nil }
	// The caller's context would make this a sub-command of the one that is running.
	return bound.Loader, cmd.Run(context.Background(), append([]string{"regkeep agent"}, args...))
}

func takesValue(f cli.Flag) bool { return f.(cli.DocGenerationFlag).TakesValue() }

// textFlag calls set each time that the flag is given. A word in backquotes in usage names its value.
func textFlag(name string, set func(string) error, usage string) cli.Flag {
	return &cli.StringFlag{Name: name, Usage: usage, Validator: set}
}

func switchFlag(name string, on *bool, usage string) cli.Flag {
	return &cli.BoolFlag{Name: name, Usage: usage, Destination: on}
}

func timeoutFlag(usage string) cli.Flag {
	return &cli.DurationFlag{Name: "timeout", Usage: usage, Value: time.Minute, Validator: func(d time.Duration) error {
		if d <= 0 {
			return errors.New("it must be positive, such as 1m")
		}
		return nil
	}}
}

// collect refuses an empty value: an unset shell variable must not widen a delete.
func collect[List ~[]string](list *List) func(string) error {
	return func(value string) error {
		if strings.TrimSpace(value) == "" {
			return errors.New("it is empty")
		}
		*list = append(*list, value)
		return nil
	}
}

// once refuses a second value, and an empty one: an unset shell variable must not rotate every token.
func once(field *string) func(string) error {
	return func(value string) error {
		if *field != "" || strings.TrimSpace(value) == "" {
			return errors.New("give one value that is not empty")
		}
		*field = value
		return nil
	}
}

func parsePort(port *uint16) func(string) error {
	return func(value string) error {
		number, err := strconv.ParseUint(strings.TrimSpace(value), 10, 16)
		if err != nil || number == 0 {
			return errors.New("give a port from 1 to 65535")
		}
		*port = uint16(number)
		return nil
	}
}

var accessorForm = regexp.MustCompile(`^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`)

// parseAccessor takes only a whole one: a part would match nothing, which reads as "safe".
func parseAccessor(accessor *string) func(string) error {
	return func(value string) error {
		value = strings.ToLower(strings.TrimSpace(value))
		if *accessor != "" || !accessorForm.MatchString(value) {
			return errors.New("give one AccessorID, all 36 characters of it")
		}
		*accessor = value
		return nil
	}
}
