package agent

import (
	"regkeep/agent/internal/slots"
	"regkeep/agent/internal/tokenset"
	"regkeep/registry/intent"
	"regkeep/tokens"
	"regkeep/tokens/secret"
)

// SlotLoan and SlotWrites let `regkeep init` judge a policy as the daemon will judge its token.
type (
	SlotLoan   = slots.Loan
	SlotWrites = slots.Writes
)

// plan says which keepers there should be.
func (p *parts) plan() tokenset.Plan {
	s := p.settings
	return tokenset.Plan{
		Tokens: s.Tokens(), Cleanup: s.CleanupToken(), FormerOverlap: s.Overlap,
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
	d.log.Append(intent.Event{Action: e.Action, Kind: "token", ID: e.Role, Role: e.Role, Reason: e.Reason, Token: e.Token})
	d.wake.Notify() // the step writes the log
}
