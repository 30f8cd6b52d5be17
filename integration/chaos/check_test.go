//go:build soak

package chaos

import (
	"fmt"
	"maps"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"time"

	"regkeep/integration/cluster"
)

// broken is a way to break a promise.
type broken string

const (
	liveDeleted broken = "live entry deleted"
	overruled   broken = "owner overruled"
	redefined   broken = "definition changed"
	orphan      broken = "orphan"
	frozen      broken = "frozen check"
	drifted     broken = "catalog differs"
	stranded    broken = "entry on a dead token"
	taken       broken = "entry taken off a living token"
	misnamed    broken = "entry on a token of another name"
	unreaped    broken = "dead service not reaped"
	bothered    broken = "bystander bothered"
	untold      broken = "status said that all was well"
	worseOff    broken = "out, and served on the twin"
	lent        broken = "right lent to a revoked token"
	unextended  broken = "extension lost"
	unreadable  broken = "no answer"
)

type finding struct {
	promise   broken
	node, key string
	detail    string
}

func (f finding) String() string {
	return fmt.Sprintf("%s: %s on %s: %s", f.promise, f.key, f.node, f.detail)
}

// inspection gathers the findings on one node.
type inspection struct {
	*world
	n        *node
	findings []finding
}

func (in *inspection) found(promise broken, key, format string, args ...any) {
	in.findings = append(in.findings, finding{promise, in.n.Node, key, fmt.Sprintf(format, args...)})
}

// check compares the owners' desired states, the agents and the catalog. A move or a
// probe may be under way, so only a finding that lasts is a broken promise.
func (w *world) check() (findings []finding) {
	for _, n := range w.nodes {
		in := &inspection{world: w, n: n}
		in.state()
		findings = append(findings, in.findings...)
	}
	// Nothing is promised of a workload whose token was revoked, but that status says so.
	return slices.DeleteFunc(findings, func(f finding) bool {
		l := w.workloadOf(f.key)
		return l != nil && l.revoked && !l.isOver()
	})
}

func (in *inspection) state() {
	agent, err := agentRows(in.n.Agent)
	if err != nil {
		in.found(unreadable, "the agent", "%v", err)
		return
	}
	catalog, err := catalogRows(in.Server(), in.n.Node)
	if err != nil {
		in.found(unreadable, "the catalog", "%v", err)
		return
	}
	stored := in.n.Stored()
	if in.n.Agent == in.Agent {
		in.jobs.refresh(agent)
	}
	in.doomedIsReapedOnTime(agent)
	in.agentMatchesOwners(agent)
	in.filesAreAsDefined(stored)
	in.catalogFollowsAgent(agent, catalog)
	in.tokensLive(stored)
}

func (in *inspection) agentMatchesOwners(agent rows) {
	want := rows{}
	for _, o := range in.n.owners {
		maps.Copy(want, o.rows(o.last()))
	}
	for key, wanted := range want {
		if got, ok := agent[key]; !ok {
			in.found(liveDeleted, key, "the agent has lost it")
		} else if !reflect.DeepEqual(got, wanted) {
			in.found(overruled, key, "the agent has %v, its owner said %v", got, wanted)
		}
	}
	for key, held := range agent {
		if _, wanted := want["service/"+held.ServiceID]; wanted && isSidecarDefault(key, held) || in.n.doomed.has(key) {
			continue
		}
		if a, ok := in.jobs.allocationOf(key); ok {
			if a.ClientStatus == "complete" || a.ClientStatus == "failed" {
				in.found(orphan, key, "the agent has it, and its allocation is %s", a.ClientStatus)
			}
		} else if _, wanted := want[key]; !wanted {
			in.found(overruled, key, "the agent has it, and no owner wants it")
		}
	}
}

// isSidecarDefault recognises the two checks that a recent Consul adds to a nested
// sidecar by itself, whenever it restarts or reloads.
func isSidecarDefault(key string, check row) bool {
	prefix := "check/service:" + check.ServiceID
	return strings.HasSuffix(check.ServiceID, "-sidecar-proxy") && (key == prefix+":1" || key == prefix+":2")
}

func (in *inspection) filesAreAsDefined(stored map[string]cluster.StoredFile) {
	for _, o := range in.n.owners {
		if !o.last().registered {
			continue
		}
		for _, part := range o.parts(o.last().revision) {
			key := "service/" + part.ID
			if got := storedAs[service](in.world, stored[key], "Service"); !reflect.DeepEqual(got, part.service) {
				in.found(redefined, key, "its file has %v, its owner said %v", got, part.service)
			}
			key = "check/" + part.Check.CheckID
			got := storedAs[probe](in.world, stored[key], "ChkType")
			// Consul's prober adds these to a definition, which the agent stores again for a proxy.
			delete(got.Header, "Accept")
			delete(got.Header, "User-Agent")
			if !reflect.DeepEqual(got, part.Check.probe) {
				in.found(redefined, key, "its file has %v, its owner said %v", got, part.Check)
			}
		}
	}
}

func (in *inspection) catalogFollowsAgent(agent, catalog rows) {
	for key, held := range agent {
		switch listed, ok := catalog[key]; {
		case !ok:
			in.found(drifted, key, "it is missing from the catalog")
		case listed.Status != held.Status:
			in.found(frozen, key, "it is %s at the agent and %s in the catalog", held.Status, listed.Status)
		case !reflect.DeepEqual(listed, held):
			in.found(drifted, key, "the agent has %v, the catalog %v", held, listed)
		}
	}
	for key := range catalog {
		if _, ok := agent[key]; !ok {
			in.found(orphan, key, "only the catalog has it")
		}
	}
}

// tokensLive looks at the entries on regkeep's tokens. A foreign token's death is
// promised to be noticed only once it causes drift.
func (in *inspection) tokensLive(stored map[string]cluster.StoredFile) {
	type answer struct {
		listedToken
		err error
	}
	answers := map[cluster.Token]*answer{}
	for key, file := range stored {
		// A doomed service stays behind, since a move would restart its clock.
		_, foreign := in.revoked[file.Token.Secret]
		// The next round's end looks at a workload whose token has just expired.
		if foreign || in.workloadOf(key) != nil || strings.HasPrefix(key, "check/_service_maintenance:") || in.n.doomed.has(key) {
			continue
		}
		a := answers[file.Token]
		if a == nil {
			a = &answer{}
			a.err = in.Server().As(file.Token.Secret).Do(http.MethodGet, "/v1/acl/token/self", nil, &a.listedToken)
			answers[file.Token] = a
		}
		if isDead(a.err) {
			in.found(stranded, key, "its token is %s", file.Token.Fingerprint())
		}
		if o := in.n.ownerOf(key); o != nil && a.isRegkeeps() && !strings.Contains(a.Description, o.role) {
			in.lasting = append(in.lasting, finding{misnamed, in.n.Node, key, a.Description})
		}
	}
}

// recentWrites lists what the owner and regkeep have lately done to a finding's entry.
func (w *world) recentWrites(f finding) string {
	n := w.nodes[slices.IndexFunc(w.nodes, func(n *node) bool { return n.Node == f.node })]
	since := time.Now().Add(-faultsFor - 2*mendWithin)
	_, id, _ := strings.Cut(f.key, "/")
	var lines []string
	if o := n.ownerOf(f.key); o != nil {
		id = o.id
		for _, desired := range o.history[max(1, len(o.history)-6):] {
			lines = append(lines, desired.String())
		}
	}
	for _, request := range n.writes() {
		if request.Time.After(since) && strings.Contains(request.String(), id) {
			lines = append(lines, fmt.Sprintf("%.220s", describe(request)))
		}
	}
	slices.Sort(lines)
	return strings.Join(lines, "\n")
}

func (n *node) ownerOf(key string) *owner {
	if i := slices.IndexFunc(n.owners, func(o *owner) bool { return o.owns(key) }); i >= 0 {
		return n.owners[i]
	}
	return nil
}
