// Package health is the daemon's one set of problems. It gathers them from all parts,
// and logs each kind when it starts, then rarely, and when it ends.
package health

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"regkeep/registry"
	"regkeep/tokens/problem"
)

// remindEvery is how often a problem that lasts is logged again.
const remindEvery = 15 * time.Minute

// Source is one part of the daemon that can have problems.
type Source struct {
	// Read returns the present problems. With complete false there may be more, so
	// those that are missing do not count as ended.
	Read func() (problems []problem.Problem, complete bool)
	// Has, if set, reports whether a problem goes on that Read no longer has room for.
	Has func(code problem.Code, role string) bool
	// LogOnly keeps them out of the list, for problems that status shows in another way.
	LogOnly bool
}

// Set is safe for concurrent use.
type Set struct {
	logger  hclog.Logger
	sources []Source

	mu     sync.Mutex
	logged []map[kind]time.Time // for each source, when each present kind was last logged
}

type kind struct {
	code problem.Code
	role string
}

func kindOf(p problem.Problem) kind { return kind{p.Code, p.Role} }

// withNames puts the token's name in the message of each problem that is a named token's.
// Those of the two that every node has say so by themselves.
func withNames(problems []problem.Problem) []problem.Problem {
	problems = slices.Clone(problems)
	for i, p := range problems {
		if p.Role != "" && p.Role != registry.RegistrationRole && p.Role != registry.CleanupRole {
			problems[i].Message = fmt.Sprintf("token %q: %s", p.Role, p.Message)
		}
	}
	return problems
}

// New returns the set of the sources' problems.
func New(logger hclog.Logger, sources ...Source) *Set {
	s := &Set{logger: logger, sources: sources}
	for range sources {
		s.logged = append(s.logged, map[kind]time.Time{})
	}
	return s
}

// Check reads every source, logs what has changed, and returns the problems.
func (s *Set) Check() []problem.Problem {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := []problem.Problem{}
	for i, source := range s.sources {
		problems, complete := source.Read()
		problems = withNames(problems)
		s.log(s.logged[i], problems, func(k kind) bool { return !complete || source.Has != nil && source.Has(k.code, k.role) })
		if !source.LogOnly {
			all = append(all, problems...)
		}
	}
	return all
}

func (s *Set) log(logged map[kind]time.Time, problems []problem.Problem, mayGoOn func(kind) bool) {
	present := map[kind]bool{}
	for _, p := range problems {
		present[kindOf(p)] = true
		if last, known := logged[kindOf(p)]; !known || time.Since(last) >= remindEvery {
			logged[kindOf(p)] = time.Now()
			s.logger.Warn("problem", "code", p.Code, "detail", p.Message)
		}
	}
	for k := range logged {
		if !present[k] && !mayGoOn(k) {
			delete(logged, k)
			s.logger.Info("problem resolved", "code", k.code, "role", k.role)
		}
	}
}

// Codes lists the codes of some problems, each once, in order.
func Codes(problems []problem.Problem) []string {
	var codes []string
	for _, p := range problems {
		codes = append(codes, string(p.Code))
	}
	slices.Sort(codes)
	return slices.Compact(codes)
}
