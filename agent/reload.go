package agent

import (
	"reflect"

	"github.com/hashicorp/go-hclog"

	"regkeep/agent/config"
	"regkeep/agent/control"
	"regkeep/agent/internal/tokenset"
	"regkeep/tokens/problem"
)

// reload puts the settings file in force, unless it is bad.
func (d *daemon) reload() {
	settings, err := d.Load()
	if err == nil {
		err = d.FixedSettings().CheckReload(settings)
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
