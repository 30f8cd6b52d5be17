package main

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	"regkeep/reconcile/orphan"
	"regkeep/registry"
)

// printOrphans has one heading for all the orphans of a node that have the same story.
func printOrphans(p printer, orphans []*orphan.Orphan) {
	heading := func(o *orphan.Orphan) string {
		return "On " + o.Node + ", " + string(o.Kind) + ", " + string(o.Result) + ": " + withDetail(o.Evidence, o.Detail)
	}
	for _, alike := range groupBy(orphans, heading) {
		p.paragraph("%s", heading(alike[0]))
		for _, o := range alike {
			p.line("    %s", orphanSubject(o.ServiceID, o.CheckID))
		}
	}
}

func hasFailure(gaps []orphan.Unchecked) bool {
	return slices.ContainsFunc(gaps, func(gap orphan.Unchecked) bool { return gap.Failure })
}

func orphanSubject(serviceID, checkID string) string {
	switch {
	case serviceID != "":
		return "service " + serviceID
	case checkID != "":
		return "check " + checkID
	}
	return "the whole node"
}

// printFindings takes the arguments that the command was run with.
func printFindings(p printer, found orphan.Findings, applied bool, args []string) {
	removed := countResults(found.Orphans, orphan.Removed)
	verb := "found"
	if removed > 0 && removed == len(found.Orphans) {
		verb = "removed"
	}
	p.verdict(countResults(found.Orphans, orphan.Removed, orphan.Kept) < len(found.Orphans), hasFailure(found.Unchecked),
		"looked at %s and %s %s.", counted(found.Nodes, "node", "nodes"), verb, counted(len(found.Orphans), "orphan", "orphans"))
	printOrphans(p, found.Orphans)
	printUnchecked(p, "Not checked:", found.Unchecked)
	printNotes(p, found.Notes)
	switch planned := countResults(found.Orphans, orphan.Planned); {
	case applied && len(found.Orphans) > 0:
		p.line("\nRemoved %s of %s.", strconv.Itoa(removed), strconv.Itoa(len(found.Orphans)))
		// A delete that failed may have removed it from the agent all the same.
		if found.UndoFile != "" && removed == 0 && countResults(found.Orphans, orphan.Failed) > 0 {
			p.line("What it tried to remove is recorded in %s", found.UndoFile)
		} else if found.UndoFile != "" && removed > 0 {
			p.line("To put them back, run:")
			p.command("regkeep undo -from " + registry.ShellWord(found.UndoFile))
		}
	case !applied && planned > 0:
		p.line("\nNothing was changed. To remove %s, run:", counted(planned, "orphan", "orphans"))
		p.command(applyCommand(args))
	}
}

func withDetail(evidence, detail string) string {
	if detail == "" {
		return evidence
	}
	return evidence + " (" + detail + ")"
}

func printUnchecked(p printer, title string, gaps []orphan.Unchecked) {
	if len(gaps) > 0 {
		p.line("\n%s", title)
	}
	for _, gap := range gaps {
		which := strings.Join(gap.Examples, ", ")
		if more := gap.Count - len(gap.Examples); which != "" && more > 0 {
			which += " and " + strconv.Itoa(more) + " more"
		}
		p.wrap(2, "%s", gap.Reason)
		if which != "" {
			p.wrap(6, "%s", which)
		}
	}
}

func printNotes(p printer, notes []string) {
	for _, note := range notes {
		p.paragraph("Note: %s", note)
	}
}

var password = regexp.MustCompile(`[^/=]*:(?:[^/].*)?@`)

func withoutPassword(address string) string {
	return password.ReplaceAllString(address, "USER:PASSWORD@")
}

// applyCommand is the same command line with -apply, fit to paste into a shell.
func applyCommand(args []string) string {
	words := []string{"regkeep"}
	for i, arg := range slices.Concat(args, []string{"-apply"}) {
		if strings.Contains(arg, "-addr=") || i > 0 && strings.HasSuffix(args[i-1], "-addr") {
			arg = withoutPassword(arg)
		}
		words = append(words, registry.ShellWord(arg))
	}
	return strings.Join(words, " ")
}
