package agent

import (
	"context"
	"slices"
	"sync"
	"time"

	"regkeep/agent/config"
	"regkeep/agent/internal/slots"
	"regkeep/agent/internal/tokenset"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/tokens"
	"regkeep/tokens/secret"
)

// SlotLoan and SlotWrites let `regkeep init` judge a policy as the daemon will judge its token.
type (
	SlotLoan   = slots.Loan
	SlotWrites = slots.Writes
)

// openSources makes the sources and their Vault login. No keeper of this session may be running.
func (s *session) openSources() (err error) {
	s.sources, err = s.settings.TokenSources(s.store, s.logger)
	if err != nil {
		return setupError{err}
	}
	return nil
}

// startKeepers starts the keepers, their Vault login and the agent's slots, and returns how to
// stop them. Provisional keepers write their files, but set no slot and run no command.
func (s *session) startKeepers(ctx context.Context, provisional bool) (stop func()) {
	agentSlots := slots.New(slots.Options{
		Names: s.settings.SlotNames(), File: slots.File{Path: s.settings.AgentTokensFile, DataDir: s.settings.ConsulDataDir}, FileOnly: provisional,
		Consul: s.consul, Log: s.log, Changed: s.wake.Notify, Cleanup: func() *secret.Token { return s.keepers.Load().States().Cleanup() },
		DefaultWriter: s.settings.DefaultSlotWriter,
		IsDead: func(name string, token secret.Token) bool {
			state := s.keepers.Load().Get(name).State()
			return state.Dead && state.Current == token
		},
	})
	var specs []tokenset.Spec
	for _, t := range s.settings.Tokens() {
		specs = append(specs, s.specOf(t, agentSlots))
	}
	keepers := tokenset.New(specs, s.settings.CleanupToken(), tokens.Options{
		Verifier: s.consul, Inspector: s.consul, Store: s.store, Vault: s.sources.Vault, Consul: s.sources.Consul,
		Overlap: s.settings.Overlap, DryRun: s.settings.DryRun, Provisional: provisional,
		Log: s.logger, Record: s.recordToken, Changed: s.wake.Notify,
	})
	s.slots.Store(agentSlots)
	s.keepers.Store(keepers)

	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	if vault := s.sources.Vault; vault != nil {
		running.Go(func() { vault.Run(ctx) })
	}
	running.Go(func() { keepers.Run(ctx) })
	running.Go(func() { agentSlots.Run(ctx) })
	if !s.settings.DryRun {
		running.Go(func() { watchKeptFiles(ctx, s.keptFiles(keepers, agentSlots)) })
	}
	return func() { cancel(); running.Wait() }
}

// checkSlotsEvery is how often Consul is asked about a token in a slot. No entry is on such a
// token, so nothing else would show that it has been deleted.
const checkSlotsEvery = 30 * time.Second

func (s *session) specOf(t config.Token, agentSlots *slots.Slots) tokenset.Spec {
	spec := tokenset.Spec{Token: t, Source: s.sources.ByName[t.Name]}
	if sink := t.Sink(); sink != nil {
		spec.Sinks = append(spec.Sinks, sink)
	}
	if len(t.AgentSlots) > 0 {
		spec.Sinks = append(spec.Sinks, agentSlots.Sink(t.Name))
		spec.StartsAgent, spec.CheckEvery = s.settings.AgentTokensFile != "", checkSlotsEvery
	}
	if slices.Contains(t.AgentSlots, consul.SlotReplication) {
		spec.Inspector = consul.Primary{Client: s.consul}
	}
	return spec
}

// verifiedKeepers is nil until the leases are known to be this node's.
func (s *session) verifiedKeepers() *tokenset.Set {
	if keepers := s.keepers.Load(); keepers != nil && !keepers.Provisional {
		return keepers
	}
	return nil
}

func (s *session) recordToken(e tokens.Event) {
	s.log.Append(intent.Event{Action: e.Action, Kind: "token", ID: e.Role, Role: e.Role, Reason: e.Reason, Token: e.Token})
	s.wake.Notify() // the step writes the log
}
