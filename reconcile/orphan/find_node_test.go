package orphan

import (
	"testing"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/nomad"
)

func failedNode() *node.Observation {
	failed := registry.NewView(nil, []*registry.Check{{ID: registry.SerfCheckID, Status: registry.Critical}})
	return &node.Observation{Node: "n", Catalog: &registry.Catalog{Node: &registry.Node{Name: "n"}, View: failed}}
}

func TestAClockThatRunsAheadMakesNoNodeDead(t *testing.T) {
	t.Parallel()
	down := time.Unix(1e9, 0)
	soon, later := down.Add(time.Minute), down.Add(2*time.Hour)
	for _, tc := range []struct {
		here, atNomad time.Time
		dead          int
	}{{later, later, 1}, {later, time.Time{}, 1}, {later, soon, 0}, {soon, later, 0}} {
		seen := failedNode()
		seen.Now = tc.here
		seen.Nomad = &nomad.NodeReport{Now: tc.atNomad,
			Nodes: []nomad.Node{{Status: nomad.Down, StatusUpdatedAt: down.Unix()}}}
		if evidence, _ := findDeadNode(seen, scope.Rules{}, consul.Member{}, false); len(evidence) != tc.dead {
			t.Errorf("%+v gives %+v", tc, evidence)
		}
	}
}

func TestANodeIsDeletedOnlyIfAllItsRowsWereSeen(t *testing.T) {
	t.Parallel()
	seen := failedNode()
	for name, tc := range map[string]struct {
		sight   sight
		exclude scope.Globs
		deleted bool
	}{
		"all is seen":                     {sight{level: consul.SeesAll}, scope.Globs{"keep"}, true},
		"an old Consul":                   {sight{level: consul.SeesAllUnlessDenied}, nil, true},
		"an old Consul, and an exclusion": {sight{level: consul.SeesAllUnlessDenied}, scope.Globs{"keep"}, false},
		"a filtered list":                 {sight{level: consul.SeesPart}, nil, false},
		"no answer":                       {sight{level: consul.SeesAll, err: errHidden}, nil, false},
		"other namespaces":                {sight{level: consul.SeesAll, otherNamespaces: true}, nil, false},
	} {
		rules := scope.Rules{Exclude: tc.exclude}
		evidence, _ := findDeadNode(seen, rules, consul.Member{}, true)
		evidence, unchecked := withhold(seen, rules, evidence, tc.sight)
		if len(evidence)+len(unchecked) != 1 || (len(evidence) == 1) != tc.deleted {
			t.Errorf("%s: got %+v and %+v", name, evidence, unchecked)
		}
	}
}
