package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf16"

	"regkeep/agent/config"
)

// plain escapes what a terminal would act on. IDs and errors come from Consul,
// and anyone who can register a service can choose them.
func plain(text string) string {
	var b strings.Builder
	for _, r := range text {
		if unicode.IsPrint(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
	}
	return b.String()
}

// printer writes text and tables. Whatever is put into either is escaped.
type printer struct{ w *tabwriter.Writer }

func newPrinter(w io.Writer) printer { return printer{tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)} }

// line prints a fixed format. Its arguments are strings, so that none goes unescaped.
func (p printer) line(format string, args ...string) {
	escaped := make([]any, len(args))
	for i, arg := range args {
		escaped[i] = plain(arg)
	}
	_, _ = fmt.Fprintf(p.w, format+"\n", escaped...) // flush reports the error
}

func (p printer) row(cells ...string) {
	for len(cells) > 1 && cells[len(cells)-1] == "" {
		cells = cells[:len(cells)-1]
	}
	p.line(strings.Repeat("%s\t", len(cells)-1)+"%s", cells...)
}

func (p printer) flush() error { return p.w.Flush() }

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

func load(loader *config.Loader) (*config.Settings, error) {
	settings, err := loader.Load(os.Getenv)
	if err != nil {
		return nil, usageError{err}
	}
	return settings, nil
}
