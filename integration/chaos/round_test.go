//go:build soak

package chaos

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"time"

	"regkeep/integration/cluster"
)

const (
	faultsFor    = 20 * time.Second
	longestFault = 14 * time.Second
	// mendWithin is well above a dead allocation's default grace of 30 s, and below the
	// minute after which an agent's full sync would hide a failure.
	mendWithin = 50 * time.Second
)

type event struct {
	at   time.Duration
	name string
	do   func()
}

// round runs the owners and the faults for a while, and returns the promises broken.
func (w *world) round(faults []fault) []finding {
	w.rounds++
	w.replaceDoomed()
	w.startWorkload()
	w.runFaults(w.schedule(faults), slices.ContainsFunc(faults, func(f fault) bool { return f.upsetsConsul }))
	w.waitForServersAndTokens()
	if hasFault(faults, restore) {
		w.repeatWhatIsOutOfScope()
	}
	w.hindrances = 0
	if w.jobs.Options.ConsulToken != w.jobs.token.Secret {
		w.jobs.Restart(w.jobs.token.Secret)
	}
	w.repeatUnguardedWrites()
	w.tendWorkloads()

	findings := w.waitMended()
	cluster.Eventually(w.t, "Nomad has done its part", w.jobs.settled)
	if len(findings) == 0 {
		findings = w.waitMended()
	}
	if now := w.readOutsideNode(); now != w.outside {
		findings = append(findings, finding{bothered, w.Agent.Node, "node/" + outsideNode, fmt.Sprintf("it was %s, and is %s", w.outside, now)})
	}
	findings = slices.Concat(findings, w.lasting, w.audit())
	if len(findings) == 0 {
		w.requireStreams()
		w.followRunbook()
	}
	// The summary may have to wait a minute for its turn, so this is not done in every round.
	if len(findings) == 0 && w.rounds%5 == 0 {
		w.waitFleet("ok", "problem")
	}
	return findings
}

func (w *world) schedule(faults []fault) []event {
	anyTime := func() time.Duration { return between(w.random, 0, faultsFor) }
	flipped := w.random.IntN(jobsAtOnce)
	events := []event{
		{anyTime(), "flip a job's health", func() { w.jobs.flip(flipped) }},
		{faultsFor, "pause the owners", func() {}},
	}
	// Nomad would never make up for a service's token that a restore takes away.
	if !hasFault(faults, restore) {
		events = append(events, event{anyTime(), "replace a job", w.jobs.replace})
	}
	for _, n := range w.nodes {
		events = append(events, event{anyTime(), "plant an orphan on " + n.Node, func() { w.plantOrphan(n) }})
	}
	for _, f := range faults {
		n := cmp.Or(f.on, w.nodes[w.random.IntN(len(w.nodes))])
		at := between(w.random, 0, faultsFor*2/3)
		until := min(at+between(w.random, time.Second, longestFault), faultsFor)
		begin, end := f.prepare(w, n)
		begin, end = w.countHindrance(f, begin, end)
		events = append(events, event{at, fmt.Sprintf("begin: %s (%s)", f.name, n.Node), begin})
		if end != nil {
			events = append(events, event{until, "end: " + f.name, end})
		}
		w.tally[f.name]++
	}
	slices.SortStableFunc(events, func(a, b event) int { return cmp.Compare(a.at, b.at) })
	return events
}

// countHindrance has a fault's steps keep the count. Nobody knows when Consul has got over an upset,
// so that counts until the round has waited for the servers.
func (w *world) countHindrance(f fault, begin, end func()) (countedBegin, countedEnd func()) {
	if !f.hinders && !f.upsetsConsul {
		return begin, end
	}
	countedBegin = func() { w.hindrances++; begin() }
	if f.upsetsConsul || end == nil {
		return countedBegin, end
	}
	return countedBegin, func() { end(); w.hindrances-- }
}

// plantOrphan leaves what a blocked deregistration would, on any Consul version.
func (w *world) plantOrphan(n *node) {
	id := fmt.Sprintf("planted-%d", w.rounds)
	cluster.Eventually(w.t, "an orphan is planted", func() error {
		return w.Server().Do(http.MethodPut, "/v1/catalog/register", object{
			"Node": n.Node, "SkipNodeUpdate": true, "Service": object{"ID": id, "Service": "planted"},
			"Check": object{"CheckID": id + "-check", "Name": "planted", "ServiceID": id, "Status": passing},
		}, nil)
	})
}

// runFaults returns when the faults are over and the agent has accepted every owner's last request.
func (w *world) runFaults(events []event, upsetsConsul bool) {
	ctx, pause := context.WithCancel(w.t.Context())
	var owners sync.WaitGroup
	defer owners.Wait()
	defer pause()
	for _, n := range w.nodes {
		token := n.ownerOf("service/" + bystander).last().token
		owners.Go(func() {
			if longest := n.heartbeat(ctx, token); longest > stalled && !upsetsConsul {
				w.t.Errorf("%s: a heartbeat on %s took %s", bothered, n.Node, longest)
			}
		})
		for _, o := range n.owners {
			random := rand.New(rand.NewPCG(w.random.Uint64(), 0))
			owners.Go(func() {
				if err := o.churn(ctx, random); err != nil {
					w.t.Error(err)
				}
			})
		}
	}
	start := time.Now()
	for _, e := range events {
		for due := start.Add(e.at); time.Now().Before(due); <-time.After(min(time.Until(due), lookEvery/4)) {
			w.watch()
		}
		w.logf("round %d: %s", w.rounds, e.name)
		e.do()
	}
}

// waitForServersAndTokens waits out the first promise's exception.
func (w *world) waitForServersAndTokens() {
	w.WaitForLeader()
	for _, n := range w.nodes {
		for _, agent := range n.agents() {
			if n.awaitsSync {
				agent.WaitSynced()
			}
			agent.WaitCheck("serfHealth", passing)
		}
		n.awaitsSync = false
		cluster.Eventually(w.t, "the sink on "+n.Node+" has a token that works", func() error {
			if !n.daemon.Running() {
				w.t.Fatalf("regkeep on %s has ended by itself", n.Node)
			}
			client := n.As(w.ReadToken(n.sink).Secret)
			return errors.Join(client.Do(http.MethodGet, "/v1/acl/token/self", nil, nil), client.Do(http.MethodGet, "/v1/agent/self", nil, nil))
		})
	}
}

// waitMended returns nothing as soon as all is as it should be, else what stayed wrong.
func (w *world) waitMended() []finding {
	var last []finding
	for start := time.Now(); ; <-time.After(500 * time.Millisecond) {
		took := time.Since(start)
		w.watch()
		findings := w.check()
		if len(findings) == 0 {
			w.slowest = max(w.slowest, took)
			if took > 2*time.Second {
				w.logf("round %d: all is well after %s; last to pass: %s", w.rounds, took.Round(100*time.Millisecond), last[0])
			}
			return nil
		}
		last = findings
		if took > mendWithin {
			return findings
		}
	}
}

// require ends the run on any finding, and lists the recent writes to each entry concerned.
func (w *world) require(findings []finding) {
	w.t.Helper()
	for _, f := range findings {
		w.t.Errorf("%s\n%s", f, w.recentWrites(f))
	}
	if w.t.Failed() {
		for _, n := range w.nodes {
			w.logf("regkeep status on %s: %s", n.Node, n.daemon.Run("status"))
		}
		w.t.FailNow()
	}
}

// summarise also fails a run in which so little happened that it proves nothing.
func (w *world) summarise() {
	for _, n := range w.nodes {
		w.tally["kills"] += len(n.kills)
		w.tally["revocations by regkeep"] += len(n.vault.Requests("/v1/sys/leases/revoke"))
		for _, o := range n.owners {
			w.tally["owners' changes"] += len(o.history) - 1
		}
	}
	w.tally["allocations"] = len(w.jobs.allocations)
	for _, name := range []string{replays, deletes, reaped, cleanEnds, toldTrouble, streamsSeen, compared, extensions, "revocations by regkeep"} {
		if w.tally[name] == 0 {
			w.t.Errorf("the run saw no %s", name)
		}
	}
	w.logf("Consul %s, Nomad %s: %d rounds, the slowest mended in %s", w.Version, w.jobs.Version, w.rounds, w.slowest.Round(100*time.Millisecond))
	w.logf("a service was out for at most %s while it was served on the twin", w.longestOut.Round(100*time.Millisecond))
	for _, name := range slices.Sorted(maps.Keys(w.tally)) {
		w.t.Logf("%6d %s", w.tally[name], name)
	}
}
