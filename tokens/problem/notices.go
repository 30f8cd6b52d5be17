package problem

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"
)

const (
	// NoticeFor is how long a problem that happened once stays in the report.
	NoticeFor  = time.Hour
	maxNotices = 100
)

// Notices keeps problems that happened once. It is safe for concurrent use.
type Notices struct {
	mu    sync.Mutex
	added map[Problem]time.Time
}

// Add keeps a problem for NoticeFor.
func (n *Notices) Add(problem Problem) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.added == nil {
		n.added = map[Problem]time.Time{}
	}
	if len(n.added) < maxNotices {
		n.added[problem] = time.Now()
	}
}

// List returns the problems that are still kept.
func (n *Notices) List() []Problem {
	n.mu.Lock()
	defer n.mu.Unlock()
	maps.DeleteFunc(n.added, func(_ Problem, at time.Time) bool { return time.Since(at) > NoticeFor })
	return slices.SortedFunc(maps.Keys(n.added), func(a, b Problem) int { return cmp.Compare(a.Message, b.Message) })
}
