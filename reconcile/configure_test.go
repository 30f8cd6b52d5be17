package reconcile_test

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"regkeep/reconcile"
	"regkeep/reconcile/scope"
	"regkeep/tokens/problem"
)

// moreThanABatch is a number of writes that takes two steps.
const moreThanABatch = 70

func (r *rig) agentWrites(since time.Time) (count int) {
	for _, request := range r.sent(since, "/v1/agent/") {
		if request.Method == http.MethodPut {
			count++
		}
	}
	return count
}

// These prepare a node, and return what sets off the writes.

func rotation(r *rig) func() {
	r.register("token-0", numbered("web", moreThanABatch)...)
	return func() { r.rotate("token-1") }
}

func adoption(r *rig) func() {
	r.Mint("theirs")
	r.register("theirs", numbered("web", moreThanABatch)...)
	return func() {
		r.Revoke("theirs")
		r.put("owner", "/v1/agent/check/fail/service:web-000", "")
	}
}

func adoptionByRule(r *rig) func() {
	r.options.Rules.Adopt = scope.Globs{"*"}
	return adoption(r)
}

func adoptionByName(r *rig) func() {
	r.name.AdoptServices = scope.Globs{"*"}
	return adoption(r)
}

func removal(r *rig) func() {
	text := ""
	for _, id := range numbered("web", moreThanABatch) {
		text += fmt.Sprintf("service { name = %q }\n", id)
	}
	r.declare(map[string]string{"all.hcl": text})
	// At its first pace, a batch is not sized by the quick registrations.
	return func() {
		r.start()
		r.declare(map[string]string{"none.hcl": "services = []"})
	}
}

func TestNewSettingsStopTheWritesThatWerePlannedUnderTheOldOnes(t *testing.T) {
	t.Parallel()
	exclude := func(r *rig) { r.options.Rules.Exclude = scope.Globs{"web-*"} }
	for name, tc := range map[string]struct {
		prepare func(*rig) func()
		reload  func(*rig)
	}{
		"exclude in a rotation": {rotation, exclude},
		"a name that has left":  {rotation, func(r *rig) { r.name.Former = true }},
		"a dry run":             {rotation, func(r *rig) { r.options.DryRun = true }},
		"adopt":                 {adoptionByRule, func(r *rig) { r.options.Rules.Adopt = nil }},
		"adopt_services":        {adoptionByName, func(r *rig) { r.name.AdoptServices = nil }},
		"exclude in a removal":  {removal, exclude},
		"gc":                    {removal, func(r *rig) { r.options.GC = false }},
		"max_deletes":           {removal, func(r *rig) { r.options.Rules.MaxDeletes = 1 }},
		"grace":                 {removal, func(r *rig) { r.options.Rules.Grace = time.Hour }},
	} {
		withRig(t, "1.16.4", func(r *rig) {
			setOff := tc.prepare(r)
			r.start()
			began, before := time.Now(), 0
			r.change(func() {
				r.afterStep = func(reconcile.Input, reconcile.Report) {
					if before == 0 && r.agentWrites(began) > 0 {
						before = r.agentWrites(began)
						tc.reload(r)
					}
				}
			})
			setOff()
			time.Sleep(9 * time.Second)
			r.stop()
			if all := r.agentWrites(began); before == 0 || before >= moreThanABatch || all != before {
				t.Errorf("%s: %d writes came before the reload, and %d after", name, before, all-before)
			}
		})
	}
}

func TestAGraceLastsThroughNewRulesButNotThroughAnotherViewOfTheNode(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		before, reload func(*rig)
		goneAt         time.Duration // zero for never
	}{
		"adopt":          {nil, func(r *rig) { r.options.Rules.Adopt = scope.Globs{"db"} }, 5 * time.Second},
		"a new name":     {nil, func(r *rig) { r.name.AdoptServices = scope.Globs{"db"} }, 5 * time.Second},
		"a longer grace": {nil, func(r *rig) { r.options.Rules.Grace = 7 * time.Second }, 7 * time.Second},
		"exclude":        {nil, func(r *rig) { r.options.Rules.Exclude = scope.Globs{"orphan"} }, 0},
		"gc":             {nil, func(r *rig) { r.options.GC = false }, 0},
		"another client": {nil, func(r *rig) { r.connect(r.StandIn) }, 9 * time.Second},
		"no mirror":      {nil, func(r *rig) { r.options.Mirror = nil }, 9 * time.Second},
		"a dry run's end": {
			func(r *rig) { r.options.DryRun = true }, func(r *rig) { r.options.DryRun = false }, 9 * time.Second,
		},
	} {
		// The bubble fails a test that leaves a goroutine behind.
		withRig(t, "1.16.4", func(r *rig) {
			if tc.before != nil {
				tc.before(r)
			}
			r.start()
			planted := time.Now()
			r.plant("orphan")
			time.Sleep(4 * time.Second)
			r.change(func() { tc.reload(r) })
			time.Sleep(8 * time.Second)

			var goneAt time.Duration
			for _, request := range r.Requests("/v1/catalog/deregister") {
				goneAt = request.Time.Sub(planted).Truncate(time.Second)
			}
			if goneAt != tc.goneAt {
				t.Errorf("%s: the row went after %s, not %s", name, goneAt, tc.goneAt)
			}
		})
	}
}

// outlastsReloads fails unless a problem is still reported after each kind of reload.
func (r *rig) outlastsReloads(code problem.Code) {
	r.t.Helper()
	for name, reload := range map[string]func(){
		"new rules":      func() { r.options.Rules.MaxDeletes++ },
		"another client": func() { r.connect(r.StandIn) },
		"a dry run":      func() { r.options.DryRun = true },
	} {
		r.change(reload)
		time.Sleep(time.Second)
		if !r.hasProblem(code)() {
			r.t.Errorf("after %s the problems are %v", name, r.last().Problems)
		}
	}
}

func TestWhatIsSaidOfLostFilesLastsThroughReloads(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.put("token-0", "/v1/agent/service/register", `{"Name":"web"}`)
		r.start()
		if err := os.RemoveAll(filepath.Join(r.options.DataDir.Path, "services")); err != nil {
			t.Fatal(err)
		}
		r.within(15*time.Second, "the lost file is reported", r.hasProblem("restore"))
		r.outlastsReloads("restore")

		time.Sleep(15 * time.Second)
		r.put("owner", "/v1/agent/service/deregister/web", "")
		r.within(15*time.Second, "the entry has left", func() bool { return len(r.last().Entries) == 0 })
		r.change(func() { r.options.DryRun = false })
		r.outlastsReloads("restore")
	})
}
