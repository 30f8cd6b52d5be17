package config

import (
	"slices"

	"regkeep/reconcile/scope"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/tokens"
	"regkeep/tokens/secret"
)

// This file picks from the settings what each client and each part of the controller is made from.
// A reload compares these values, and keeps whatever has the same as before.

// Consul is what a client of the local Consul agent is made from.
type Consul struct {
	Server
	Namespace, Partition string
}

// Consul returns the local agent.
func (s *Settings) Consul() Consul {
	return Consul{s.consul().value(), s.ConsulNamespace, s.ConsulPartition}
}

// Nomad is what a client of Nomad is made from. Its Addr is empty if Nomad is not consulted.
type Nomad struct {
	Server
	Region, NodeID string
	TokenFile      string
	Token          secret.Token
}

// Nomad returns the way to ask Nomad.
func (s *Settings) Nomad() Nomad {
	return Nomad{s.nomad().value(), s.NomadRegion, s.NomadNodeID, s.NomadTokenFile, s.nomadToken}
}

// Vault is what a login to Vault is made from.
type Vault struct {
	Server
	Namespace string
	Login     tokens.VaultLogin
}

// Vault returns the way to log in to Vault.
func (s *Settings) Vault() Vault { return Vault{s.vault().value(), s.VaultNamespace, s.vaultLogin()} }

// UsesVault reports whether any token comes from Vault.
func (s *Settings) UsesVault() bool {
	return slices.ContainsFunc(s.Tokens(), func(t Token) bool { return t.VaultCreds != "" })
}

// HasVaultLogin reports whether regkeep could log in to Vault even if no token came from there.
func (s *Settings) HasVaultLogin() bool { return s.VaultAddr != "" && !s.needsVaultVariable() }

// Rules returns what the operator lets the controller move and delete.
func (s *Settings) Rules() scope.Rules {
	return scope.Rules{
		Adopt: s.Adopt, Exclude: s.Exclude, Grace: s.Grace, MaxDeletes: s.MaxDeletes, IncludeLost: s.IncludeLost,
	}
}

// DataDir is the Consul agent's data directory. Its Path is empty if none is set.
func (s *Settings) DataDir() datadir.Dir {
	return datadir.Dir{Path: s.ConsulDataDir, Namespace: s.ConsulNamespace, NoRealTime: !s.RealTime}
}

// EndpointUses lists what the settings need of Consul's API, beyond what every node does.
func (s *Settings) EndpointUses() (uses []consul.Use) {
	if slices.ContainsFunc(s.Tokens(), func(t Token) bool { return t.ConsulLoginMethod != "" }) {
		uses = append(uses, consul.ForLogins)
	}
	if len(s.SlotNames()) > 0 {
		uses = append(uses, consul.ForSlots)
	}
	if s.SlotNames()[consul.SlotDefault] != "" {
		uses = append(uses, consul.ForDefaultSlot)
	}
	if s.FleetPrefix != "" {
		uses = append(uses, consul.ForFleet)
	}
	return uses
}
