package secret

import (
	"errors"
	"fmt"
	"regexp"
	"strings"

	"regkeep/tokens/textfile"
)

// maxFileSize leaves room for a signed JWT.
const maxFileSize = 16 << 10

// ErrEmpty is returned for a file that holds only white space, as one does
// while it is being rewritten in place.
var ErrEmpty = errors.New("the file is empty")

// ReadFile reads a file that holds one credential. A byte order mark, white
// space around the value and a pair of quotes around it are dropped. Errors
// name the path and never quote the content.
func ReadFile(path string) (Token, error) {
	text, err := textfile.Read(path, maxFileSize)
	if err != nil {
		return Token{}, err
	}
	if form := wrongForm(strings.TrimSpace(string(text))); form != "" {
		return Token{}, fmt.Errorf("%s: expected a bare token, found %s; keep the value and nothing else", path, form)
	}
	token, err := Parse(string(text))
	if err != nil {
		return Token{}, fmt.Errorf("%s: %w", path, err)
	}
	return token, nil
}

// assignment matches a line of an environment or settings file. The padding of
// base64 does not match, since no value follows it.
var assignment = regexp.MustCompile(`(?i)^["']?(export\s+)?(\w*(token|secret|role)\w*\s*[=:]|\w+_\w+=|x-\w+-token:)\s*["']?[^=\s"']`)

// wrongForm names what a token was saved in, or returns "".
func wrongForm(text string) string {
	switch {
	case assignment.MatchString(text):
		return "a line of the form NAME=value or NAME: value"
	case strings.HasPrefix(text, `{"`):
		return "a JSON object"
	}
	return ""
}

// Parse cleans one credential: it drops white space and a pair of quotes around it.
func Parse(text string) (Token, error) {
	value := strings.TrimSpace(text)
	if n := len(value); n >= 2 && value[0] == value[n-1] && (value[0] == '"' || value[0] == '\'') {
		value = value[1 : n-1]
	}
	if value == "" {
		return Token{}, ErrEmpty
	}
	if strings.ContainsFunc(value, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return Token{}, errors.New("expected a single token, found spaces, several lines or non-ASCII characters; keep the bare token and nothing else")
	}
	return New(value), nil
}
