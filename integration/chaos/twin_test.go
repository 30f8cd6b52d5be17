//go:build soak

package chaos

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"regkeep/integration/cluster"
)

const (
	// servedWithin is the promised 3 s, and two turns of a check: the agents probe at different moments,
	// and a move can put a probe off.
	servedWithin = 5 * time.Second
	compared     = "looks at a service that was served on a node and on its twin"
)

// twin is an agent without regkeep, whose tokens last. It gets each request of a node's owners,
// and each fault that strikes that node's agent.
type twin struct {
	*cluster.Agent
	tokenFile string
	// upsets counts what makes the agents or the servers forget a check's status.
	upsets   int
	services map[*owner]*comparison
}

// comparison is what the looks so far have shown of one service on the node.
type comparison struct {
	// cause changes with whatever could rightly take the service out, and has been the same since causeSince.
	cause      [3]int64
	causeSince time.Time
	// settled says that the service was served when that cause had long taken effect.
	settled  bool
	outSince time.Time
}

func (w *world) newTwin(agent *cluster.Agent) *twin {
	token := w.Mint(cluster.RegistrationPolicy(agent.Node))
	return &twin{Agent: agent, tokenFile: w.WriteFile(agent.Node+"/token", token.Secret), services: map[*owner]*comparison{}}
}

// agents returns the node's own and its twin.
func (n *node) agents() []*cluster.Agent { return []*cluster.Agent{n.Agent, n.twin.Agent} }

// serves reports whether the rows would send traffic to a service.
func (r rows) serves(id string) bool {
	for _, check := range r {
		if check.ServiceID == id && check.Status != passing {
			return false
		}
	}
	_, listed := r["service/"+id]
	return listed
}

// compareWithTwin notes a broken promise if a service stays out on the node while it is healthy and served on the twin.
//
// A service that has changed is excused while no fresh token or server can be had. One that was served and has not
// changed is never excused: no failure of regkeep or of Vault may take it out.
func (w *world) compareWithTwin(n *node, missedLooks bool) {
	start := time.Now()
	ours, oursErr := catalogRows(w.Server(), n.Node)
	theirs, theirsErr := catalogRows(w.Server(), n.twin.Node)
	healthy, healthyErr := agentRows(n.twin.Agent)
	missedLooks = missedLooks || time.Since(start) > lookEvery
	for _, o := range n.owners {
		c := n.twin.compare(o)
		if errors.Join(oursErr, theirsErr, healthyErr) != nil || o.check == muted || o.isBusy() {
			c.outSince = time.Time{}
			continue
		}
		servedOnTwin := theirs.serves(o.id) && healthy.serves(o.id)
		if servedOnTwin && ours.serves(o.id) {
			c.settled = c.settled || time.Since(c.causeSince) > servedWithin
			w.tally[compared]++
		}
		switch {
		case !servedOnTwin || ours.serves(o.id) || !c.settled && w.isHindered(o):
			c.outSince = time.Time{}
		case c.outSince.IsZero() || missedLooks:
			c.outSince = time.Now()
		default:
			w.noteOut(n, o, c)
		}
	}
}

func (w *world) noteOut(n *node, o *owner, c *comparison) {
	lasted := time.Since(c.outSince)
	w.longestOut = max(w.longestOut, lasted)
	if lasted > servedWithin/2 {
		w.logf("%s on %s has been out since %s", o.id, n.Node, clock(c.outSince))
	}
	if lasted > servedWithin {
		detail := fmt.Sprintf("since %s; it had been served and had not changed: %t", clock(c.outSince), c.settled)
		w.lasting = append(w.lasting, finding{worseOff, n.Node, "service/" + o.id, detail})
		c.outSince = time.Time{}
	}
}

// compare returns a service's comparison, which starts anew if there is a new cause.
func (t *twin) compare(o *owner) *comparison {
	cause := [3]int64{int64(t.upsets), o.steps.Load()}
	if o.aliasOf != nil {
		cause[2] = o.aliasOf.steps.Load()
	}
	if c := t.services[o]; c == nil || c.cause != cause {
		t.services[o] = &comparison{cause: cause, causeSince: time.Now()}
	}
	return t.services[o]
}

func (o *owner) isBusy() bool { return o.steps.Load()%2 == 1 }

// isHindered reports whether the first promise's exception holds for an owner's service.
func (w *world) isHindered(o *owner) bool {
	isUnusable := func(sink string) bool {
		return w.Server().As(w.ReadToken(sink).Secret).Do(http.MethodGet, "/v1/acl/token/self", nil, nil) != nil
	}
	switch {
	case w.hindrances > 0 || isUnusable(o.node.sink):
		return true
	case o.tokenFile == o.node.teamSink:
		return isUnusable(o.node.teamSink)
	}
	// A service's own token is in no sink. If it is revoked as it is minted, it looks like one that the
	// servers do not have yet, and regkeep waits for it until its lease ends.
	return slices.Contains(soloServices[:], o.role) && time.Since(o.node.leasesRevoked) < lease
}
