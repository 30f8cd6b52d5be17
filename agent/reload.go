package agent

import (
	"cmp"
	"context"
	"fmt"
	"reflect"

	"github.com/hashicorp/go-hclog"

	"regkeep/agent/config"
	"regkeep/agent/connect"
	"regkeep/agent/control"
	"regkeep/agent/gateway"
	"regkeep/agent/internal/slots"
	"regkeep/registry/consul"
	"regkeep/registry/nomad"
	"regkeep/tokens/problem"
	"regkeep/tokens/wait"
)

// parts is one set of settings, and what was made from them. It is never changed. A reload
// makes the next, which has the same part wherever that part's settings are the same.
type parts struct {
	settings *config.Settings
	owner    leaseOwner
	consul   *consul.Client
	nomad    *nomad.Client // nil if Nomad is not consulted
	issuers  connect.Issuers
	slots    *slots.Slots
	gateway  gateway.Backend
}

func (d *daemon) settings() *config.Settings { return d.inForce.Load().settings }
func (d *daemon) consul() *consul.Client     { return d.inForce.Load().consul }
func (d *daemon) slots() *slots.Slots        { return d.inForce.Load().slots }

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
func (d *daemon) FixedSettings() control.FixedSettings { return control.FixedSettingsOf(d.settings()) }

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
	next, err := d.build(settings, old.owner, *old)
	if err != nil {
		return err
	}
	d.replace(old, next)
	settings.LogWarnings(d.logger)
	d.rememberSettings()
	return nil
}

func (d *daemon) rememberSettings() {
	if err := d.settings().Remember(); err != nil {
		d.logger.Warn("could not keep a copy of the settings", "error", err)
	}
}

// build makes the parts for some settings. It takes over those of old that still fit, and starts nothing.
func (d *daemon) build(settings *config.Settings, owner leaseOwner, old parts) (*parts, error) {
	next, before := old, cmp.Or(old.settings, &config.Settings{})
	next.settings, next.owner = settings, owner
	var failures [5]error
	if settings.Consul() != before.Consul() || settings.DryRun != before.DryRun {
		next.consul, failures[0] = d.newConsul(settings)
	}
	if settings.Consul() != before.Consul() || old.issuers.Consul == nil {
		next.issuers.Consul, failures[1] = d.network.ConsulLogins(settings.Consul(), d.store)
	}
	if settings.Gateway != "" && settings.Consul().Server != before.Consul().Server {
		next.gateway, failures[2] = d.gatewayBackend(settings.Consul().Server)
	}
	next.gateway.KeyFile = settings.GatewayKeyFile
	if settings.Nomad() != before.Nomad() {
		next.nomad, failures[3] = d.network.Nomad(settings.Nomad())
	}
	// The leases of a name that has left the settings are still renewed, and then revoked.
	needsVault := settings.UsesVault() || settings.HasVaultLogin() && d.store.HasVaultLeases()
	if !needsVault {
		next.issuers.Vault = nil
	} else if settings.Vault() != before.Vault() || old.issuers.Vault == nil {
		next.issuers.Vault, failures[4] = d.network.Vault(settings.Vault(), d.store, d.logger)
	}
	if wanted := next.slotSettings(); old.slots == nil || !old.slots.Settings.Equal(wanted) {
		next.slots = d.newSlots(wanted)
	}
	return &next, cmp.Or(failures[:]...)
}

func (d *daemon) newConsul(settings *config.Settings) (*consul.Client, error) {
	client, err := d.network.Consul(settings.Consul(), settings.DryRun)
	if err == nil {
		client.TellAccessors(d.log.NoteAccessor)
	}
	return client, err
}

// replace puts the next parts in force. It needs d.changing.
func (d *daemon) replace(old, next *parts) {
	d.inForce.Store(next)
	d.startJobs(next)
	d.reloadGateway(old, next)
	if next.consul != old.consul {
		old.consul.CloseIdle()
	}
	d.wake.Notify()
}

// jobs are the goroutines that depend on the settings. Each is keyed by what it works with.
type jobs struct {
	replication, endedLeases wait.Job[*consul.Client]
	slots                    wait.Job[*slots.Slots]
	keptFiles                wait.Job[string]
}

// startJobs starts what the parts call for, and stops what they do not. It leaves the rest running.
func (d *daemon) startJobs(p *parts) {
	d.jobs.replication.Keep(p.consul, func(ctx context.Context) { p.consul.WatchReplication(ctx, d.wake.Notify) })
	d.declared.watch(p.settings.Tokens())
	if p.owner == ownerUnknown {
		d.stopKeepers()
		return
	}
	d.jobs.slots.Keep(p.slots, p.slots.Run)
	d.keepers.Apply(p.plan())
	files := d.keptFiles(p.settings)
	d.jobs.keptFiles.Keep(fmt.Sprintf("%q", files), func(ctx context.Context) { d.watchKeptFiles(ctx, files) })
	if p.owner == ownerVerified {
		d.jobs.endedLeases.Keep(p.consul, func(ctx context.Context) { d.store.WatchEnded(ctx, p.consul) })
	}
}

func (d *daemon) stopKeepers() {
	d.jobs.keptFiles.Stop()
	d.keepers.Stop()
	d.jobs.slots.Stop()
	d.jobs.endedLeases.Stop()
}

func (d *daemon) stopJobs() {
	d.stopKeepers()
	d.declared.watch(nil)
	d.jobs.replication.Stop()
	d.consul().CloseIdle()
}
