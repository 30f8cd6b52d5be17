package main

import (
	"bufio"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf16"

	"github.com/mitchellh/go-wordwrap"

	"regkeep/registry"
)

// maxCell bounds a table's cell, since the widest one pads every row.
const maxCell = 300

// screenWidth is where sentences are wrapped.
const screenWidth = 100

// printer writes text and tables. Whatever is put into either is escaped and shortened.
type printer struct {
	w *tabwriter.Writer
	// out saves a system call for each line.
	out *bufio.Writer
}

func newPrinter(w io.Writer) printer {
	out := bufio.NewWriter(w)
	return printer{tabwriter.NewWriter(out, 0, 0, 2, ' ', 0), out}
}

// line prints a fixed format. Its arguments are strings, so that none goes unescaped.
func (p printer) line(format string, args ...string) {
	_, _ = fmt.Fprintln(p.w, fill(format, args)) // flush reports the error
}

func fill(format string, args []string) string {
	escaped := make([]any, len(args))
	for i, arg := range args {
		escaped[i] = registry.OneLine(arg)
	}
	return fmt.Sprintf(format, escaped...)
}

// commandInText finds a command with its flags in a sentence.
var commandInText = regexp.MustCompile(
	`\bregkeep init [a-z-]+( -[\w-]+ [^\s,;]+)*|\b(regkeep|consul|nomad|vault)( [a-z][a-z-]*){1,3}( -[\w-]+( ('[^']*'|\\'|[^\s,;'\\-][^\s,;'\\]*)+)?)+`)

// unbreakable is a space at which no line ends. fill escapes any that a text has.
const unbreakable = "\u00a0"

// wrap is line for a sentence that may be wider than the screen. The lines after the first are indented
// further. No word or command is cut, so that each can be copied.
func (p printer) wrap(indent int, format string, args ...string) {
	const hang = 2
	margin := strings.Repeat(" ", indent)
	text := commandInText.ReplaceAllStringFunc(fill(format, args), strings.NewReplacer(" ", unbreakable).Replace)
	text = strings.ReplaceAll(wordwrap.WrapString(text, uint(screenWidth-indent-hang)), unbreakable, " ")
	_, _ = fmt.Fprintln(p.w, margin+strings.ReplaceAll(text, "\n", "\n"+margin+strings.Repeat(" ", hang)))
}

// paragraph is wrap after an empty line.
func (p printer) paragraph(format string, args ...string) {
	p.line("")
	p.wrap(0, format, args...)
}

// verdict is the first line of a command's output. Its first word goes with the exit code.
func (p printer) verdict(troubled, unseen bool, format string, args ...string) {
	switch {
	case troubled:
		p.wrap(0, "PROBLEM: "+format, args...)
	case unseen:
		p.wrap(0, "UNKNOWN: "+format, args...)
	default:
		p.wrap(0, "OK: "+format, args...)
	}
}

// next prints what to do about the thing above it.
func (p printer) next(indent int, step string) { p.wrap(indent, "Next: %s", step) }

// command prints a command to be pasted. It is never shortened: without one of
// its flags it would do something else.
func (p printer) command(text string) {
	_, _ = fmt.Fprintf(p.w, "  %s\n", registry.Escape(text)) // flush reports the error
}

func (p printer) row(cells ...string) {
	for len(cells) > 1 && cells[len(cells)-1] == "" {
		cells = cells[:len(cells)-1]
	}
	for i := range len(cells) - 1 {
		cells[i] = registry.Shorten(registry.OneLine(cells[i]), maxCell)
	}
	p.line(strings.Repeat("%s\t", len(cells)-1)+"%s", cells...)
}

func (p printer) flush() error { return cmp.Or(p.w.Flush(), p.out.Flush()) }

// show prints a command's result: as JSON, or else as the text that describe writes.
func show[T any](c console, asJSON bool, result T, describe func(printer, T)) error {
	if asJSON {
		return printJSON(c.out, result)
	}
	p := newPrinter(c.out)
	describe(p, result)
	return p.flush()
}

func printJSON[T any](w io.Writer, value T) error { return writeJSON(w, value, "  ") }

// writeJSON writes one line if indent is empty.
func writeJSON[T any](w io.Writer, value T, indent string) error {
	var encoded, safe strings.Builder
	encoder := json.NewEncoder(&encoded)
	encoder.SetIndent("", indent)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return err
	}
	// JSON itself escapes only the ASCII controls, and a terminal acts on more.
	for _, r := range encoded.String() {
		if r <= '~' || unicode.IsPrint(r) {
			safe.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&safe, `\u%04x`, unit)
		}
	}
	_, err := io.WriteString(w, safe.String())
	return err
}

// groupBy keeps the order in which the keys first occur.
func groupBy[T any, Key comparable](items []T, keyOf func(T) Key) (groups [][]T) {
	place := map[Key]int{}
	for _, item := range items {
		key := keyOf(item)
		if _, known := place[key]; !known {
			place[key], groups = len(groups), append(groups, nil)
		}
		groups[place[key]] = append(groups[place[key]], item)
	}
	return groups
}

func countIf[T any](items []T, is func(T) bool) (n int) {
	for _, item := range items {
		if is(item) {
			n++
		}
	}
	return n
}

// counted gives "1 orphan" and "2 orphans".
func counted(n int, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return strconv.Itoa(n) + " " + many
}

// relative gives "in 5m0s", "3s ago", or "-" for the zero time.
func relative(t time.Time) string {
	switch d := time.Until(t).Round(time.Second); {
	case t.IsZero():
		return "-"
	case d > 0:
		return "in " + d.String()
	default:
		return (-d).String() + " ago"
	}
}

// roughly gives a length of time in its largest unit.
func roughly(d time.Duration) string {
	switch {
	case d >= 48*time.Hour:
		return counted(int(d.Hours()/24), "day", "days")
	case d >= 2*time.Hour:
		return counted(int(d.Hours()), "hour", "hours")
	case d >= 2*time.Minute:
		return counted(int(d.Minutes()), "minute", "minutes")
	}
	return counted(max(int(d.Seconds()), 0), "second", "seconds")
}
