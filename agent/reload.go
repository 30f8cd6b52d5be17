package agent

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"

	"regkeep/agent/config"
	"regkeep/agent/control"
	"regkeep/agent/internal/nodename"
	"regkeep/agent/internal/tokenset"
	"regkeep/reconcile/report"
	"regkeep/registry/consul"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// reload puts the settings file in force, unless it is bad.
func (d *daemon) reload() {
	settings, err := d.Load()
	if err == nil {
		err = d.FixedSettings().CheckReload(settings)
	}
	if err == nil {
		err = d.checkSameAgent(settings)
	}
	if err == nil {
		err = d.useSettings(settings)
	}
	if err != nil {
		d.refuseSettings("the last reload was refused, and the old settings stay in force", err)
		return
	}
	d.refused.Store(nil)
	d.logger.SetLevel(hclog.LevelFromString(settings.LogLevel))
	d.logger.Info("settings reloaded")
}

// checkSameAgent refuses an address at which another node's agent answers. That has none of this
// node's entries, so the leases that they are on would look unused, and be revoked.
// If nothing answers yet, loop.awaitSameAgent asks later.
func (d *daemon) checkSameAgent(next *config.Settings) error {
	const askWithin = 3 * time.Second
	known := d.lastAgentName()
	if known == "" || next.Consul.Addr == d.settings().Consul.Addr || !d.holdsTokens() {
		return nil
	}
	client, err := d.network.Consul(next.Consul, true)
	if err != nil {
		return err
	}
	defer client.CloseIdle()
	ctx, cancel := context.WithTimeout(context.Background(), askWithin)
	defer cancel()
	// An agent that does not answer is reported, and may be this node's, about to restart on that address.
	name, _ := nodename.Ask(ctx, client, d.askers())
	return otherAgent(next.Consul.Addr, name, known)
}

// otherAgent returns an error if an agent has given a name, and that is not the known one.
func otherAgent(addr, name, known string) error {
	if name == "" || strings.EqualFold(name, known) {
		return nil
	}
	return fmt.Errorf("consul_addr: the agent at %s is %q, and this node's is %q; give this node's own agent",
		addr, name, known)
}

// awaitSameAgent holds back the steps at a new address until this node's agent has answered there.
// Meanwhile the leases are renewed, and none is released.
func (l *loop) awaitSameAgent(ctx context.Context, client *consul.Client) {
	addr, waits := l.settings().Consul.Addr, newAskingPace()
	for l.boundAt != "" && l.boundAt != addr && l.holdsTokens() {
		name, err := nodename.Ask(ctx, client, l.askers())
		var why problem.Problem
		switch wrong := otherAgent(addr, name, l.lastAgentName()); {
		case err != nil:
			why = report.AgentDown(err)
		case wrong != nil:
			why = problem.New(problem.Config, "%v", wrong)
		default:
			return
		}
		if errors.Is(err, secret.ErrNoAnswer) {
			waits.Reset()
		}
		if !l.pauseFor(ctx, why, waits.NextBackOff()) {
			return
		}
	}
}

// FixedSettings implements control.Daemon.
func (d *daemon) FixedSettings() control.FixedSettings {
	fixed := control.FixedSettingsOf(d.settings())
	fixed.AgentName = d.lastAgentName()
	return fixed
}

func (d *daemon) refuseSettings(outcome string, err error) {
	d.logger.Error(outcome, "error", err)
	d.refused.Store(new(problem.New(problem.Config, "%s: %v", outcome, err)))
}

func (d *daemon) useSettings(settings *config.Settings) error {
	d.changing.Lock()
	defer d.changing.Unlock()
	old := d.inForce.Load()
	if reflect.DeepEqual(settings, old.settings) {
		return nil
	}
	next, err := d.build(settings, d.ownerUnder(settings, old), *old)
	if err != nil {
		return err
	}
	d.replace(old, next)
	settings.LogWarnings(d.logger)
	d.rememberSettings()
	return nil
}

func (d *daemon) rememberSettings() {
	if err := d.rememberIfOwn(); err != nil {
		d.logger.Warn("could not keep a copy of the settings", "error", err)
	}
}

// replace puts the next parts in force, and restarts the keepers that they change. It needs d.changing.
func (d *daemon) replace(old, next *parts) {
	d.inForce.Store(next)
	if next.owner == ownerUnknown {
		d.stopKeepers()
	} else {
		d.slotsJob.Keep(next.slots, next.slots.Run)
		d.keepers.Apply(next.plan())
	}
	d.reloadGateway(old, next)
	d.wake.Notify()
}

// stopKeepers leaves their last state in place, so the gateway has its tokens until it is drained.
func (d *daemon) stopKeepers() {
	d.keepers.Stop()
	d.slotsJob.Stop()
}

// settled waits for a reload that is under way. Half of one could adopt an entry that neither
// the old settings nor the new ones adopt.
func (d *daemon) settled() (*parts, *tokenset.Keepers) {
	d.changing.Lock()
	defer d.changing.Unlock()
	return d.inForce.Load(), d.keepers.Now()
}
