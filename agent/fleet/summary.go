// Package fleet shows how every node stands, from any machine.
//
// Each daemon keeps a small Summary in one key of Consul's KV store, held by a session with a
// TTL. The servers delete the key when the daemon or its node dies, whereas a check would keep its
// last status. A summary comes from another machine, so its size is bounded and it is only printed.
package fleet

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"regkeep/registry"
	"regkeep/tokens/secret"
)

const (
	// maxSize is the limit of an encoded Summary. Those below keep the daemon's within it.
	maxSize     = 32 << 10
	maxProblems = 20
	maxTokens   = 50
	maxMore     = 1000
	maxRole     = 100
	// shortAccessor is how much of an accessor is kept beyond maxTokens.
	shortAccessor = 13
)

// Summary is how one node stands. It has no time, message or count of healthy entries, so
// that it seldom changes.
type Summary struct {
	Version string `json:"version"`
	// Well is set if `regkeep status` would exit with 0.
	Well     bool `json:"well"`
	Ready    bool `json:"ready"`
	Stranded int  `json:"stranded"`
	Drift    int  `json:"drift"`
	Orphans  int  `json:"orphans"`
	// Unprotected counts the entries that regkeep would not move.
	Unprotected int       `json:"unprotected"`
	Problems    []Problem `json:"problems"`
	// Tokens are the daemon's, and then others that an entry is on.
	Tokens []Token `json:"tokens"`
	// MoreAccessors has the beginnings of the accessors of the tokens beyond those.
	MoreAccessors []string `json:"more_accessors,omitempty"`
	// Incomplete is set if the node may hold a token that is in neither list.
	Incomplete bool `json:"incomplete,omitempty"`
}

// Problem is a problem without its message.
type Problem struct {
	Code string `json:"code"`
	Role string `json:"role,omitempty"`
}

// Token has no role if it is someone else's.
type Token struct {
	Role        string             `json:"role,omitempty"`
	Fingerprint secret.Fingerprint `json:"fingerprint"`
	Accessor    string             `json:"accessor"`
	// InAgent is set if the Consul agent has it in a slot or in its configuration.
	InAgent bool `json:"in_agent,omitempty"`
}

// KeyOf returns the key of a node's summary.
func KeyOf(prefix, node string) string { return prefix + "/" + node }

// encode cuts a summary to its limits.
func (s Summary) encode() ([]byte, error) {
	problems, tokens := slices.Clone(s.Problems[:min(len(s.Problems), maxProblems)]), slices.Clone(s.Tokens[:min(len(s.Tokens), maxTokens)])
	for _, token := range s.Tokens[len(tokens):] {
		s.MoreAccessors = append(s.MoreAccessors, token.Accessor[:min(len(token.Accessor), shortAccessor)])
	}
	if len(s.MoreAccessors) > maxMore {
		s.MoreAccessors, s.Incomplete = s.MoreAccessors[:maxMore], true
	}
	for i := range problems {
		problems[i].Role = plain(problems[i].Role)
	}
	for i := range tokens {
		tokens[i].Role = plain(tokens[i].Role)
	}
	s.Problems, s.Tokens = problems, tokens
	return json.Marshal(s)
}

// plain bounds the encoded size of a role, which may have a service's name in it.
func plain(role string) string {
	return registry.Shorten(strings.Map(func(r rune) rune {
		if r <= ' ' || r > '~' || strings.ContainsRune(`"\<>&`, r) {
			return '?'
		}
		return r
	}, role), maxRole)
}

func decode(value []byte) (s Summary, err error) {
	if len(value) > maxSize {
		return Summary{}, fmt.Errorf("its summary is over the limit of %d KiB", maxSize>>10)
	}
	if json.Unmarshal(value, &s) != nil || s.Version == "" {
		return Summary{}, errors.New("its summary is not one that regkeep writes")
	}
	return s, nil
}

// holds takes an accessor in lower case.
func (s Summary) holds(accessor string) bool {
	return slices.ContainsFunc(s.Tokens, func(t Token) bool { return strings.EqualFold(t.Accessor, accessor) }) ||
		slices.Contains(s.MoreAccessors, accessor[:min(len(accessor), shortAccessor)])
}

// trouble says in a few words what is wrong, or is "".
func (s Summary) trouble() string {
	var parts []string
	if !s.Ready {
		parts = append(parts, "not ready")
	}
	count := func(n int, what string) {
		if n != 0 {
			parts = append(parts, fmt.Sprint(n, " ", what))
		}
	}
	count(s.Stranded, "stranded")
	count(s.Drift, "drifting")
	count(s.Orphans, "orphaned")
	for _, p := range s.Problems[:min(len(s.Problems), maxProblems)] {
		parts = append(parts, strings.TrimSuffix(p.Code+" ("+p.Role+")", " ()"))
	}
	if len(parts) == 0 && !s.Well {
		return "regkeep status there says what is wrong"
	}
	return registry.Shorten(strings.Join(parts, ", "), 200)
}
