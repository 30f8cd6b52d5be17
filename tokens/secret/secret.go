// Package secret holds credentials so that they cannot be printed by accident.
//
// A Token formats, logs and marshals as "[redacted]". Its value sits behind a
// pointer, so that even reflection over a struct that contains one shows only
// an address. Reveal is the one way to get the value; output names a token by
// its Fingerprint.
//
// It also has the errors and small types that package tokens shares with the Consul
// client, which does not import it: ErrDead, Lifetime and Login.
package secret

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"strings"
	"unique"
)

const redacted = "[redacted]"

// Token is a credential. Tokens compare with ==; the zero value is "no token".
type Token struct{ value unique.Handle[credential] }

// credential has its fingerprint at hand, since every plan asks for those of all tokens.
type credential struct {
	text        string
	fingerprint Fingerprint
}

// Fingerprint names a token without giving it away: the first 16 hex digits of
// its SHA-256. The zero token has the empty fingerprint.
type Fingerprint string

// New wraps a credential.
func New(value string) Token {
	if value == "" {
		return Token{}
	}
	sum := sha256.Sum256([]byte(value))
	return Token{unique.Make(credential{value, Fingerprint(hex.EncodeToString(sum[:8]))})}
}

// IsZero reports whether there is no token.
func (t Token) IsZero() bool { return t == Token{} }

// Reveal returns the credential, for a request or a private file.
func (t Token) Reveal() string {
	if t.IsZero() {
		return ""
	}
	return t.value.Value().text
}

// Fingerprint returns the token's public name.
func (t Token) Fingerprint() Fingerprint {
	if t.IsZero() {
		return ""
	}
	return t.value.Value().fingerprint
}

// Scrub removes the token from text that a server or a command produced.
func (t Token) Scrub(text string) string {
	if t.IsZero() {
		return text
	}
	return strings.ReplaceAll(text, t.Reveal(), redacted)
}

// Format redacts the token under every fmt verb.
func (Token) Format(f fmt.State, _ rune) { _, _ = io.WriteString(f, redacted) }

// MarshalText redacts the token in JSON and in structured logs.
func (Token) MarshalText() ([]byte, error) { return []byte(redacted), nil }
