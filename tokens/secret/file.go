package secret

import (
	"errors"
	"fmt"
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
	token, err := Parse(string(text))
	if err != nil {
		return Token{}, fmt.Errorf("%s: %w", path, err)
	}
	return token, nil
}

// Parse cleans one credential as ReadFile does.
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
