// Package inspect reads any node from afar, and judges it as cleanup and doctor would on that node.
// It writes nothing.
//
// A finding counts only if two readings give it. A deregistration or a change of health that is under way
// looks like a fault for a moment.
package inspect

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/observe"
	"regkeep/reconcile/orphan"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/nomad"
	"regkeep/tokens/secret"
)

// agentWithin bounds one reading of one agent.
const agentWithin = 10 * time.Second

// Kind is a kind of finding.
type Kind string

// The kinds.
const (
	Frozen     Kind = "frozen"  // the catalog shows another status or definition than the agent has
	Missing    Kind = "missing" // the catalog lacks a service that runs
	Orphan     Kind = "orphan"
	FailedNode Kind = "failed-node"
)

// Finding is one thing that is wrong on a node.
type Finding struct {
	Kind Kind `json:"kind"`
	// ID is that of a service or a check, or the name of a service that has no row. It is empty for the node itself.
	ID     string `json:"id,omitempty"`
	Detail string `json:"detail"`
	// Next is what to do about it.
	Next string `json:"next"`
	// OnNode is set if Next is to be run on the node itself, and so with that node's settings.
	OnNode bool `json:"-"`
}

// Reading is what one look at a node has shown.
type Reading struct {
	Findings []Finding
	// Instances are the catalog's services.
	Instances  []consul.Instance
	Datacenter string
	// HasAgent is false for a node that something else keeps, and for one that is not in the catalog.
	HasAgent bool
	// AgentAsked is set if its agent has answered, and AgentErr if that was asked in vain.
	AgentAsked bool
	AgentErr   error
	// Unchecked has what a server would not say.
	Unchecked []orphan.Unchecked
}

// Inspector is safe for concurrent use.
type Inspector struct {
	Consul *consul.Client
	Token  secret.Token
	Rules  scope.Rules
	// Nomad is nil if it is not consulted. Census may be nil, and only saves questions.
	Nomad  *nomad.Client
	Census *nomad.Census
}

// Read takes one reading. agent is nil unless the node's own agent is to be asked.
func (in Inspector) Read(ctx context.Context, name string, agent *consul.Client, f consul.Freshness) (Reading, error) {
	catalog, err := in.Consul.Catalog(ctx, in.Token, name, f)
	if err != nil {
		return Reading{}, err
	}
	r := Reading{HasAgent: catalog.Node != nil && catalog.Serf() != ""}
	for _, service := range catalog.Services {
		r.Instances = append(r.Instances, consul.Instance{ServiceID: service.ID, ServiceName: service.Name})
	}
	if !r.HasAgent {
		return r, nil
	}
	r.Datacenter = catalog.Node.Datacenter
	seen := &node.Observation{Now: time.Now(), Node: name, Catalog: catalog}
	if catalog.Serf() == registry.Critical {
		r.Findings = append(r.Findings, Finding{
			Kind:   FailedNode,
			Detail: "its agent has failed, and the catalog keeps the node and its services for three days",
			Next:   "start its agent, or if it is gone for good: regkeep cleanup -dead-nodes -node " + registry.ShellWord(name),
		})
	} else if agent != nil {
		r.AgentErr = in.askAgent(ctx, agent, seen)
		r.AgentAsked = r.AgentErr == nil
	}
	in.askNomad(ctx, seen)
	r.addOrphans(seen, in.Rules)
	if r.AgentAsked {
		r.addDifferences(seen)
	}
	return r, nil
}

func (in Inspector) askAgent(ctx context.Context, agent *consul.Client, seen *node.Observation) error {
	ctx, cancel := context.WithTimeout(ctx, agentWithin)
	defer cancel()
	defer agent.CloseIdle()
	self, err := agent.Self(ctx, in.Token)
	if err != nil {
		return err
	}
	return (&observe.Reader{Consul: agent}).Read(ctx, in.Token, self, seen)
}

// askNomad asks only about a node that has an allocation which the census lacks.
func (in Inspector) askNomad(ctx context.Context, seen *node.Observation) {
	ids := seen.Allocations()
	if in.Nomad == nil || in.Census == nil || len(ids) == 0 {
		return
	}
	seen.Nomad = &nomad.NodeReport{Allocations: make(map[string]nomad.Answer, len(ids))}
	for _, id := range ids {
		listed := in.Census.Allocations[id]
		if listed == nil {
			seen.Nomad = in.Nomad.Ask(ctx, seen.Node, seen.Catalog.Node.Datacenter, ids)
			return
		}
		seen.Nomad.Allocations[id] = nomad.Answer{Status: listed.ClientStatus}
	}
}

func (r *Reading) addOrphans(seen *node.Observation, rules scope.Rules) {
	orphans, unchecked := orphan.Suspects(seen, rules)
	for _, o := range orphans {
		finding := Finding{Kind: Orphan, ID: cmp.Or(o.ServiceID, o.CheckID), Detail: o.Evidence}
		if o.Kind == orphan.DeadAlloc {
			finding.Next = "run regkeep cleanup -all-nodes -apply"
		} else {
			finding.Next, finding.OnNode = "run regkeep cleanup -apply on that node", true
		}
		r.Findings = append(r.Findings, finding)
	}
	// The caller knows which of the agent and Nomad was not asked, and says so once.
	r.Unchecked = slices.DeleteFunc(unchecked, func(u orphan.Unchecked) bool {
		return !u.Failure && !r.AgentAsked || u.Reason == orphan.NomadUnasked
	})
}

func (r *Reading) addDifferences(seen *node.Observation) {
	const next = "register the service again with a living token; regkeep setup protects the node for good"
	differences := seen.Differences()
	for _, key := range slices.SortedFunc(maps.Keys(differences), registry.Key.Compare) {
		finding := Finding{Kind: Frozen, ID: key.ID, Detail: differences[key].Reason, Next: next}
		if check := seen.Local.Agent.Check(key.ID); key.Kind == registry.KindCheck && check != nil && check.ServiceID != "" {
			if differences[registry.ServiceKey(check.ServiceID)].Missing {
				continue // its service stands for it
			}
			finding.Detail += ", for the service " + check.ServiceID
		}
		if key.Kind == registry.KindService && differences[key].Missing {
			finding.Kind = Missing
		}
		r.Findings = append(r.Findings, finding)
	}
}

// Confirm keeps the findings that an earlier reading had too.
func (r Reading) Confirm(earlier Reading) Reading {
	r.Findings = slices.DeleteFunc(r.Findings, func(f Finding) bool {
		return !slices.ContainsFunc(earlier.Findings, func(e Finding) bool { return e.Kind == f.Kind && e.ID == f.ID })
	})
	return r
}
