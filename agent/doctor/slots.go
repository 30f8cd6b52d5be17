package doctor

import (
	"context"
	"maps"
	"slices"

	"regkeep/agent/internal/slots"
	"regkeep/registry"
	"regkeep/registry/consul"
)

const slotCheck = "agent-slot"

// checkSlots holds the slots in the settings against what the agent says of itself.
func (e *checker) checkSlots(ctx context.Context) {
	names, file := e.settings.SlotNames(), e.settings.AgentTokensFile
	if len(names) == 0 {
		return
	}
	for _, slot := range slices.Sorted(maps.Keys(names)) {
		e.checkSlot(ctx, slot, names[slot])
	}
	if name := e.settings.CleanupToken(); name != registry.CleanupRole {
		e.addFor(name, Warning, slotCheck, "the "+name+" token sets the slots, so whoever is given it can replace the agent's tokens too", `give that right to a token "cleanup" alone`)
	}

	// Without auto_encrypt an agent on a dead token opens its API, and regkeep sets the slots.
	needsToken, level := e.self.AutoEncrypt && names[consul.SlotAgent] != "", Warning
	if needsToken {
		level = Problem
	}
	switch {
	case file != "" && e.self.PersistsTokens:
		e.add(level, coldStartCheck, "the agent has enable_token_persistence, so it starts from the tokens that it stored, not from those in "+file,
			"turn enable_token_persistence off, and restart the agent")
	case file == "" && needsToken:
		e.add(Problem, coldStartCheck, "the agent has auto_encrypt, so once it has been stopped for longer than its token's lease, it never opens its API again",
			"set agent_tokens_file, and start Consul after regkeep wait")
	case file == "" && !e.self.PersistsTokens:
		e.add(Warning, slotCheck, "the agent loses its slots in each reload and restart, so regkeep sets them every 5 s", "set agent_tokens_file")
	}
}

func (e *checker) checkSlot(ctx context.Context, slot, name string) {
	switch err := e.self.CheckSlot(slot); {
	case err != nil:
		e.addFor(name, Problem, slotCheck, err.Error(), "")
	case slot == consul.SlotDefault:
		e.checkDefaultSlot(ctx, name)
	case slot == consul.SlotAgent && e.self.AutoConfig:
		e.addFor(name, Warning, slotCheck, "the agent has auto_config, which owns the slot agent and overwrites it", `take "agent" out of agent_slots`)
	default:
		e.addFor(name, OK, slotCheck, "the agent has the slot "+slot+", for the "+name+" token", "")
	}
}

// checkDefaultSlot asks what the daemon asks before it gives a token to every caller that has none.
func (e *checker) checkDefaultSlot(ctx context.Context, name string) {
	loan := slots.Loan{Slot: consul.SlotDefault, Name: name, DefaultWriter: e.settings.DefaultSlotWriter}
	if loan.DefaultWriter == name {
		e.addFor(name, Warning, slotCheck, "the "+name+" token is in the slot default, "+
			"so every caller of this agent that has no token gets its rights",
			"move the configured services to a services_dir, and remove default_slot_writer")
		return
	}
	token, cleanup := e.tokens[name], e.cleanup()
	if token == nil || cleanup == nil {
		e.addFor(name, Unknown, slotCheck, "it is unknown whether the "+name+" token may go in the slot default: "+
			"that check needs it and the cleanup token", "mend what the other findings name")
		return
	}
	if err := loan.Check(ctx, e.consul, e.self, *token, *cleanup); err != nil {
		e.addFor(name, Problem, slotCheck, err.Error(), "")
		return
	}
	e.addFor(name, OK, slotCheck, "no write was found that the "+name+" token adds to the slot default; "+
		"every caller without a token can read with it", "")
}
