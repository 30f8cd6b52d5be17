package main

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/urfave/cli/v3"
)

// The library takes these only as variables of its package.
func init() {
	cli.HelpPrinter = func(out io.Writer, _ string, cmd any) { printHelp(out, cmd.(*cli.Command)) }
	cli.ShowCommandHelp = showHelp
}

func printHelp(out io.Writer, cmd *cli.Command) {
	fmt.Fprintf(out, "Usage: %s [flags]\n\n", strings.TrimSpace(cmd.FullName()+" "+cmd.ArgsUsage))
	fmt.Fprintln(out, cmp.Or(strings.TrimSpace(cmd.Description), cmd.Usage))
	if commands := cmd.VisibleCommands(); len(commands) > 0 {
		fmt.Fprintln(out, "\nCommands:")
		table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
		for _, sub := range commands {
			fmt.Fprintf(table, "  %s\t%s\n", sub.Name, sub.Usage)
		}
		_ = table.Flush() // There is nowhere to report that help could not be printed.
	}
	fmt.Fprintln(out, "\nFlags:")
	for _, f := range cmd.VisibleFlags() {
		fmt.Fprintf(out, "  %s\n", describeFlag(f))
	}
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

// bashScript replaces the library's, which passes the line to eval. That would run a $(...) in
// it, and after a # the command itself.
const bashScript = `_regkeep() {
  local words=("${COMP_WORDS[@]:1:COMP_CWORD-1}") word=${COMP_WORDS[COMP_CWORD]} offers
  [[ $word == -* ]] && words+=("$word")
  offers=$("${COMP_WORDS[0]/#\~/$HOME}" "${words[@]}" --generate-shell-completion 2>/dev/null | cut -d: -f1)
  COMPREPLY=($(compgen -W "$offers" -- "$word"))
}
complete -o default -F _regkeep regkeep
`

// fishFiles follows the library's script, which offers no file as a flag's value.
const fishFiles = "\ncomplete -c regkeep -F -n 'string match -q -- \"-*\" (commandline -opc)[-1]'\n"

// configureCompletion adapts the command that the library adds.
func configureCompletion(cmd *cli.Command) {
	cmd.Hidden, cmd.ArgsUsage, cmd.Usage = false, "SHELL", "Print a completion script for bash, zsh or fish"
	cmd.Description = `
Examples:
  regkeep completion bash > /etc/bash_completion.d/regkeep
  regkeep completion zsh > /usr/local/share/zsh/site-functions/_regkeep
  regkeep completion fish > ~/.config/fish/completions/regkeep.fish`
	bash, zsh, fish := cmd.Command("bash"), cmd.Command("zsh"), cmd.Command("fish")
	cmd.Commands = []*cli.Command{bash, zsh, fish}
	printFish := fish.Action
	bash.Action = func(_ context.Context, cmd *cli.Command) error { return printScript(cmd, bashScript) }
	fish.Action = func(ctx context.Context, cmd *cli.Command) error {
		return cmp.Or(printFish(ctx, cmd), printScript(cmd, fishFiles))
	}
	setHandlers(cmd)
}

func printScript(cmd *cli.Command, text string) error {
	_, err := io.WriteString(cmd.Root().Writer, text)
	return err
}

// offer prints what may follow the words that the shell has sent. The shell picks what matches.
// The library would offer only flags with two dashes.
func offer(_ context.Context, cmd *cli.Command) {
	words := append([]string{"regkeep"}, cmd.Root().Args().Slice()...)
	last := words[len(words)-1]
	name, isFlag := strings.TrimLeft(last, "-"), strings.HasPrefix(last, "-")
	if isFlag && slices.ContainsFunc(cmd.Flags, func(f cli.Flag) bool { return f.Names()[0] == name && takesValue(f) }) {
		return // The shell then offers files.
	}
	for _, sub := range cmd.VisibleCommands() {
		fmt.Fprintf(cmd.Root().Writer, "%s:%s\n", sub.Name, sub.Usage)
	}
	if !isFlag && len(cmd.Commands) > 0 {
		return
	}
	dashes := "-"
	if strings.HasPrefix(last, "--") {
		dashes = "--"
	}
	for _, f := range cmd.VisibleFlags() {
		usage, _, _ := strings.Cut(strings.ReplaceAll(f.(cli.DocGenerationFlag).GetUsage(), "`", ""), ";")
		fmt.Fprintf(cmd.Root().Writer, "%s%s:%s\n", dashes, f.Names()[0], usage)
	}
}
