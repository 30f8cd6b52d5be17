package reconcile

import (
	"fmt"
	"slices"
	"strings"

	"regkeep/registry"
)

// This file has the troubles of the node as a whole, which no entry's state shows.

// nodeTrouble says why the catalog serves nothing that this agent writes, or is "".
func (s *snapshot) nodeTrouble() string {
	switch node := s.catalog.Node; {
	case node == nil:
		return "" // it may only be hidden from the token, which the search for orphans reports
	case node.ID != "" && !strings.EqualFold(node.ID, s.self.NodeID):
		return fmt.Sprintf("the catalog has this node's name under the node ID %s, the agent has %s, and the servers refuse its writes; "+
			"if another machine uses the name, rename one; if not, run consul leave here and start the agent again", node.ID, s.self.NodeID)
	case s.catalog.Serf() != registry.Passing:
		return "the servers do not see this agent as alive, so none of its services is served; check consul members, and that the gossip port is open both ways"
	}
	return ""
}

func (pl *planner) planNode() {
	if trouble := pl.nodeTrouble(); trouble != "" {
		pl.problem(codeNode, "%s", trouble)
	}
}

// planHidden counts the users of tokens that the planning of units cannot see.
func (pl *planner) planHidden() {
	// A file that cannot be read may hold any token that regkeep had when it broke.
	for fingerprint, since := range pl.held {
		if len(pl.local.broken) > 0 && !since.After(pl.brokenSince) {
			pl.onToken[fingerprint]++
		}
	}
	var ours []string
	for _, e := range pl.local.otherNamespaces {
		if !e.Maintenance && pl.isHeld(e.Token) {
			pl.onToken[pl.fingerprint(e.Token)]++
			ours = append(ours, fmt.Sprintf("%s in the namespace %q", e.Key, e.Namespace))
		}
	}
	if len(ours) > 0 {
		pl.problem(codeScope, "%s (%d in all) is on one of regkeep's tokens but outside -consul-namespace, and is not moved; "+
			"register it under another token, or run a second regkeep for that namespace", slices.Min(ours), len(ours))
	}
}

// planUnexplained reports entries that may have dropped out of scope by a move
// that the log never recorded.
func (pl *planner) planUnexplained() {
	var ids []string
	for _, u := range pl.units {
		if p := pl.parts[u.Head.Key]; pl.records[u.Head.Key].Unexplained && !p.inScope && p.state != StateExcluded {
			ids = append(ids, u.Head.ID)
		}
	}
	if len(ids) > 0 {
		pl.problem(codeScope, "%q (%d in all) left one of regkeep's tokens for an unknown one while the intent log was not being written, as on a full disk, and is no longer moved; "+
			"give -adopt %q, or have its owner register it again", ids[0], len(ids), adoptGlob(ids[0]))
	}
}
