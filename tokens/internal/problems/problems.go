// Package problems keeps track of which jobs are failing. It logs nothing:
// whoever shows the problems does that.
package problems

import (
	"slices"
	"strings"

	"regkeep/tokens/problem"
)

// Set holds at most one problem for each job. The zero value is empty. It is not
// safe for concurrent use.
type Set struct {
	open []jobProblem // oldest first
}

type jobProblem struct {
	job     string
	problem problem.Problem
}

// Put adds the job's problem, or replaces it.
func (s *Set) Put(job string, code problem.Code, message string) {
	next := jobProblem{job, problem.Problem{Code: code, Message: message}}
	if i := slices.IndexFunc(s.open, func(p jobProblem) bool { return p.job == job }); i >= 0 {
		s.open[i] = next
	} else {
		s.open = append(s.open, next)
	}
}

// Clear removes the job's problem, if it has one.
func (s *Set) Clear(job string) {
	s.open = slices.DeleteFunc(s.open, func(p jobProblem) bool { return p.job == job })
}

// AppendTo adds the oldest problem of each code that the list lacks.
func (s *Set) AppendTo(list []problem.Problem) []problem.Problem {
	for _, open := range s.open {
		if !slices.ContainsFunc(list, func(p problem.Problem) bool { return p.Code == open.problem.Code }) {
			list = append(list, open.problem)
		}
	}
	return list
}

// OneLine makes someone else's text fit in a message. Scrub the text first.
func OneLine(text string) string {
	const limit = 400
	text = strings.Join(strings.FieldsFunc(text, func(r rune) bool { return r <= ' ' || r == 0x7f }), " ")
	if len(text) > limit {
		text = text[:limit] + "..."
	}
	return strings.ToValidUTF8(text, "")
}
