package reconcile_test

import (
	"fmt"
	"net/http"
	"slices"
	"testing"
	"time"

	"regkeep/reconcile"
	"regkeep/tokens/problem"
)

func definitionsOf(ids ...string) map[string]string {
	files := map[string]string{}
	for _, id := range ids {
		files[id+".hcl"] = fmt.Sprintf("service { name = %q }", id)
	}
	return files
}

func TestDefinitionsThatAreHeldBackFollowRotations(t *testing.T) {
	t.Parallel()
	for _, withDataDir := range []bool{true, false} {
		withRig(t, "1.16.4", func(r *rig) {
			if !withDataDir {
				r.options.DataDir.Path, r.options.Mirror = "", nil
			}
			r.options.Rules.MaxDeletes = 2
			r.declare(definitionsOf("a", "b", "c", "d"))
			r.start()
			stay := func(token string, code problem.Code) {
				t.Helper()
				time.Sleep(time.Minute)
				r.rotate(token)
				r.within(2*time.Second, "all have moved", func() bool { return len(r.Entries()) == 4 && r.allOn(token)() })
				r.within(time.Second, "that is reported", r.hasProblem(code))
			}

			r.declare(nil)
			stay("token-1", "services-dir")

			// The first two are still in their grace when the third goes.
			r.declare(definitionsOf("a", "b"))
			time.Sleep(4 * time.Second)
			r.declare(definitionsOf("a"))
			stay("token-2", "max-deletes")

			r.declare(definitionsOf("a", "b"))
			r.within(6*time.Second, "two are gone", func() bool { return len(r.Entries()) == 2 })
			if recorded := r.options.Log.Deleted.All(); len(recorded) != 2 {
				t.Errorf("the record has %v", recorded)
			}
		})
	}
}

func TestTwoRefusedClaimsToOneIDTakeTurnsAtASlowPace(t *testing.T) {
	t.Parallel()
	for name, second := range map[string]string{"the same service": "web", "the same check": "db"} {
		withRig(t, "1.16.4", func(r *rig) {
			const register = "/v1/agent/service/register"
			r.Fail(register, http.StatusForbidden)
			for role, id := range map[string]string{"red": "web", "blue": second} {
				r.rotateName(role + "-0")
				r.declare(map[string]string{"a.hcl": fmt.Sprintf(`service { name = %q, check { id = "c", ttl = "1h" } }`, id)})
				r.changeName(role, func(name *reconcile.Name) { name.Declared = r.name.Declared })
			}
			r.start()
			time.Sleep(time.Minute)

			var tokens []string
			for _, request := range r.Requests(register) {
				tokens = append(tokens, request.Token)
			}
			if len(tokens) > 14 || !slices.Contains(tokens, "red-0") || !slices.Contains(tokens, "blue-0") {
				t.Errorf("%s: in a minute it tried %v", name, tokens)
			}
		})
	}
}
