package agent

import (
	"net/http"
	"testing"
	"time"

	"regkeep/agent/fleet"
	"regkeep/integration/cluster"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

func (r *rig) readFleet(accessor string) fleet.Report {
	r.t.Helper()
	query := fleet.Query{Prefix: "fleet", Accessor: accessor}
	report, err := fleet.Read(r.t.Context(), r.daemon.consul(), secret.New("owner"), query)
	r.must(err)
	return report
}

func TestTheFleetShowsTheNodesStateAndTokens(t *testing.T) {
	const reporting = fromVault + `fleet_prefix = "fleet"`
	withRig(t, fromVault, func(r *rig) {
		wantState := func(want fleet.State) {
			t.Helper()
			time.Sleep(40 * time.Second)
			if nodes := r.readFleet("").Nodes; len(nodes) != 1 || nodes[0].State != want {
				t.Errorf("the fleet is %+v, want %s", nodes, want)
			}
		}
		for _, token := range []string{"other", "default"} {
			r.Mint(token)
		}
		r.register("other", "web")
		r.put("owner", "/v1/agent/token/default", `{"Token":"default"}`)
		wantState(fleet.StateMissing)

		r.reload(reporting)
		wantState(fleet.StateOK)
		for token, want := range map[string]int{"lease-1": 1, "other": 1, "default": 1, "owner": 0} {
			// The agent's configuration cannot be read, so the node cannot say that it lacks a token.
			got := r.readFleet(cluster.StandInAccessor(token))
			if len(got.Nodes) != want || len(got.Unknown) != 1-want {
				t.Errorf("for %s the fleet is %+v", token, got)
			}
		}

		r.Fail("/v1/kv/", http.StatusForbidden)
		r.Revoke("other")
		time.Sleep(3 * time.Minute)
		r.wantProblem(problem.Fleet)
		r.Fail("/v1/kv/", 0)
		time.Sleep(time.Minute)
		wantState(fleet.StateProblem)

		r.reload(fromVault)
		wantState(fleet.StateMissing)
	})
}
