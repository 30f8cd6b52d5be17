package tokens

import (
	"slices"
	"time"

	"github.com/hashicorp/go-hclog"
)

const logAgainAfter = 10 * time.Minute

// troubles tracks which jobs are failing. It logs a failure once, then rarely,
// and logs the recovery. It belongs to one goroutine at a time.
type troubles struct {
	log  hclog.Logger
	open []trouble // oldest first
}

type trouble struct {
	Problem
	job           string
	since, logged time.Time
}

func (t *troubles) find(job string) int {
	return slices.IndexFunc(t.open, func(o trouble) bool { return o.job == job })
}

func (t *troubles) set(job, code, message string) {
	now := time.Now()
	i := t.find(job)
	if i < 0 {
		i, t.open = len(t.open), append(t.open, trouble{job: job, since: now})
	}
	o := &t.open[i]
	if o.Code != code || now.Sub(o.logged) >= logAgainAfter {
		o.logged = now
		t.log.Warn("token problem", "code", code, "job", job, "problem", message)
	}
	o.Problem = Problem{code, message}
}

func (t *troubles) clear(job string) {
	if i := t.find(job); i >= 0 {
		o := t.open[i]
		t.log.Info("token problem is over", "code", o.Code, "job", job, "lasted", time.Since(o.since).Round(time.Millisecond).String())
		t.open = slices.Delete(t.open, i, i+1)
	}
}

// appendTo adds the oldest problem of each code that the list lacks.
func (t *troubles) appendTo(list []Problem) []Problem {
	for _, o := range t.open {
		if !slices.ContainsFunc(list, func(p Problem) bool { return p.Code == o.Code }) {
			list = append(list, o.Problem)
		}
	}
	return list
}

func orQuiet(log hclog.Logger) hclog.Logger {
	if log == nil {
		return hclog.NewNullLogger()
	}
	return log
}
