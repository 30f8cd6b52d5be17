//go:build soak

package chaos

import (
	"encoding/json"
	"slices"
	"strconv"
	"strings"
	"time"

	"regkeep/integration/cluster"
)

// raceWindow is how old regkeep's last reading may be when its write arrives, with
// every request delayed. Consul has no compare-and-swap that would close it.
const raceWindow = 4 * time.Second

// Names in the tally.
const (
	replays     = "replays"
	deletes     = "deletes"
	reaped      = "services reaped on time"
	cleanEnds   = "rounds that a node ended with a clean status"
	toldTrouble = "looks at which the catalog was wrong, and status said so"
)

// audit checks the writes that regkeep has sent since the last one. A wrong write
// that was later corrected leaves no other trace.
func (w *world) audit() (findings []finding) {
	for _, n := range w.nodes {
		in := &inspection{world: w, n: n}
		writes := n.writes()
		for _, request := range writes[n.audited:] {
			in.auditReach(request)
			if key, ok := in.deleted(request); ok {
				w.tally[deletes]++
				in.auditDelete(key, request)
			} else if d, ok := in.replayed(request); ok {
				w.tally[replays]++
				in.auditReplay(d, request)
			}
		}
		n.audited = len(writes)
		findings = append(findings, in.findings...)
	}
	return findings
}

// deleted returns the row that a request removes, at the agent or in the catalog.
func (w *world) deleted(request cluster.Request) (key string, ok bool) {
	for _, kind := range []string{"service", "check"} {
		if id, ok := strings.CutPrefix(request.Path, "/v1/agent/"+kind+"/deregister/"); ok {
			return kind + "/" + id, true
		}
	}
	if request.Path != "/v1/catalog/deregister" {
		return "", false
	}
	var ids struct{ ServiceID, CheckID string }
	w.must(json.Unmarshal([]byte(request.Body), &ids))
	if ids.ServiceID != "" {
		return "service/" + ids.ServiceID, true
	}
	return "check/" + ids.CheckID, true
}

type replay struct {
	ID, Name string
	Meta     map[string]string
}

func (w *world) replayed(request cluster.Request) (r replay, ok bool) {
	if request.Path != "/v1/agent/service/register" {
		return r, false
	}
	w.must(json.Unmarshal([]byte(request.Body), &r))
	return r, r.Name != "regkeep-tombstone"
}

func (in *inspection) auditDelete(key string, request cluster.Request) {
	o := in.n.ownerOf(key)
	a, ofJob := in.jobs.allocationOf(key)
	l := in.workloadOf(key)
	switch {
	case l != nil && l.isOver() && l.over.Before(request.Time):
	case o != nil && o.wantedThroughout(key, request.Time.Add(-raceWindow), request.Time),
		ofJob && in.jobs.wantedAt(a, request.Time),
		key == "check/serfHealth":
		in.found(liveDeleted, key, "%s", describe(request))
	case o != nil && o.wantedThroughout(key, request.Time, request.Time):
		in.logf("%s came back just before %s", key, describe(request))
		in.tally["deletes that raced a registration"]++
	}
}

// wantedThroughout reports whether every desired state of that time has the row.
func (o *owner) wantedThroughout(key string, from, to time.Time) bool {
	for i, desired := range o.history {
		superseded := i+1 < len(o.history) && o.history[i+1].done.Before(from)
		if _, wanted := o.rows(desired)[key]; !wanted && !superseded && !desired.begun.After(to) {
			return false
		}
	}
	return true
}

// auditReplay reports the move of an entry whose own token lives.
func (in *inspection) auditReplay(r replay, request cluster.Request) {
	key := "service/" + r.ID
	if a, ok := in.jobs.allocationOf(key); ok && in.jobs.named(a.JobID).identity && in.jobs.wantedAt(a, request.Time) {
		in.found(taken, key, "it has a workload identity: %s", describe(request))
	}
	if l := in.workloadOf(key); l != nil && (l.revoked || request.Time.Before(l.expires.Add(-raceWindow))) && tokenOf(request).Secret != l.token.Secret {
		in.found(taken, key, "its token has not expired: %s", describe(request))
	}
	o := in.n.ownerOf(key)
	if o == nil || slices.Contains([]string{in.n.sink, in.n.teamSink, in.n.keyFile}, o.tokenFile) {
		return
	}
	i := slices.IndexFunc(o.history, func(desired desiredState) bool { return strconv.Itoa(desired.revision) == r.Meta["revision"] })
	if i < 0 {
		in.found(redefined, key, "its owner never said so: %s", describe(request))
		return
	}
	token := o.history[i].token
	revoked, ok := in.revoked[token.Secret]
	// A replay under the owner's own token is the race guard putting its write back.
	if tokenOf(request) != token && (!ok || revoked.After(request.Time)) {
		in.found(taken, key, "%s", describe(request))
	}
}

// repeatUnguardedWrites allows for the fifth promise's exception: a move that is in
// flight when regkeep is killed loses its race guard. An owner that wrote at that
// very time has to write again.
func (w *world) repeatUnguardedWrites() {
	for _, n := range w.nodes {
		unguarded := map[*owner]bool{}
		for _, request := range n.writes()[n.audited:] {
			r, ok := w.replayed(request)
			o := n.ownerOf("service/" + r.ID)
			// The other owners send the agent nothing, and one of them has no token left.
			if ok && o != nil && o.habit == churns && slices.ContainsFunc(n.kills, func(kill time.Time) bool { return o.raced(request.Time, kill) }) {
				unguarded[o] = true
			}
		}
		for o := range unguarded {
			w.logf("regkeep on %s was killed while it raced the owner of %s, who writes again", n.Node, o.id)
			w.tally["races cut short by a kill"]++
			w.must(o.repeat(o.last()))
		}
	}
}

// raced reports whether the owner wrote between the reading for a replay and a
// kill that followed it closely.
func (o *owner) raced(replay, kill time.Time) bool {
	const lag = 250 * time.Millisecond // between a request and its record
	return kill.After(replay.Add(-lag)) && kill.Before(replay.Add(raceWindow/2)) &&
		slices.ContainsFunc(o.history, func(desired desiredState) bool {
			return desired.done.After(replay.Add(-lag)) && desired.begun.Before(kill.Add(lag))
		})
}
