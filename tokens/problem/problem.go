// Package problem has the type in which every part of regkeep reports what it cannot mend by
// itself, and the one table of the codes. The runbook is held to that table.
package problem

import (
	"fmt"
	"slices"
	"strings"
)

// Problem is something that an operator should know. The Message names the cause and
// the next step, and holds no secret.
type Problem struct {
	Code    Code   `json:"code"`
	Message string `json:"message"`
	// Role names the token whose problem it is, if it is one token's.
	Role string `json:"role,omitempty"`
}

// Code names a kind of problem. Alerts match on codes, so they never change.
type Code string

// New makes a problem of the node.
func New(code Code, format string, args ...any) Problem {
	return Problem{Code: code, Message: fmt.Sprintf(format, args...)}
}

// Of returns the problem as that of one token.
func (p Problem) Of(role string) Problem {
	p.Role = role
	return p
}

// In reports whether one of the problems has this code.
func (c Code) In(problems []Problem) bool {
	return slices.ContainsFunc(problems, func(p Problem) bool { return p.Code == c })
}

// Excerpt makes someone else's text fit in a message. Scrub the text first.
func Excerpt(text string) string {
	const limit = 400
	text = strings.Join(strings.FieldsFunc(text, func(r rune) bool { return r <= ' ' || r == 0x7f }), " ")
	if len(text) > limit {
		text = text[:limit] + "..."
	}
	return strings.ToValidUTF8(text, "")
}

// Some names the first few of a list, for a message.
func Some(names []string) string {
	const most = 10
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
	}
	return strings.Join(names, ", ")
}
