package main

import (
	"context"
	"flag"
	"runtime"
	"runtime/debug"
)

// version is set by the linker in a release build.
var version string

func buildVersion() string {
	if version != "" {
		return version
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "dev"
}

func versionCommand() command {
	return command{
		name: "version", summary: "Print the version",
		help: "Prints the version, and what it was built with.\n\nExample:\n  regkeep version -json",
		bind: func(fs *flag.FlagSet) func(context.Context, console) error {
			asJSON := fs.Bool("json", false, "print JSON")
			return func(_ context.Context, c console) error {
				build := struct {
					Version  string `json:"version"`
					Go       string `json:"go"`
					Platform string `json:"platform"`
				}{buildVersion(), runtime.Version(), runtime.GOOS + "/" + runtime.GOARCH}
				if *asJSON {
					return printJSON(c.out, build)
				}
				p := newPrinter(c.out)
				p.line("regkeep %s (%s, %s)", build.Version, build.Go, build.Platform)
				return p.flush()
			}
		},
	}
}
