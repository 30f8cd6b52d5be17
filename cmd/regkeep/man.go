package main

import (
	"strings"

	"github.com/urfave/cli/v3"
)

// manCommand is one command in the man page. Its texts are escaped for roff.
type manCommand struct {
	Name, Usage, Description string
	Flags                    []manFlag
}

type manFlag struct{ Heading, Usage string }

// manCommands lists a command and those below it, with the words of their help.
func manCommands(cmd *cli.Command, path string) []manCommand {
	path = strings.TrimSpace(path + " " + cmd.Name)
	one := manCommand{
		Name: roff(strings.TrimSpace(path + " " + cmd.ArgsUsage)), Usage: roff(cmd.Usage), Description: roff(strings.TrimSpace(cmd.Description)),
	}
	for _, f := range cmd.VisibleFlags() {
		heading, usage, _ := strings.Cut(describeFlag(f), "\n")
		// A parent has the flags of its sub-commands too.
		if heading != "-help" && len(cmd.Commands) == 0 {
			one.Flags = append(one.Flags, manFlag{roff(heading), roff(strings.TrimSpace(usage))})
		}
	}
	list := []manCommand{one}
	for _, sub := range cmd.VisibleCommands() {
		list = append(list, manCommands(sub, path)...)
	}
	return list
}

// roff keeps dashes and quotes fit to paste, and keeps a line from being taken for a request.
func roff(text string) string {
	if text == "" {
		return ""
	}
	return `\&` + strings.NewReplacer(`\`, `\e`, "-", `\-`, "'", `\(aq`, "~", `\(ti`, "\n", "\n"+`\&`).Replace(text)
}
