package audit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"

	"regkeep/agent/config"
	"regkeep/agent/connect"
	"regkeep/agent/fleet"
	"regkeep/reconcile/inspect"
	"regkeep/reconcile/orphan"
	"regkeep/registry/consul"
	"regkeep/registry/nomad"
	"regkeep/tokens/secret"
)

const (
	// nodesAtOnce keeps the client's connections to its agent busy.
	nodesAtOnce = 16
	// agentsAtOnce is far more, since an agent that hangs keeps its place until its time is up.
	agentsAtOnce = 256
)

// checkTokenForAgents lets the token go to other nodes only if it is shown to have no right to write.
// Whoever has taken over one of them gets it.
func (a *audit) checkTokenForAgents(ctx context.Context) error {
	if a.Token.IsZero() {
		return nil
	}
	const remedy = "-ask-agents sends it to every node, so give one that only reads: " + printsRights
	own, err := a.Consul.OwnRules(ctx, a.Token)
	if own.Writes != "" {
		return config.BadSetup("the token can write, by %s; %s", own.Writes, remedy)
	}
	unproven := errors.Is(err, consul.ErrDenied)
	if err != nil && !unproven {
		return err
	}
	// This also finds a default policy that allows, and ACLs that are off.
	writes, err := a.Consul.Writes(ctx, a.Token, a.Token, consul.Self{})
	switch facts, describeErr := a.Consul.Describe(ctx, a.Token, consul.Stale); {
	case err != nil || describeErr != nil:
		return errors.Join(err, describeErr)
	case facts.Accessor == "": // ACLs are off, so it is of no use to anyone here, and may be another cluster's
		a.Token = secret.Token{}
	case len(writes) > 0:
		return config.BadSetup("the token has %s; %s", writes[0].Rule(), remedy)
	case unproven:
		a.AskAgents = false
		a.gap(`no agent was asked: without acl = "read" it cannot be shown that the token only reads`, len(a.nodes))
	}
	return nil
}

// agentOf returns nil unless the node's agent is to be asked. Only a living gossip member is:
// anyone who may write a node's row chooses the address in it.
func (a *audit) agentOf(n *Node) (*consul.Client, error) {
	member := a.members[strings.ToLower(n.Node)]
	if !a.AskAgents || !member.Alive {
		return nil, nil
	}
	settings := a.Settings.Consul
	local, err := settings.Parse()
	if err != nil {
		return nil, err
	}
	port := cmp.Or(local.URL.Port(), "8500")
	if a.AgentPort != 0 {
		port = strconv.Itoa(int(a.AgentPort))
	}
	settings.Addr = local.URL.Scheme + "://" + net.JoinHostPort(member.Address, port)
	settings.Auth, settings.NodeName = secret.Token{}, member.Name
	return connect.Network{}.Consul(settings, true)
}

// readNodes takes a reading of each. A consistent one is the second, and confirms the first.
func (a *audit) readNodes(ctx context.Context, phase string, nodes []*Node, f consul.Freshness) {
	inspector := inspect.Inspector{Consul: a.Consul, Token: a.Token, Rules: a.Rules, Nomad: a.Nomad, Census: a.census}
	step := orphan.Counter(a.Progress, phase, len(nodes))
	var group errgroup.Group
	group.SetLimit(nodesAtOnce)
	if a.AskAgents {
		group.SetLimit(agentsAtOnce)
	}
	for _, n := range nodes {
		group.Go(func() error {
			defer step()
			var reading inspect.Reading
			agent, err := a.agentOf(n)
			if n.reading.AgentErr != nil { // it has had its time
				agent = nil
			}
			if err == nil {
				reading, err = inspector.Read(ctx, n.Node, agent, f)
			}
			if f == consul.Consistent {
				reading = reading.Confirm(n.reading)
				reading.AgentErr = cmp.Or(reading.AgentErr, n.reading.AgentErr)
			}
			n.reading, n.err = reading, err
			return nil
		})
	}
	_ = group.Wait() // each node has its own error
}

func (a *audit) suspects() []*Node {
	return slices.DeleteFunc(slices.Clone(a.nodes), func(n *Node) bool { return len(n.reading.Findings) == 0 })
}

// blindSpots says why a fault on the node might not have shown.
func (a *audit) blindSpots(n *Node) (reasons []string) {
	r := n.reading
	if n.err != nil {
		return []string{n.err.Error()}
	}
	for _, unchecked := range r.Unchecked {
		reasons = append(reasons, unchecked.Reason)
	}
	if a.noCensus.Reason != "" && slices.ContainsFunc(r.Instances, isNomads) {
		reasons = append(reasons, "Nomad's services cannot be judged: "+a.noCensus.Reason)
	}
	failed := slices.ContainsFunc(r.Findings, func(f inspect.Finding) bool { return f.Kind == inspect.FailedNode })
	daemonSees := n.daemon != nil && n.daemon.Ready
	switch {
	case !r.HasAgent || failed || r.AgentAsked || daemonSees:
	case errors.Is(r.AgentErr, consul.ErrDenied):
		reasons = append(reasons, `frozen health cannot be seen: the agent refuses the token, which needs agent_prefix "" { policy = "read" }`)
	case r.AgentErr != nil:
		reasons = append(reasons, "frozen health cannot be seen: the agent gave no usable answer; check -agent-port, "+
			"and that its client_addr can be reached from here")
		n.Detail = r.AgentErr.Error()
	case a.AskAgents:
		reasons = append(reasons, "frozen health cannot be seen: the agent is not a living member of this gossip pool")
	default:
		reasons = append(reasons, "frozen health shows only at a node's own agent; add -ask-agents")
	}
	return reasons
}

func isNomads(row consul.Instance) bool { return nomad.AllocationOf(row.ServiceID) != "" }

// addDaemon adds what the node's own regkeep reports.
func (a *audit) addDaemon(n *Node) {
	if n.daemon == nil || n.daemon.State == fleet.StateOK {
		return
	}
	n.Findings = append(n.Findings, inspect.Finding{
		Kind: Daemon, Detail: fmt.Sprint("its regkeep reports: ", n.daemon.Detail), Next: "run regkeep status on that node",
	})
	if !n.reading.AgentAsked {
		a.report.Totals.Frozen += n.daemon.Drift
	}
}
