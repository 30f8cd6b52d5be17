package main

import (
	"bufio"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf16"

	"regkeep/registry"
)

// maxCell bounds a table's cell, since the widest one pads every row.
const maxCell = 300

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
	escaped := make([]any, len(args))
	for i, arg := range args {
		escaped[i] = registry.OneLine(arg)
	}
	_, _ = fmt.Fprintf(p.w, format+"\n", escaped...) // flush reports the error
}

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

func printJSON[T any](w io.Writer, value T) error {
	var encoded, safe strings.Builder
	encoder := json.NewEncoder(&encoded)
	encoder.SetIndent("", "  ")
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

// shellQuote makes text one word for a POSIX shell.
func shellQuote(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }
