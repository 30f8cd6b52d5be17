package reconcile

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/nomad"
)

// scene is one reading of one node: all that orphans are judged from.
type scene struct {
	now     time.Time
	node    string
	catalog *registry.Catalog
	local   *localScene      // nil for another node, whose agent is never asked
	nomad   *nomad.Testimony // nil if Nomad is not consulted
}

// localScene is what this node's agent shows.
type localScene struct {
	nodeID string
	agent  *registry.View
	// files is nil without a data directory; filed has its keys, folded.
	files registry.Set
	filed map[registry.Key]bool
	// broken has a message for each file that cannot be used.
	broken          []string
	otherNamespaces []*registry.Entry
	// absent has the answer for each service asked for by ID that the agent did
	// not return: nil for "unknown service", else why that is no proof.
	absent map[string]error
	// seesNode is set if the agent is known to show node-level checks to the token.
	seesNode bool
	// departed has the folded keys whose deregistration the log saw.
	departed map[registry.Key]bool
	// unsettled is set if the agent has just stopped listing an entry that it has
	// a file for, as it does during a reload.
	unsettled bool
}

// knows reports whether there is any sign of the entry at the agent.
func (l *localScene) knows(key registry.Key) bool { return l.agent.Has(key) || l.filed[key.Folded()] }

func (s *scene) views() []*registry.View {
	if s.local == nil {
		return []*registry.View{s.catalog.View}
	}
	return []*registry.View{s.catalog.View, s.local.agent}
}

// services lists the catalog's services, then those that only the agent has.
func (s *scene) services() []*registry.Service {
	all := slices.Clone(s.catalog.Services)
	if s.local != nil {
		for _, service := range s.local.agent.Services {
			if s.catalog.Service(service.ID) == nil {
				all = append(all, service)
			}
		}
	}
	return all
}

func (s *scene) allocations() []string {
	var ids []string
	for _, service := range s.services() {
		if id := nomad.AllocationOf(service.ID); id != "" {
			ids = append(ids, id)
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

// claim is one piece of evidence that an entry is gone.
type claim struct {
	kind      OrphanKind
	key       registry.Key
	evidence  string
	onAbsence bool
	departed  bool
}

// verdicts collects what judge finds.
type verdicts struct {
	*scene
	rules  Rules
	claims []claim
	gaps   gaps
}

func (v *verdicts) unknown(id, reason string, failure bool) {
	v.gaps.add(Unchecked{Reason: reason, Count: 1, Examples: []string{strings.TrimSuffix(v.node+"/"+id, "/")}, Failure: failure})
}

func (v *verdicts) gone(c claim) {
	if !v.rules.protects(c.key, v.views()...) {
		v.claims = append(v.claims, c)
	}
}

// judge returns the evidence that one reading holds against a node's entries,
// and what it could not judge. It is pure. Each kind of evidence stands on its
// own, so that losing one witness never makes another say more.
func judge(s *scene, rules Rules) ([]claim, gaps) {
	v := &verdicts{scene: s, rules: rules}
	switch {
	case s.catalog.Node == nil:
		v.unknown("", "the node is not in the catalog, or the token lacks "+rule("node_prefix", "", "read"), true)
	case s.catalog.Serf() == "":
		v.unknown("", "the node has no Consul agent, so its rows are someone else's to keep", false)
	case s.local != nil && s.catalog.Node.ID != "" && !strings.EqualFold(s.catalog.Node.ID, s.local.nodeID):
		v.unknown("", "the catalog has this node's name under another node ID", true)
	default:
		for _, service := range s.services() {
			v.judgeService(service)
		}
		for _, check := range s.catalog.Checks {
			v.judgeCheck(check)
		}
	}
	return v.claims, v.gaps
}

func (v *verdicts) judgeService(service *registry.Service) {
	if strings.EqualFold(service.ID, registry.ServerServiceID) {
		return
	}
	key := registry.ServiceKey(service.ID)
	allocation := nomad.AllocationOf(service.ID)
	switch {
	case allocation != "":
		v.judgeAllocation(key, allocation)
	case v.local == nil:
		v.unknown(service.ID, "only its own node's agent can vouch for it; run cleanup on that node", false)
	}
	if v.local == nil {
		return
	}
	if parent := nomadParent(service); parent != "" && v.agentLacks(parent) {
		v.gone(claim{kind: ParentlessSidecar, key: key, evidence: fmt.Sprintf("it is the sidecar of %q, which the agent does not know", parent)})
	}
	if v.agentLacks(service.ID) {
		v.catalogOnly(key)
	}
}

// nomadParent returns the service that a Nomad sidecar stands before, or "".
func nomadParent(service *registry.Service) string {
	parent := service.Proxy.DestinationServiceID
	if nomad.AllocationOf(service.ID) == "" || service.ID != registry.SidecarID(parent) {
		return ""
	}
	return parent
}

// agentLacks is true only on the agent's own "unknown service": its list may be
// filtered.
func (v *verdicts) agentLacks(serviceID string) bool {
	if v.local.knows(registry.ServiceKey(serviceID)) {
		return false
	}
	err, asked := v.local.absent[serviceID]
	// The agent cannot be asked for such an ID. Its list will do if that has a
	// service of the same name, since the filter goes by name.
	if row := v.catalog.Service(serviceID); asked && row != nil && !registry.Addressable(serviceID) &&
		slices.ContainsFunc(v.local.agent.Services, func(s *registry.Service) bool { return s.Name == row.Name }) {
		return true
	}
	if err != nil {
		v.unknown(serviceID, "the agent would not say whether it holds the service: "+err.Error(), registry.Addressable(serviceID))
	}
	return asked && err == nil
}

func (v *verdicts) catalogOnly(key registry.Key) {
	c := claim{kind: CatalogOnly, key: key, departed: v.local.departed[key.Folded()]}
	c.evidence = fmt.Sprintf("the catalog has this %s and the node's agent does not know it", key.Kind)
	if c.departed {
		c.evidence = fmt.Sprintf("this %s was deregistered at the agent and the catalog still has it", key.Kind)
	}
	v.gone(c)
}

// judgeCheck looks for lone checks. The agent cannot be asked for one check, so
// its list counts only where the token is seen to read what the check belongs to.
func (v *verdicts) judgeCheck(check *registry.Check) {
	key := registry.CheckKey(check.ID)
	if v.local == nil || strings.EqualFold(check.ID, registry.SerfCheckID) || v.local.knows(key) {
		return
	}
	switch service := v.local.agent.Service(check.ServiceID); {
	case check.ServiceID == "" && !v.local.seesNode:
		v.unknown(check.ID, "the agent may be hiding node-level checks; the token needs "+rule("node", v.node, "read"), true)
	case check.ServiceID == "", service != nil && service.Name == check.ServiceName:
		v.catalogOnly(key)
	}
}

func (v *verdicts) judgeAllocation(key registry.Key, id string) {
	if v.nomad == nil {
		v.unknown(key.ID, "Nomad was not asked; set -nomad-addr or NOMAD_ADDR", false)
		return
	}
	answer, asked := v.nomad.Allocations[id]
	c := claim{kind: DeadAlloc, key: key, evidence: fmt.Sprintf("Nomad says that allocation %.8s is %s", id, answer.Status)}
	switch {
	case !asked, answer.Status == nomad.Running:
	case answer.Err != nil:
		v.unknown(key.ID, answer.Err.Error(), true)
	case answer.Status == nomad.Complete, answer.Status == nomad.Failed, answer.Status == nomad.Lost && v.rules.IncludeLost:
		v.gone(c)
	case answer.Status == nomad.Lost:
		v.unknown(key.ID, "its allocation is lost and may still be serving; -include-lost counts it as gone", false)
	case answer.Status == nomad.NotFound:
		v.judgeNotFound(c, id)
	default:
		v.unknown(key.ID, fmt.Sprintf("its allocation is %s and may be serving", strconv.Quote(answer.Status)), false)
	}
}

// judgeNotFound believes "not found" only from the Nomad that runs this node.
func (v *verdicts) judgeNotFound(c claim, id string) {
	nodes := v.nomad.Nodes
	ready := slices.ContainsFunc(nodes, func(n nomad.Node) bool { return n.Status == nomad.Ready })
	unsure := slices.ContainsFunc(nodes, func(n nomad.Node) bool { return n.Status != nomad.Ready && n.Status != nomad.Down })
	c.onAbsence = true
	switch {
	case v.nomad.NodeErr != nil:
		v.unknown(c.key.ID, v.nomad.NodeErr.Error(), true)
	case len(nodes) == 0:
		v.unknown(c.key.ID, "Nomad knows neither its allocation nor this node; is it the right cluster and region?", v.local != nil)
	case v.hasOtherNomad():
		v.unknown(c.key.ID, "Nomad does not know its allocation, but a client of another Nomad cluster runs on this node", false)
	case unsure:
		v.unknown(c.key.ID, "Nomad does not know its allocation, and is not in touch with the node", false)
	case ready:
		c.evidence = fmt.Sprintf("Nomad lists this node as ready and does not know allocation %.8s", id)
		v.gone(c)
	case v.rules.IncludeLost:
		c.evidence = fmt.Sprintf("Nomad lists this node as down and does not know allocation %.8s", id)
		v.gone(c)
	default:
		v.unknown(c.key.ID, "Nomad does not know its allocation, but the node is down and may still be serving; -include-lost counts it as gone", false)
	}
}

// hasOtherNomad looks for a Nomad client that advertises itself on this node and
// is none of those that our Nomad lists. Either view may have lost sight of it.
func (v *verdicts) hasOtherNomad() bool {
	other := func(s *registry.Service) bool {
		return nomad.IsClient(s.ID) && !slices.ContainsFunc(v.nomad.Nodes, func(n nomad.Node) bool { return n.ListensOn(s.Address, s.Port) })
	}
	return slices.ContainsFunc(v.views(), func(view *registry.View) bool { return slices.ContainsFunc(view.Services, other) })
}

// downFor is how long Nomad must have listed a node as down.
const downFor = time.Hour

// judgeNode decides whether a whole node is dead. member is what gossip says of
// it, if anything; named is set if the operator gave its name.
func judgeNode(s *scene, rules Rules, member consul.Member, named bool) ([]claim, gaps) {
	v := &verdicts{scene: s, rules: rules}
	if s.local != nil || s.catalog.Node == nil || s.catalog.Serf() != registry.Critical {
		return nil, nil
	}
	longDown := func(n nomad.Node) bool {
		return n.Status == nomad.Down && n.StatusUpdatedAt > 0 && s.now.Sub(time.Unix(n.StatusUpdatedAt, 0)) >= downFor
	}
	switch {
	case member.Server || s.catalog.Service(registry.ServerServiceID) != nil:
		v.unknown("", "the failed node is a Consul server", false)
	case member.Alive:
		v.unknown("", "the catalog has the node as failed, but the local agent hears from it", false)
	case slices.ContainsFunc(s.catalog.Services, func(row *registry.Service) bool { return rules.Exclude.Match(row.ID) }),
		slices.ContainsFunc(s.catalog.Checks, func(row *registry.Check) bool { return rules.Exclude.Match(row.ID) }):
		v.unknown("", "the failed node holds an entry that -exclude matches", false)
	case named:
		v.claims = []claim{{kind: DeadNode, onAbsence: true, evidence: "its agent has failed, and -node names it"}}
	case s.nomad != nil && s.nomad.NodeErr != nil:
		v.unknown("", s.nomad.NodeErr.Error(), true)
	case s.nomad != nil && len(s.nomad.Nodes) > 0 && !slices.ContainsFunc(s.nomad.Nodes, func(n nomad.Node) bool { return !longDown(n) }):
		v.claims = []claim{{kind: DeadNode, onAbsence: true, evidence: "its agent has failed, and Nomad has listed it as down for over an hour"}}
	default:
		v.unknown("", "its agent has failed, but Nomad has not listed it as down for an hour; name it with -node to remove it", false)
	}
	return v.claims, v.gaps
}
