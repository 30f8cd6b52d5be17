package main

import (
	"cmp"
	"context"
	"runtime"
	"runtime/debug"

	"github.com/urfave/cli/v3"
)

// version is set by the linker in a release build.
var version string

func buildVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "(devel)" {
		return cmp.Or(version, info.Main.Version, "dev")
	}
	return cmp.Or(version, "dev")
}

type build struct {
	Version  string `json:"version"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
}

func versionCommand(c console) *cli.Command {
	return &cli.Command{
		Name: "version", Usage: "Print the version",
		Description: "Prints the version, and what it was built with.\n\nExample:\n  regkeep version -json",
		Flags:       []cli.Flag{&cli.BoolFlag{Name: "json", Usage: "print JSON"}},
		Action: func(_ context.Context, cmd *cli.Command) error {
			this := build{buildVersion(), runtime.Version(), runtime.GOOS + "/" + runtime.GOARCH}
			return show(c, cmd.Bool("json"), this, func(p printer, b build) {
				p.line("regkeep %s (%s, %s)", b.Version, b.Go, b.Platform)
			})
		},
	}
}
