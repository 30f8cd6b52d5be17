package fleet

import (
	"encoding/json"
	"slices"
	"testing"

	"regkeep/registry"
	"regkeep/registry/consul"
)

// FuzzSummary puts any bytes under one node's key, beside a healthy node.
func FuzzSummary(f *testing.F) {
	const healthy = `{"version": "1", "well": true, "ready": true}`
	f.Add(healthy)
	f.Add(`{"version": "1", "stranded": -1, "problems": [{"code": "\u001b[2J", "role": "a"}], "tokens": [{"accessor": "A"}], "more_accessors": [""]}`)
	f.Add(`{"version": 1`)
	f.Fuzz(func(t *testing.T, value string) {
		nodes := merge(nil,
			[]consul.AgentStatus{{Node: "odd", Status: registry.Passing}, {Node: "well", Status: registry.Passing}},
			[]consul.Key{{Key: "p/odd", Session: "s", Value: []byte(value)}, {Key: "p/well", Session: "s", Value: []byte(healthy)}}, "p")
		if len(nodes) != 2 || nodes[1].Node != "well" || nodes[1].State != StateOK {
			t.Fatalf("the other node is spoilt: %+v", nodes)
		}
		odd := nodes[0]
		if _, err := json.Marshal(odd); err != nil || len(odd.Detail) > 1000 {
			t.Errorf("it cannot be printed: %v, %q", err, odd.Detail)
		}
		if s := odd.Summary; odd.State == StateOK && (!s.Well || !s.Ready || len(s.Problems) > 0 || slices.Max([]int{s.Stranded, s.Drift, s.Orphans}) > 0) {
			t.Errorf("%+v is taken as ok", s)
		}
	})
}
