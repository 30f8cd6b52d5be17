package agent

import (
	"cmp"

	"regkeep/agent/config"
	"regkeep/agent/gateway"
	"regkeep/agent/internal/slots"
	"regkeep/agent/internal/tokenset"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/registry/nomad"
	"regkeep/tokens"
	"regkeep/tokens/secret"
)

// parts is one set of settings, and what was made from them. It is never changed. A reload
// makes the next, which has the same part wherever that part's settings are the same.
type parts struct {
	settings *config.Settings
	owner    leaseOwner
	consul   *consul.Client
	nomad    *nomad.Client // nil if Nomad is not consulted
	issuers  tokens.Issuers
	slots    *slots.Slots
	gateway  gateway.Backend
}

func (d *daemon) settings() *config.Settings { return d.inForce.Load().settings }
func (d *daemon) consul() *consul.Client     { return d.inForce.Load().consul }
func (d *daemon) slots() *slots.Slots        { return d.inForce.Load().slots }

// build makes the parts for some settings. It takes over those of old that still fit, and starts nothing.
func (d *daemon) build(settings *config.Settings, owner leaseOwner, old parts) (*parts, error) {
	next, before := old, cmp.Or(old.settings, &config.Settings{})
	next.settings, next.owner = settings, owner
	var failures [5]error
	if settings.Consul != before.Consul || settings.DryRun != before.DryRun {
		next.consul, failures[0] = d.newConsul(settings)
	}
	if settings.Consul != before.Consul || old.issuers.Consul == nil {
		next.issuers.Consul, failures[1] = d.network.ConsulLogins(settings.Consul, d.store)
	}
	if settings.Gateway+settings.GatewayGRPC != "" && settings.Consul.Server != before.Consul.Server {
		next.gateway, failures[2] = d.gatewayBackend(settings.Consul.Server)
	}
	if settings.Nomad != before.Nomad {
		next.nomad, failures[3] = d.network.Nomad(settings.Nomad)
	}
	// The leases of a name that has left the settings are still renewed, and then revoked.
	needsVault := settings.UsesVault() || settings.HasVaultLogin() && d.store.HasVaultLeases()
	if !needsVault {
		next.issuers.Vault = nil
	} else if settings.Vault != before.Vault || old.issuers.Vault == nil {
		next.issuers.Vault, failures[4] = d.network.Vault(settings.Vault, d.store, d.logger)
	}
	if wanted := next.slotSettings(); old.slots == nil || !old.slots.Equal(wanted) {
		next.slots = d.newSlots(wanted)
	}
	return &next, cmp.Or(failures[:]...)
}

func (d *daemon) newConsul(settings *config.Settings) (*consul.Client, error) {
	client, err := d.network.Consul(settings.Consul, settings.DryRun)
	if err == nil {
		client.LearnedAccessor = d.log.NoteAccessor
	}
	return client, err
}

// plan says which keepers there should be.
func (p *parts) plan() tokenset.Plan {
	s := p.settings
	return tokenset.Plan{
		Tokens: p.tokensToKeep(), Cleanup: s.CleanupToken(), FormerOverlap: s.Overlap,
		Consul: p.consul, Issuers: p.issuers, Slots: p.slots,
		DryRun: s.DryRun, Provisional: p.owner != ownerVerified,
	}
}

func (p *parts) slotSettings() slots.Settings {
	s := p.settings
	return slots.Settings{
		Names: s.SlotNames(), DefaultWriter: s.DefaultSlotWriter, Consul: p.consul,
		File: slots.File{Path: s.AgentTokensFile, DataDir: s.ConsulDataDir}, FileOnly: p.owner != ownerVerified,
	}
}

func (d *daemon) newSlots(settings slots.Settings) *slots.Slots {
	return slots.New(slots.Options{
		Settings: settings, Log: d.log, Changed: d.wake.Notify,
		Cleanup: func() *secret.Token { return d.keepers.Now().Cleanup() },
		IsDead: func(name string, token secret.Token) bool {
			state := d.keepers.Now().StateOf(name)
			return state.Dead && state.Current == token
		},
	})
}

func (d *daemon) recordToken(e tokens.Event) {
	d.log.Append(intent.Event{
		Action: e.Action, Kind: "token", ID: e.Role, Role: e.Role, Reason: e.Reason, Token: e.Token,
	})
}
