package registry

import (
	"regexp"
	"strconv"
	"strings"
	"unicode"
)

// maxLine is above regkeep's longest message with a Nomad ID in it.
const maxLine = 2000

// longWord is longer than any ID that Nomad makes.
var longWord = regexp.MustCompile(`[^ ]{300}[^ ]+`)

// Escape spells out what a terminal would act on, line ends included. IDs and
// errors come from Consul, and anyone who can register a service can choose them.
func Escape(text string) string {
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

// Shorten cuts the middle out of text that is over limit bytes, which must be at
// least 10. The end is kept because a message has its remedy there.
func Shorten(text string, limit int) string {
	const mark = "[...]"
	if len(text) <= limit {
		return text
	}
	keep := (limit - len(mark)) / 2
	// A cut may go through a character.
	return strings.ToValidUTF8(text[:keep], "") + mark + strings.ToValidUTF8(text[len(text)-keep:], "")
}

// OneLine makes text fit to print: escaped, and with long words and a long whole shortened.
func OneLine(text string) string {
	text = Escape(Shorten(text, 4*maxLine)) // the first cut only bounds the work
	text = longWord.ReplaceAllStringFunc(text, func(word string) string { return Shorten(word, 200) })
	return Shorten(text, maxLine)
}

var shellSafe = regexp.MustCompile(`^[\w@%+=:,./-]+$`)

// ShellWord makes text one word for a POSIX shell. It quotes only what needs that.
func ShellWord(text string) string {
	if shellSafe.MatchString(text) {
		return text
	}
	if Escape(text) != text { // It will be shown with escapes, which a shell reads only in these quotes.
		return "$'" + Escape(strings.NewReplacer(`\`, `\\`, "'", `\'`).Replace(text)) + "'"
	}
	return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
}
