package agent

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"regkeep/agent/config"
	"regkeep/agent/internal/nodename"
	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// Settings with {node} or node_name are for one node, and under a wrong name they would get another
// node's tokens. In a sink those would carry entries, and in the agent's tokens file they could keep
// Consul from starting. So nothing is handed on while there is a sign that the name is wrong.

// maxAskers bounds the tokens with which the agent is asked its name, since it logs each refusal.
const maxAskers = 4

// confirmNodeName returns once the agent has shown that it is the node of the settings, or ctx has
// ended. It also returns if an agent that has shown that before refuses to say.
func (d *daemon) confirmNodeName(ctx context.Context) error {
	settings, waits := d.settings(), newAskingPace()
	for settings.Consul.NodeName != "" {
		name, err := nodename.Ask(ctx, d.consul(), d.askers())
		if name != "" {
			d.agentName.Store(&name)
		}
		onRecord := d.leasesAreOf(settings.Consul.NodeName)
		fits := name == settings.Consul.NodeName || onRecord && nodename.IsRefusal(err)
		if fits || ctx.Err() != nil {
			return nil
		}
		var owner leaseOwner
		var why problem.Problem
		switch other, wrong := d.otherName(settings, name, onRecord); {
		case nodename.IsRefusal(err):
			owner, why = ownerUnnamed, whyUnnamed(settings)
		case wrong == nil: // an agent that is down may need its tokens to start
			owner, why = ownerPresumed, report.AgentDown(err)
		case d.resumeAs(other, wrong):
			<-ctx.Done() // the loop starts again with the client of those settings
			return nil
		default:
			owner, why = ownerMisnamed, problem.New(problem.Config, "%v; until then no token is handed on", wrong)
		}
		if err := d.setOwner(owner); err != nil {
			return err
		}
		if errors.Is(err, secret.ErrNoAnswer) {
			waits.Reset()
		}
		if !d.pauseFor(ctx, why, waits.NextBackOff()) {
			return nil
		}
	}
	return nil
}

// askers lists the stored tokens that are most likely to be told the agent's name.
func (d *daemon) askers() (list []secret.Token) {
	cleanup, registration := d.store.TokensOf(d.settings().CleanupToken()), d.store.TokensOf(registry.RegistrationRole)
	for _, token := range slices.Concat(cleanup, registration, d.store.Tokens()) {
		if len(list) < maxAskers && !token.IsZero() && !slices.Contains(list, token) {
			list = append(list, token)
		}
	}
	return list
}

// otherName returns the agent's name and an error, if that is not the node of the settings. told is ""
// while the agent is down. Its files then speak for it, or else what it last said.
func (d *daemon) otherName(settings *config.Settings, told string, onRecord bool) (string, error) {
	if told == "" && onRecord {
		return "", nil
	}
	name := cmp.Or(told, nodename.Configured(settings), d.lastAgentName())
	return name, settings.CheckNode(name)
}

func whyUnnamed(settings *config.Settings) problem.Problem {
	if wrong := settings.CheckNode(nodename.Guess(settings)); wrong != nil {
		return problem.New(problem.Config, "the Consul agent refuses to say its name, and it seems that %v", wrong)
	}
	return problem.New(problem.Config, "no token is handed on until the Consul agent shows that it is the node %q; "+
		"if consul info calls it otherwise, set node_name, and else give the cleanup token agent:read",
		settings.Consul.NodeName)
}

// lastAgentName is "" if the agent has not given its name since the start.
func (d *daemon) lastAgentName() string { return *cmp.Or(d.agentName.Load(), new("")) }

// leasesAreOf reports whether the stored leases have been tied to a node of that name.
func (d *daemon) leasesAreOf(node string) bool {
	return strings.HasPrefix(d.store.Node(), strings.ToLower(node)+"@")
}

// resumeAs falls back on the last good settings if the leases are the agent's own. So a host
// that has been renamed under its Consul agent keeps its tokens.
func (d *daemon) resumeAs(agentName string, wrong error) bool {
	if !d.leasesAreOf(agentName) {
		return false
	}
	kept, _ := d.Resume(agentName)
	if kept == nil || cmp.Or(kept.CheckNode(agentName), d.FixedSettings().CheckReload(kept)) != nil {
		return false
	}
	if d.useSettings(kept) != nil {
		return false
	}
	d.refuseSettings("the settings were refused at the start, and the last good ones are in force", wrong)
	d.resumed.Notify()
	return true
}

// ownerUnder returns what is known of the leases once the next settings are in force.
func (d *daemon) ownerUnder(next *config.Settings, old *parts) leaseOwner {
	name := next.Consul.NodeName
	unproven := name != "" && name != old.settings.Consul.NodeName && name != d.lastAgentName()
	if unproven && old.owner >= ownerPresumed {
		return ownerUnnamed
	}
	return old.owner
}

// rememberIfOwn keeps the settings in force as the last good ones, unless the leases are of another
// node than theirs: the earlier ones may then be needed.
func (d *daemon) rememberIfOwn() error {
	settings := d.settings()
	if name := settings.Consul.NodeName; name != "" && d.store.Node() != "" && !d.leasesAreOf(name) {
		return nil
	}
	return settings.Remember()
}

// tokensToKeep returns the names that get a keeper, and what each hands its tokens to.
func (p *parts) tokensToKeep() []config.Token {
	switch p.owner {
	case ownerMisnamed:
		return nil
	case ownerUnnamed:
		list := slices.Clone(p.settings.Tokens())
		for i := range list {
			list[i].TokenSink, list[i].AgentSlots = "", nil
		}
		return list
	}
	return p.settings.Tokens()
}
