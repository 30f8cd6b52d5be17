package main

import (
	"context"
	"flag"
	"fmt"
	"slices"
	"strings"

	"github.com/urfave/cli/v3"
)

const helpTemplate = `Usage: {{.FullName}}{{with .ArgsUsage}} {{.}}{{end}} [flags]

{{or (trim .Description) .Usage}}
{{with .VisibleCommands}}
Commands:
{{range .}}  {{.Name}}{{"\t"}}{{.Usage}}
{{end}}{{end}}
Flags:
{{range .VisibleFlags}}  {{.}}
{{end}}`

// The library takes these only as variables of its package.
func init() {
	cli.RootCommandHelpTemplate = helpTemplate
	cli.CommandHelpTemplate = helpTemplate
	cli.SubcommandHelpTemplate = helpTemplate
	cli.FlagStringer = describeFlag
	cli.ShowCommandHelp = showHelp
}

// showHelp is called if an argument stands beside -h.
func showHelp(ctx context.Context, cmd *cli.Command, argument string) error {
	switch {
	case len(cmd.Commands) == 0:
		return cli.ShowSubcommandHelp(cmd)
	case cmd.Command(argument) == nil:
		return noSuchCommand(cmd, argument)
	}
	return cli.DefaultShowCommandHelp(ctx, cmd, argument)
}

// describeFlag writes a flag with one dash, as the manual does.
func describeFlag(f cli.Flag) string {
	doc, heading := f.(cli.DocGenerationFlag), "-"+f.Names()[0]
	argument, usage := flag.UnquoteUsage(&flag.Flag{Usage: doc.GetUsage()})
	if usage != doc.GetUsage() {
		heading += " " + argument
	}
	if initial := strings.Trim(doc.GetValue(), `"`); !slices.Contains([]string{"", "false", "0", "0s"}, initial) {
		usage += " (default " + initial + ")"
	}
	return fmt.Sprintf("%s\n        %s", heading, usage)
}
