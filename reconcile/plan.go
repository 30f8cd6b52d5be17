package reconcile

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"regkeep/registry"
	"regkeep/tokens/secret"
)

// step is a planned task with its reason.
type step struct {
	task
	reason      string
	unit        *registry.Unit        // to move or restore
	stored      *registry.Unit        // the files that a move was planned from
	fought      bool                  // no token or outage explains the need for it
	keys        []registry.Key        // to repair
	declaration *registry.Declaration // to register
}

// plan is what a snapshot calls for, and what it shows.
type plan struct {
	declares, restores, moves, repairs, burials []step
	deletes                                     []*Orphan

	entries  []EntryStatus
	orphans  []*Orphan
	problems []Problem
	onToken  map[secret.Fingerprint]int
	waiting  map[secret.Fingerprint]int
	// needed has every task that is called for, now or after a wait.
	needed map[task]bool
	busy   bool
	next   time.Time
}

type planner struct {
	*snapshot
	*plan
	// parts has what the planning of units found out about each stored entry.
	parts map[registry.Key]part
	// ours has the declared entries and their parts.
	ours map[registry.Key]bool
}

// makePlan is pure.
func makePlan(s *snapshot) *plan {
	pl := &planner{
		snapshot: s,
		plan:     &plan{onToken: map[secret.Fingerprint]int{}, waiting: map[secret.Fingerprint]int{}, needed: map[task]bool{}},
		parts:    make(map[registry.Key]part, len(s.local.files)),
		ours:     map[registry.Key]bool{},
	}
	pl.planDeclared()
	pl.planRestores()
	pl.planMoves()
	pl.planEntries()
	pl.planHidden()
	pl.planUnexplained()
	pl.planReads()
	pl.planHeartbeats()
	pl.planFights()
	if s.catalog != nil {
		pl.planNode()
		pl.planDeletes()
		pl.planTombstones()
	}
	return pl.plan
}

func (pl *planner) problem(code, format string, args ...any) {
	pl.problems = append(pl.problems, Problem{code, fmt.Sprintf(format, args...)})
}

// reached reports whether a time has come, and else asks for a pass then.
func (pl *planner) reached(t time.Time) bool {
	if !pl.now.Before(t) {
		return true
	}
	if pl.next.IsZero() || t.Before(pl.next) {
		pl.next = t
	}
	return false
}

// attempt notes that a task is needed, and reports whether it may be tried now.
func (pl *planner) attempt(t task) bool {
	pl.needed[t] = true
	return pl.reached(pl.setbacks[t].until)
}

// fingerprint saves hashing one token for each entry.
func (s *snapshot) fingerprint(token secret.Token) secret.Fingerprint {
	fingerprint, ok := s.fingerprints[token]
	if !ok {
		fingerprint = token.Fingerprint()
		s.fingerprints[token] = fingerprint
	}
	return fingerprint
}

func (pl *planner) planDeletes() {
	for _, gap := range pl.gaps {
		if gap.Failure {
			pl.problem(codeOrphan, "%s could not be checked (%d in all): %s", gap.Examples[0], gap.Count, gap.Reason)
		}
	}
	if pl.nomad != nil && pl.nomad.NodeErr != nil {
		pl.problem(codeNomad, "%v; no allocation counts as gone until Nomad answers", pl.nomad.NodeErr)
	}
	pl.orphans = planOrphans(&pl.scene, pl.claims, pl.ledger, pl.rules)
	if reason := capDeletes(pl.orphans, pl.rules.MaxDeletes); reason != "" {
		pl.problem(CodeCapped, "%s", reason)
	}
	waiting := map[registry.Key]bool{}
	for _, o := range pl.orphans {
		t := task{actDelete, o.key}
		switch {
		case o.Result == Waiting:
			waiting[o.key] = true
		case o.Result == CameBack:
			pl.problem(codeOrphan, "%s: %s", o.key, o.Detail)
		case o.Result != Planned || !pl.gc:
		case pl.attempt(t):
			pl.deletes = append(pl.deletes, o)
		case pl.setbacks[t].err != nil:
			o.Result, o.Detail = Failed, pl.setbacks[t].err.Error()
			pl.problem(codeOrphan, "%s could not be removed: %s", o.key, o.Detail)
		}
	}
	for _, c := range pl.claims {
		switch {
		case !waiting[c.key]:
		case c.departed:
			pl.reached(pl.now.Add(readingGap))
		default: // a long grace needs no more readings than a short one
			pl.reached(pl.now.Add(max(readEvery, pl.rules.grace(c.kind)/25)))
		}
	}
}

func (pl *planner) planTombstones() {
	if pl.current == nil || pl.unguarded || pl.local.files == nil || pl.local.unsettled {
		return
	}
	for _, key := range slices.SortedFunc(maps.Keys(pl.tombstones), registry.Key.Compare) {
		if inUse(pl.catalog, key, pl.tombstones[key].Checks) {
			continue
		}
		t := task{actTombstone, key}
		if pl.reached(pl.tombstones[key].Since.Add(pl.rules.grace(CatalogOnly))) && pl.attempt(t) {
			pl.burials = append(pl.burials, step{task: t, reason: "this Consul version retries a blocked deregistration for ever"})
		}
	}
	// A crash between the two halves of a clearing leaves the first behind.
	for _, u := range pl.units {
		t := task{actDeregister, u.Head.Key}
		if isTombstone(u) && pl.reached(u.Head.Written.Add(time.Second)) && pl.attempt(t) {
			pl.burials = append(pl.burials, step{task: t, reason: "left by an interrupted tombstone clearing"})
		}
	}
}

func isTombstone(u *registry.Unit) bool {
	return u.Head.Kind == registry.KindService && u.Head.Name == registry.TombstoneName
}
