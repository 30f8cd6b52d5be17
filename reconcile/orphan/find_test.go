package orphan

import (
	"flag"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

var worlds = flag.Uint64("worlds", 2000, "seeds that the planner's property tests try")

// deletes runs the planner through a whole grace, and returns the kinds by lower-case ID.
//
// It leaves out -max-deletes: a lagging catalog or a failed lookup can bring the count under the limit.
func (w *world) deletes(v view) map[string]Kind { return w.deletesUpTo(math.MaxInt, v) }

func (w *world) deletesUpTo(limit int, v view) map[string]Kind {
	var l tracker
	due := map[string]Kind{}
	for reading := range readings {
		s := w.observe(v, reading)
		evidence, _ := Find(s, w.rules, nil)
		evidence, _ = withhold(s, w.rules, evidence, v.sight())
		l.note(s, evidence)
		orphans := toOrphans(s, evidence, &l, w.rules)
		capDeletes(orphans, limit)
		for _, o := range planned(orphans) {
			due[strings.ToLower(o.ServiceID+o.CheckID)] = o.Kind
		}
	}
	return due
}

func someHidings(r *rand.Rand) (v view) {
	for i := range hidings {
		if oneIn(r, 8) {
			v |= 1 << i
		}
	}
	return v
}

func TestPlannerNeverDeletesWhatHasALiveOwner(t *testing.T) {
	t.Parallel()
	kinds := map[Kind]uint64{}
	for seed := range *worlds {
		r := rand.New(rand.NewPCG(seed, 1))
		w := newWorld(r)
		for _, v := range []view{0, someHidings(r), someHidings(r) | noDataDir} {
			for id, kind := range w.deletes(v) {
				kinds[kind]++
				i := slices.IndexFunc(w.things, func(t *thing) bool { return t.id == id })
				if i < 0 || w.mustStay(w.things[i]) {
					t.Fatalf("seed %d, view %#b: %s is deleted as %s", seed, v, id, kind)
				}
			}
		}
	}
	for _, kind := range []Kind{CatalogOnly, DeadAlloc, ParentlessSidecar} {
		if kinds[kind] < *worlds/20 {
			t.Errorf("only %d deletes of kind %s were generated", kinds[kind], kind)
		}
	}
}

func TestPlannerFindsEveryOrphanInPlainSight(t *testing.T) {
	t.Parallel()
	for seed := range *worlds {
		w := newWorld(rand.New(rand.NewPCG(seed, 2)))
		due := w.deletes(0)
		for _, thing := range w.things {
			// A check goes with its service, and a second Nomad makes ours unreliable.
			exempt := thing.check && thing.parent != nil && !thing.parent.held || thing.held && w.rival
			if thing.inCatalog && !w.mustStay(thing) && !exempt && due[thing.id] == "" {
				t.Fatalf("seed %d: %+v is left", seed, *thing)
			}
		}
	}
}

func TestHidingInformationNeverAddsADelete(t *testing.T) {
	t.Parallel()
	var fewer uint64
	for seed := range *worlds {
		r := rand.New(rand.NewPCG(seed, 3))
		w, v := newWorld(r), someHidings(r)
		more := v | someHidings(r) | 1<<r.IntN(hidings)
		before, after := w.deletes(v), w.deletes(more)
		for id, kind := range after {
			if before[id] == "" {
				t.Fatalf("seed %d: %s is deleted as %s in view %#b, but not in %#b", seed, id, kind, more, v)
			}
		}
		if len(after) > 0 && len(after) < len(before) {
			fewer++
		}
	}
	if fewer < *worlds/20 {
		t.Errorf("hiding took some deletes and left others in only %d worlds", fewer)
	}
}

func TestHidingServicesFromTheTokenNeverGetsADeletePastTheCap(t *testing.T) {
	t.Parallel()
	var capped uint64
	for seed := range *worlds {
		r := rand.New(rand.NewPCG(seed, 4))
		w, place := newWorld(r), pick(r, 0, remote)
		whole := w.deletesUpTo(1, place)
		for id := range w.deletesUpTo(1, place|pick(r, deniesWeb, deniesProxy)) {
			if whole[id] == "" {
				t.Fatalf("seed %d: %s is deleted only when others are hidden", seed, id)
			}
		}
		if len(whole) < len(w.deletes(place)) {
			capped++
		}
	}
	if capped < *worlds/100 {
		t.Errorf("the cap held deletes back in only %d worlds", capped)
	}
}

func TestCapHoldsBackEveryAbsenceOrNone(t *testing.T) {
	t.Parallel()
	for limit, want := range map[int][]Result{
		3: {Planned, Planned, Waiting, Planned},
		2: {Capped, Capped, Waiting, Planned}, // one that is still in its grace counts
		0: {Capped, Capped, Waiting, Planned},
	} {
		orphans := []*Orphan{
			{Result: Planned, onAbsence: true}, {Result: Planned, onAbsence: true},
			{Result: Waiting, onAbsence: true}, {Result: Planned},
		}
		reason := capDeletes(orphans, limit)
		var got []Result
		for _, o := range orphans {
			got = append(got, o.Result)
		}
		if !slices.Equal(got, want) || (reason != "") != (want[0] == Capped) {
			t.Errorf("limit %d: got %v and %q, want %v", limit, got, reason, want)
		}
	}
}
