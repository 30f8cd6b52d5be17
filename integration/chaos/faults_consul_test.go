//go:build soak

package chaos

import (
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"regkeep/integration/cluster"
)

func restartAgent(w *world, n *node) (begin, end func()) {
	stop := func() {
		n.twin.upsets++
		for _, agent := range n.agents() {
			agent.Stop()
		}
	}
	return stop, func() {
		for _, agent := range n.agents() {
			// Consul would load a half-written file as a second check of that ID, and then delete the first one's file.
			leftovers, _ := filepath.Glob(filepath.Join(agent.DataDir, "checks", "*.tmp")) // The pattern is well formed.
			for _, path := range leftovers {
				w.must(os.Remove(path))
				w.tally["half-written files of a killed agent"]++
			}
			agent.Start()
		}
		n.twin.upsets++
		n.awaitsSync = true
		n.doomed.counted = time.Now()
	}
}

func reloadAgent(w *world, n *node) (begin, end func()) {
	reload := func() {
		n.reloading.Lock()
		defer n.reloading.Unlock()
		for _, agent := range n.agents() {
			// Another fault may have taken the agent, or the leader that checks the token.
			if err := agent.Do(http.MethodPut, "/v1/agent/reload", nil, nil); err != nil {
				w.logf("no reload: %v", err)
			}
		}
		n.doomed.counted = time.Now()
	}
	return reload, reload
}

func (w *world) leader() *cluster.Agent {
	var address string
	w.Server().Get("/v1/status/leader", &address)
	i := slices.IndexFunc(w.Servers, func(s *cluster.Agent) bool { return strings.HasPrefix(address, s.Host+":") })
	if i < 0 {
		w.t.Fatalf("the leader %q is none of the servers", address)
	}
	return w.Servers[i]
}

func killLeader(w *world, _ *node) (begin, end func()) {
	leader := w.leader()
	return leader.Stop, leader.Start
}

// suspendLeader has it give no answer and refuse nothing. Other steps would wait for it, so the fault ends within its own.
func suspendLeader(w *world, _ *node) (begin, end func()) {
	leader, lasts := w.leader(), between(w.random, 2*time.Second, 8*time.Second)
	return func() {
		leader.Signal(syscall.SIGSTOP)
		<-time.After(lasts)
		leader.Signal(syscall.SIGCONT)
	}, nil
}

func cutOffLeader(w *world, _ *node) (begin, end func()) {
	return w.partition([]*cluster.Agent{w.leader()})
}

// cutOffNode leaves a node with a server that has no leader, and whose stale answers grow old.
func cutOffNode(w *world, n *node) (begin, end func()) {
	return w.partition(append(n.agents(), w.Servers[w.random.IntN(len(w.Servers))]))
}

func loseQuorum(w *world, _ *node) (begin, end func()) {
	return w.partition(w.Servers[:1], w.Servers[1:2])
}

// partition cuts each side off from all else. A timer heals it too, since other steps may wait for a leader.
func (w *world) partition(sides ...[]*cluster.Agent) (begin, end func()) {
	var heals []func()
	begin = func() {
		for _, side := range sides {
			heal := w.Partition(side...)
			time.AfterFunc(longestFault, heal)
			heals = append(heals, heal)
		}
	}
	return begin, func() {
		for _, heal := range heals {
			heal()
		}
	}
}
