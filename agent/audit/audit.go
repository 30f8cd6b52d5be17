// Package audit shows, from any machine and with nothing installed, whether a cluster has the problems
// that regkeep mends. It writes nothing.
//
// It puts together what its tokens let it see. What it could not see is a Gap, and a node on which
// frozen health would not have shown is unknown, never well.
package audit

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/hashicorp/go-hclog"

	"regkeep/agent/config"
	"regkeep/agent/fleet"
	"regkeep/agent/leaked"
	"regkeep/agent/oneshot"
	"regkeep/reconcile/inspect"
	"regkeep/reconcile/leak"
	"regkeep/reconcile/orphan"
	"regkeep/reconcile/scope"
	"regkeep/registry/consul"
	"regkeep/registry/nomad"
	"regkeep/tokens/wait"
)

// Options configure one audit.
type Options struct {
	Settings *config.Settings
	// AskAgents has each living agent asked at AgentPort. A port of 0 is that of the settings.
	AskAgents bool
	AgentPort uint16
	Logger    hclog.Logger
	// Progress may be nil. It is called from many goroutines.
	Progress func(phase string, done, total int)
}

// audit is one run.
type audit struct {
	Options
	leaked.Reader
	report Report
	gaps   orphan.Gaps

	members map[string]consul.Member
	// hidden says why the catalog may be filtered, or is "".
	hidden string
	// tokens is nil if they could not be listed, and census if Nomad gave none.
	tokens   *consul.TokenList
	census   *nomad.Census
	noCensus leak.Gap
	nodes    []*Node
	byName   map[string]*Node // in lower case
}

const printsRights = "regkeep init policy-audit prints the rights"

// Run returns an error only if the cluster could not be looked at at all.
func Run(ctx context.Context, o Options) (*Report, error) {
	borrowed, err := oneshot.Borrow(ctx, o.Settings, true, o.Logger)
	if err != nil {
		return nil, err
	}
	defer borrowed.Release()
	a := &audit{Options: o, gaps: orphan.Gaps{}}
	a.Reader, err = leaked.NewReader(o.Settings, borrowed.Consul, borrowed.Registration)
	if err == nil {
		err = a.listNodes(ctx)
	}
	if err == nil && a.AskAgents {
		err = a.checkTokenForAgents(ctx)
	}
	if err != nil {
		return nil, err
	}
	// The order is that of the evidence on tokens: the tokens, Nomad, and then the catalog.
	a.listTokens(ctx)
	a.census, a.noCensus = a.Census(ctx)
	a.readFleet(ctx)
	a.readNodes(ctx, "reading", a.nodes, consul.Stale)
	lacking := a.lackingServices(ctx)
	if suspects := a.suspects(); len(suspects)+len(lacking) > 0 && wait.Sleep(ctx, scope.ShortGrace(a.Rules)) {
		a.readNodes(ctx, "confirming", suspects, consul.Consistent)
		a.confirmLacking(ctx, lacking)
	}
	a.judgeWorkloadTokens()
	a.judgeTokens(ctx)
	return a.finish(), ctx.Err()
}

// gap records something that could not be seen, with the right or the flag that would show it.
func (a *audit) gap(reason string, count int, examples ...string) {
	a.gaps.Add(orphan.Unchecked{Reason: reason, Count: count, Examples: examples, Failure: true})
}

func (a *audit) listNodes(ctx context.Context) (err error) {
	a.hidden, err = a.Consul.CatalogHidden(ctx, a.Token)
	if err != nil {
		return err
	}
	names, err := a.Consul.Nodes(ctx, a.Token)
	if err != nil {
		return err
	}
	a.members, err = a.Consul.Members(ctx, a.Token)
	if err != nil {
		return err
	}
	if a.hidden == "" && len(names) > 0 {
		sight, err := a.Consul.SightOf(ctx, a.Token, consul.Self{}, names[0])
		if err != nil {
			return err
		} else if sight == consul.SeesPart {
			a.hidden = "a rule denies the token a service"
		}
	}
	if a.hidden != "" {
		a.gap("nodes and services may be hidden: "+a.hidden+"; "+printsRights, len(names))
	}
	a.byName = make(map[string]*Node, len(names))
	for _, name := range names {
		n := &Node{Node: name, Findings: []inspect.Finding{}}
		a.nodes, a.byName[strings.ToLower(name)] = append(a.nodes, n), n
	}
	return nil
}

func (a *audit) listTokens(ctx context.Context) {
	list, err := a.Tokens(ctx)
	if err != nil {
		a.gap(fmt.Sprintf("leaked, static and expiring tokens cannot be seen: %v", err), 1)
		return
	}
	a.tokens = &list
}

func (a *audit) readFleet(ctx context.Context) {
	if a.Settings.FleetPrefix == "" {
		a.report.Notes = append(a.report.Notes, "no node counts as protected without -fleet-prefix, under which the daemons report")
		return
	}
	summaries, err := fleet.Read(ctx, a.Consul, a.Token, fleet.Query{Prefix: a.Settings.FleetPrefix})
	if err != nil && !errors.Is(err, context.Canceled) {
		a.gap("protected nodes cannot be seen: "+err.Error(), 1)
	}
	for _, summary := range summaries.Nodes {
		if n := a.byName[strings.ToLower(summary.Node)]; n != nil && summary.Summary != nil {
			n.Protected, n.Unprotected, n.daemon = true, summary.Unprotected, &summary
		}
	}
}
