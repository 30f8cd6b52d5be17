package problem

import "slices"

// OfJobs holds at most one problem for each job. The zero value is empty. It is not safe for concurrent use.
type OfJobs struct {
	open []jobProblem // oldest first
}

type jobProblem struct {
	job string
	Problem
}

// Put adds the job's problem, or replaces it.
func (s *OfJobs) Put(job string, code Code, message string) {
	next := jobProblem{job, Problem{Code: code, Message: message}}
	if i := slices.IndexFunc(s.open, func(p jobProblem) bool { return p.job == job }); i >= 0 {
		s.open[i] = next
	} else {
		s.open = append(s.open, next)
	}
}

// Clear removes the job's problem, if it has one.
func (s *OfJobs) Clear(job string) {
	s.open = slices.DeleteFunc(s.open, func(p jobProblem) bool { return p.job == job })
}

// AppendTo adds the oldest problem of each code that the list lacks, as that of the role.
func (s *OfJobs) AppendTo(list []Problem, role string) []Problem {
	for _, open := range s.open {
		if !open.Code.In(list) {
			list = append(list, open.Of(role))
		}
	}
	return list
}
