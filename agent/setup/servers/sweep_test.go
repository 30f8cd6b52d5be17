package servers

import (
	"slices"
	"strings"
	"testing"
)

// twoNodes has the nodes a and b, each with a login, a policy and a role of its own, beside a role that they share.
func twoNodes() objects {
	all := objects{}
	add := func(k kind, key, node string, uses ...ref) ref {
		all.add(&object{ref: ref{k, key}, node: node, ours: true, uses: uses})
		return ref{k, key}
	}
	shared := add(vaultRole, "consul/roles/shared", "", add(consulPolicy, "shared-rules", ""))
	for _, node := range []string{"a", "b"} {
		own := add(vaultRole, "consul/roles/"+node, node, add(consulPolicy, node+"-rules", node))
		add(loginRole, node+"-login", node, add(vaultPolicy, node+"-policy", node, own, shared))
	}
	return all
}

func TestSweepKeepsWhatIsInUse(t *testing.T) {
	t.Parallel()
	roleOfA, sharedRole := ref{vaultRole, "consul/roles/a"}, ref{vaultRole, "consul/roles/shared"}
	lease := func(role ref, policy string) func(objects) {
		return func(all objects) {
			all[role].alive++
			all.add(&object{ref: ref{consulToken, "lease"}, issuer: role, uses: refsTo(consulPolicy, policy)})
		}
	}
	const shared = "consul/roles/shared shared-rules"
	for name, c := range map[string]struct {
		nodes  string
		revoke bool
		change func(objects)
		kept   string
	}{
		"another node uses what is shared": {nodes: "a", kept: shared},
		"the last nodes take everything":   {nodes: "ab"},
		"a lease holds all of its node": {
			nodes: "ab", change: lease(roleOfA, "a-rules"), kept: "a-login a-policy a-rules consul/roles/a " + shared,
		},
		"a node's own lease is revoked on request": {nodes: "ab", revoke: true, change: lease(roleOfA, "a-rules")},
		"a shared lease is never revoked": {
			nodes: "ab", revoke: true, change: lease(sharedRole, "shared-rules"), kept: shared,
		},
		"a shared lease holds the logins": {nodes: "ab", kept: "all-policy auth " + shared, change: func(all objects) {
			all[sharedRole].alive++
			all.add(&object{ref: ref{authMount, "auth"}, ours: true})
			all.add(&object{ref: ref{vaultPolicy, "all-policy"}, ours: true, uses: []ref{sharedRole}})
		}},
		"another program's policy holds a role and its leases": {
			nodes: "ab", revoke: true, kept: "a-rules consul/roles/a", change: func(all objects) {
				lease(roleOfA, "a-rules")(all)
				all.add(&object{ref: ref{vaultPolicy, "backup"}, uses: []ref{roleOfA}})
			},
		},
		"someone's token holds a policy": {nodes: "ab", revoke: true, kept: "a-rules", change: func(all objects) {
			all.add(&object{ref: ref{consulToken, "by hand"}, uses: refsTo(consulPolicy, "a-rules")})
		}},
		"a token without a lease holds a policy": {nodes: "ab", kept: "a-rules", change: func(all objects) {
			all.add(&object{ref: ref{consulToken, "other"}, issuer: roleOfA, uses: refsTo(consulPolicy, "a-rules")})
		}},
	} {
		all, leaving := twoNodes(), objects{}
		if c.change != nil {
			c.change(all)
		}
		for _, o := range all {
			if o.ours && strings.Contains(c.nodes, o.node) {
				leaving.add(o)
			}
		}
		var kept []string
		for id := range (sweep{all: all, candidates: leaving, leaving: leaving, revoke: c.revoke}).kept() {
			kept = append(kept, id.key)
		}
		slices.Sort(kept)
		if strings.Join(kept, " ") != c.kept {
			t.Errorf("%s: kept %q, want %q", name, kept, c.kept)
		}
	}
}

func TestSweepRevokesNothingOfOtherSettings(t *testing.T) {
	t.Parallel()
	role := &object{ref: ref{vaultRole, "consul/roles/other"}, node: "a", ours: true, alive: 1}
	only := objects{role.ref: role}
	if kept := (sweep{all: only, candidates: only, revoke: true}).kept(); kept[role.ref] != "it has a living lease" {
		t.Errorf("kept %v", kept)
	}
}
