//go:build soak

package chaos

import (
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"regkeep/integration/cluster"
)

const (
	lookEvery = time.Second
	// toldWithin is the promised 3 s, and what a reading takes with every request delayed.
	toldWithin = 3*time.Second + raceWindow
	// orphanGrace is the longest for a row that only the catalog has. Until it ends, the orphan is no trouble.
	orphanGrace = 5 * time.Second
)

// wrongRows has the rows in which the catalog differed at every look since some time, while status saw no trouble.
type wrongRows struct {
	since    map[finding]time.Time // without the detail
	lastLook time.Time
}

// watch looks at each node about once a second. It notes a broken promise if a row stays wrong for too long and
// status exits with 0 all the while, or if the twin does better.
func (w *world) watch() {
	for _, n := range w.nodes {
		if time.Since(n.wrong.lastLook) < lookEvery {
			continue
		}
		before := n.wrong
		n.wrong = wrongRows{since: map[finding]time.Time{}, lastLook: time.Now()}
		missedLooks := time.Since(before.lastLook) > 3*lookEvery
		if missedLooks {
			before.since = nil // The rows may have been right in between.
		}
		w.compareWithTwin(n, missedLooks)
		for _, f := range w.differences(n) {
			row := finding{promise: f.promise, key: f.key}
			since, seen := before.since[row]
			if !seen {
				since = time.Now()
			}
			n.wrong.since[row] = since
		}
		w.compareWithStatus(n)
	}
}

// differences is empty if the agent or the servers give no answer.
func (w *world) differences(n *node) []finding {
	agent, err := agentRows(n.Agent)
	if err != nil {
		return nil
	}
	catalog, err := catalogRows(w.Server(), n.Node)
	if err != nil {
		return nil
	}
	in := &inspection{world: w, n: n}
	in.catalogFollowsAgent(agent, catalog)
	return in.findings
}

func (w *world) compareWithStatus(n *node) {
	var status *cluster.Result
	for row, since := range n.wrong.since {
		lasted, limit := n.wrong.lastLook.Sub(since), toldWithin
		if lasted < lookEvery {
			continue
		}
		if status == nil {
			status = new(n.daemon.Run("status"))
		}
		if status.Code != 0 {
			w.tally[toldTrouble]++
			n.wrong.since = nil
			return
		}
		if row.promise == orphan {
			limit += orphanGrace
		}
		if lasted > limit {
			w.lasting = append(w.lasting, finding{untold, n.Node, row.key, fmt.Sprintf("%s since %s, and status said:\n%s", row.promise, clock(since), status.Stdout)})
			delete(n.wrong.since, row)
		}
	}
}

// waitFleet waits until `regkeep fleet` has every client in one of the states.
func (w *world) waitFleet(states ...string) {
	for deadline := time.Now().Add(2 * cluster.Patience); ; <-time.After(lookEvery) {
		result := w.StartRegkeep([]string{"CONSUL_HTTP_TOKEN=" + w.fleetReader.Secret},
			"fleet", "-consul-addr", w.Server().URL, "-fleet-prefix", fleetPrefix, "-node", w.nodes[0].Node, "-node", w.nodes[1].Node, "-json").Result()
		var report struct{ Nodes []struct{ State string } }
		if json.Unmarshal([]byte(result.Stdout), &report) == nil && len(report.Nodes) == len(w.nodes) &&
			!slices.ContainsFunc(report.Nodes, func(n struct{ State string }) bool { return !slices.Contains(states, n.State) }) {
			return
		}
		if time.Now().After(deadline) {
			w.t.Fatalf("the fleet is not %v: %s", states, result)
		}
	}
}
