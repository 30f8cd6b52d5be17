package audit

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"regkeep/reconcile/inspect"
	"regkeep/reconcile/leak"
	"regkeep/reconcile/scope"
	"regkeep/registry/consul"
	"regkeep/registry/nomad"
)

// lack is an allocation that runs on a node, and has a service that the first reading did not show.
type lack struct {
	allocation *nomad.Allocation
	node       *Node
}

// lacks returns the services of a group that are not among an allocation's rows.
func lacks(group nomad.Group, allocationID string, rows []consul.Instance) []nomad.Service {
	return slices.DeleteFunc(slices.Clone(group.Services), func(service nomad.Service) bool {
		return service.Elsewhere || slices.ContainsFunc(rows, func(row consul.Instance) bool {
			return nomad.AllocationOf(row.ServiceID) == allocationID && (scope.Globs{service.Pattern}).Match(row.ServiceName)
		})
	})
}

// lackingServices compares what Nomad runs with the first reading of the catalog.
func (a *audit) lackingServices(ctx context.Context) (lacking []lack) {
	if a.census == nil || a.hidden != "" {
		return nil
	}
	rowsOf, nodeOf := map[string][]consul.Instance{}, map[string]*Node{} // by allocation, and by Nomad's node ID
	for _, n := range a.nodes {
		for _, row := range n.reading.Instances {
			if allocation := a.census.Allocations[nomad.AllocationOf(row.ServiceID)]; allocation != nil {
				rowsOf[allocation.ID], nodeOf[allocation.NodeID] = append(rowsOf[allocation.ID], row), n
			}
		}
	}
	for _, allocation := range a.census.Allocations {
		if !allocation.Steady() || len(lacks(*allocation.Group, allocation.ID, rowsOf[allocation.ID])) == 0 {
			continue
		}
		if _, known := nodeOf[allocation.NodeID]; !known {
			nodeOf[allocation.NodeID] = a.consulNodeOf(ctx, allocation)
		}
		if n := nodeOf[allocation.NodeID]; n != nil {
			lacking = append(lacking, lack{allocation, n})
		}
	}
	return lacking
}

// consulNodeOf returns nil for an allocation that runs outside this Consul datacenter.
func (a *audit) consulNodeOf(ctx context.Context, allocation *nomad.Allocation) *Node {
	client, err := a.Nomad.NodeIn(ctx, allocation.Region, allocation.NodeID)
	if err != nil {
		a.gap("it is not known where an allocation without its services runs: "+err.Error(), 1, allocation.ID)
	}
	n := a.byName[strings.ToLower(client.Attributes.ConsulNode)]
	if n == nil || !strings.EqualFold(n.reading.Datacenter, client.Attributes.ConsulDatacenter) {
		return nil
	}
	return n
}

// confirmLacking reads the catalog and then the allocation, so that one which has just stopped does not count.
func (a *audit) confirmLacking(ctx context.Context, lacking []lack) {
	inspector := inspect.Inspector{Consul: a.Consul, Token: a.Token}
	byNode := map[*Node][]*nomad.Allocation{}
	for _, one := range lacking {
		byNode[one.node] = append(byNode[one.node], one.allocation)
	}
	for n, allocations := range byNode {
		reading, err := inspector.Read(ctx, n.Node, nil, consul.Consistent)
		for _, allocation := range allocations {
			if err == nil {
				err = a.addMissing(ctx, n, allocation, reading.Instances)
			}
		}
		n.err = cmp.Or(n.err, err)
	}
}

func (a *audit) addMissing(ctx context.Context, n *Node, allocation *nomad.Allocation, rows []consul.Instance) error {
	atAgent := slices.ContainsFunc(n.reading.Findings, func(f inspect.Finding) bool {
		return f.Kind == inspect.Missing && nomad.AllocationOf(f.ID) == allocation.ID || f.Kind == inspect.FailedNode
	})
	if atAgent {
		return nil // it is reported already
	}
	detail, err := a.Nomad.Detail(ctx, allocation)
	for _, service := range lacks(detail.Group(allocation), allocation.ID, rows) {
		if detail.Runs(service.Task) && slices.Contains(allocation.Group.Services, service) {
			n.Findings = append(n.Findings, inspect.Finding{
				Kind: inspect.Missing, ID: service.Pattern,
				Detail: fmt.Sprintf("allocation %.8s runs, and the catalog lacks its service", allocation.ID),
				Next:   "see Nomad's log on that node for a refused registration, and give Nomad a living token",
			})
		}
	}
	return err
}

// judgeWorkloadTokens finds the running services whose own token is gone, or will expire. Nomad renews none.
// On a protected node the daemon reports them, unless it carries them on.
func (a *audit) judgeWorkloadTokens() {
	if a.tokens == nil || a.census == nil {
		return
	}
	const next = "have regkeep extend it with extend_workloads, or restart the allocation in time"
	lives := leak.LivesOf(a.tokens.Tokens)
	for _, n := range a.nodes {
		for _, row := range n.reading.Instances {
			allocation := a.census.Allocations[nomad.AllocationOf(row.ServiceID)]
			if n.Protected || allocation == nil || !allocation.Steady() || !a.loggedIn(allocation, row.ServiceName) {
				continue
			}
			switch gone, expires := lives.End(row.ServiceName, allocation.Created()); {
			case gone:
				n.Findings = append(n.Findings, inspect.Finding{Kind: TokenGone, ID: row.ServiceID, Next: next,
					Detail: "its workload's token is gone, so its health in the catalog can no longer change"})
			case !expires.IsZero():
				n.Findings = append(n.Findings, inspect.Finding{Kind: TokenExpires, ID: row.ServiceID, Next: next,
					Detail: "its workload's token expires by " + expires.UTC().Format(time.RFC3339) + ", and its health then freezes"})
			}
		}
	}
}

// loggedIn reports whether Nomad had logged in for a service by the time that the tokens were listed.
// It does so only when an allocation starts, so a service that an update in place has added is on Nomad's own token.
func (a *audit) loggedIn(allocation *nomad.Allocation, service string) bool {
	const startsWithin = time.Minute
	return a.tokens.Now.Sub(allocation.Created()) > min(startsWithin, a.Settings.Leaks.MinAge) &&
		slices.ContainsFunc(allocation.Group.Services, func(s nomad.Service) bool {
			return s.LogsIn && (scope.Globs{s.Pattern}).Match(service) && !allocation.Group.MayHaveAdded(s)
		})
}
