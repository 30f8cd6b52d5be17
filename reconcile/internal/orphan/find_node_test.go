package orphan

import (
	"testing"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
)

func TestANodeIsDeletedOnlyIfAllItsRowsWereSeen(t *testing.T) {
	t.Parallel()
	failed := registry.NewView(nil, []*registry.Check{{ID: registry.SerfCheckID, Status: registry.Critical}})
	seen := &node.Observation{Node: "n", Catalog: &registry.Catalog{Node: &registry.Node{Name: "n"}, View: failed}}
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
