package agent

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"regkeep/tokens/problem"
)

func TestAServiceBeyondTheListedOnesStillHasItsProblem(t *testing.T) {
	const block = "token \"apps\" {\nvault_creds = \"consul/creds/svc-{service}\"\nadopt_services = [\"*\"]\n}"
	withRig(t, fromVault+block, func(r *rig) {
		const last = "apps/-39" // no Vault path can have such a name
		for i := 10; i < 40; i++ {
			r.daemon.keepers.Now().Need(fmt.Sprint("apps/-", i))
		}
		time.Sleep(5 * time.Second)
		isLast := func(p problem.Problem) bool { return p.Role == last }
		listed := slices.ContainsFunc(r.daemon.Status().Problems, isLast)
		if listed || !r.daemon.keepers.HasProblem(problem.Vault, last) || r.daemon.keepers.HasProblem(problem.TokenDead, last) {
			t.Errorf("got %v", r.daemon.Status().Problems)
		}
	})
}
