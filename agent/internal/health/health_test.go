package health

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"regkeep/tokens/problem"

	"github.com/hashicorp/go-hclog"
)

func TestAProblemIsLoggedWhenItStartsThenRarelyAndWhenItEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log strings.Builder
		problems, complete := []problem.Problem{{Code: "a", Message: "first"}, {Code: "a", Message: "second"}}, true
		set := New(hclog.New(&hclog.LoggerOptions{Output: &log}),
			Source{Read: func() ([]problem.Problem, bool) { return problems, complete }},
			Source{LogOnly: true, Read: func() ([]problem.Problem, bool) { return []problem.Problem{{Code: "b"}}, true }})
		want := func(listed, logged, resolved int) {
			t.Helper()
			if got := set.Check(); len(got) != listed || strings.Count(log.String(), "problem: code=a") != logged || strings.Count(log.String(), "resolved") != resolved {
				t.Errorf("got %v and the log\n%s", got, &log)
			}
		}
		want(2, 1, 0)
		time.Sleep(remindEvery - time.Second)
		want(2, 1, 0)
		time.Sleep(time.Second)
		want(2, 2, 0)
		problems, complete = nil, false
		want(0, 2, 0)
		complete = true
		want(0, 2, 1)
	})
}

func TestAProblemThatOnlyLeavesTheListIsNotResolved(t *testing.T) {
	var log strings.Builder
	listed, goesOn := []problem.Problem{{Code: "a", Role: "apps/web"}}, true
	set := New(hclog.New(&hclog.LoggerOptions{Output: &log}), Source{
		Read: func() ([]problem.Problem, bool) { return listed, true },
		Has:  func(code problem.Code, role string) bool { return goesOn && code == "a" && role == "apps/web" },
	})
	set.Check()
	listed = nil
	for _, resolved := range []int{0, 1} {
		set.Check()
		if strings.Count(log.String(), "resolved") != resolved {
			t.Errorf("want %d resolved in the log\n%s", resolved, &log)
		}
		goesOn = false
	}
}
