package main

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/urfave/cli/v3"

	"regkeep/agent/setup"
)

func setupCommand(c console) *cli.Command {
	return &cli.Command{
		Name: "setup", ArgsUsage: "WHAT", Usage: "Make what the settings need, on the servers or on a node",
		Description: `
Each command shows what differs from the settings, and exits 3 if anything does.
With -apply it makes those changes. It is safe to run again, also after it was killed.`,
		Commands: []*cli.Command{
			setupServersCommand(c), setupNodeCommand(c),
		},
	}
}

// setupMode has the switches that both setup commands take.
type setupMode struct{ apply, remove, force, json bool }

// with returns a command's own flags, and then the shared ones.
func (m *setupMode) with(own ...cli.Flag) []cli.Flag {
	return append(own,
		switchFlag("apply", &m.apply, "make the changes, instead of only showing them"),
		switchFlag("remove", &m.remove, "plan the way back"),
		switchFlag("force", &m.force, "also change what setup did not make, such as the static tokens on a node"),
		switchFlag("json", &m.json, "print the result as JSON"),
	)
}

// planOutput is what -json prints.
type planOutput struct {
	Changed bool           `json:"changed"`
	Changes []setup.Change `json:"changes"`
	Notes   []string       `json:"notes"`
}

// finish shows a plan and gives the command's outcome. failure is what stopped -apply part of the
// way, or nil. A failure that came before any change is shown alone.
func (m setupMode) finish(c console, plan setup.Plan, failure error) error {
	if failure != nil && !plan.Changed() {
		return failure
	}
	output := planOutput{
		Changed: plan.Changed(),
		Changes: append([]setup.Change{}, plan.Changes...), Notes: append([]string{}, plan.Notes...),
	}
	shown := show(c, m.json, output, func(p printer, _ planOutput) { m.printPlan(p, plan) })
	return cmp.Or(failure, shown, problemsIf(!plan.Settled()))
}

func (m setupMode) printPlan(p printer, plan setup.Plan) {
	m.printChanges(p, plan.Changes)
	if len(plan.Changes) > 0 {
		p.line("")
	}
	tally := plan.Tally()
	switch {
	case len(plan.Changes) == 0:
		p.line("Nothing to change.")
	case m.apply && tally.Pending > 0:
		p.line("Made %s, with %s to go.",
			counted(tally.Done, "change", "changes"), counted(tally.Pending, "change", "changes"))
	case tally.Done > 0:
		p.line("Made %s.", counted(tally.Done, "change", "changes"))
	case tally.Pending > 0:
		p.line("%s to make. Nothing was changed; run this again with -apply.",
			counted(tally.Pending, "change", "changes"))
	default:
		p.line("Nothing was changed.")
	}
	if tally.Left > 0 {
		p.line("%s, for the reason shown.", counted(tally.Left, "difference is left", "differences are left"))
	}
	for _, note := range plan.Notes {
		p.wrap(0, "%s", note)
	}
}

// printChanges lines up the actions and the kinds. A table would let one long name push every detail off the screen.
func (m setupMode) printChanges(p printer, changes []setup.Change) {
	actionOf := func(change setup.Change) string {
		if m.apply && !change.Done && change.Action != setup.Leave {
			return string(change.Action) + " (not done)"
		}
		return string(change.Action)
	}
	var actionWidth, kindWidth int
	for _, change := range changes {
		actionWidth, kindWidth = max(actionWidth, len(actionOf(change))), max(kindWidth, len(change.Kind))
	}
	for _, change := range changes {
		start := fmt.Sprintf("%-*s  %-*s  %s", actionWidth, actionOf(change), kindWidth, change.Kind, change.Name)
		p.wrap(0, "%s", strings.TrimSpace(start+"  "+change.Detail))
	}
}
