package main

import (
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/term"

	"regkeep/reconcile/orphan"
)

func printOrphans(p printer, orphans []*orphan.Orphan) {
	if len(orphans) == 0 {
		return
	}
	p.line("")
	p.row("NODE", "ORPHAN", "KIND", "RESULT", "EVIDENCE")
	for _, o := range orphans {
		evidence := o.Evidence
		if o.Detail != "" {
			evidence += " (" + o.Detail + ")"
		}
		p.row(o.Node, orphanSubject(o.ServiceID, o.CheckID), string(o.Kind), string(o.Result), evidence)
	}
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
	p.line("Looked at %s and found %s.", counted(found.Nodes, "node", "nodes"), counted(len(found.Orphans), "orphan", "orphans"))
	printOrphans(p, found.Orphans)
	if len(found.Unchecked) > 0 {
		p.line("\nNot checked:")
	}
	for _, gap := range found.Unchecked {
		which := strings.Join(gap.Examples, ", ")
		if more := gap.Count - len(gap.Examples); which != "" && more > 0 {
			which += " and " + strconv.Itoa(more) + " more"
		}
		p.line("  %s", gap.Reason)
		if which != "" {
			p.line("    %s", which)
		}
	}
	for _, note := range found.Notes {
		p.line("\nNote: %s", note)
	}
	switch planned := countResults(found.Orphans, orphan.Planned); {
	case applied && len(found.Orphans) > 0:
		removed := countResults(found.Orphans, orphan.Removed)
		p.line("\nRemoved %s of %s.", strconv.Itoa(removed), strconv.Itoa(len(found.Orphans)))
		// A delete that failed may have removed it from the agent all the same.
		if found.UndoFile != "" && removed == 0 && countResults(found.Orphans, orphan.Failed) > 0 {
			p.line("What it tried to remove is recorded in %s", found.UndoFile)
		} else if found.UndoFile != "" && removed > 0 {
			p.line("To put them back, run regkeep undo -from with %s", found.UndoFile)
		}
	case !applied && planned > 0:
		p.line("\nNothing was changed. To remove %s, run:", counted(planned, "orphan", "orphans"))
		p.command(applyCommand(args))
	}
}

var (
	shellSafe = regexp.MustCompile(`^[\w@%+=:,./-]+$`)
	password  = regexp.MustCompile(`[^/=]*:(?:[^/].*)?@`)
)

// applyCommand is the same command line with -apply, fit to paste into a shell.
func applyCommand(args []string) string {
	words := []string{"regkeep"}
	for i, arg := range slices.Concat(args, []string{"-apply"}) {
		if strings.Contains(arg, "-addr=") || i > 0 && strings.HasSuffix(args[i-1], "-addr") {
			arg = password.ReplaceAllString(arg, "USER:PASSWORD@")
		}
		if !shellSafe.MatchString(arg) {
			arg = shellQuote(arg)
		}
		words = append(words, arg)
	}
	return strings.Join(words, " ")
}

const (
	// progressAfter keeps a short run from flashing a bar.
	progressAfter = 500 * time.Millisecond
	progressEvery = 100 * time.Millisecond
	progressWidth = 30
	eraseLine     = "\r\x1b[K"
)

// progress is a one-line bar. It draws only on a terminal.
type progress struct {
	w io.Writer // nil if there is no terminal

	mu    sync.Mutex
	next  time.Time
	drawn bool
}

func newProgress(w io.Writer) *progress {
	if f, ok := w.(*os.File); !ok || !term.IsTerminal(int(f.Fd())) || os.Getenv("TERM") == "dumb" {
		return &progress{}
	}
	return &progress{w: w, next: time.Now().Add(progressAfter)}
}

func (p *progress) update(phase string, done, total int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.w == nil || total == 0 || time.Now().Before(p.next) {
		return
	}
	p.next, p.drawn = time.Now().Add(progressEvery), true
	filled := progressWidth * min(done, total) / total
	_, _ = fmt.Fprintf(p.w, "%s%s [%s%s] %d/%d", eraseLine, phase, strings.Repeat("#", filled), strings.Repeat("-", progressWidth-filled), done, total)
}

func (p *progress) clear() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.drawn {
		_, _ = io.WriteString(p.w, eraseLine)
	}
}
