package doctor

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"regkeep/agent/internal/slots"
	"regkeep/reconcile/orphan"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens/secret"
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

const agentTokenCheck = "agent-token"

// checkAgentToken tries the Consul agent's own token if it is in a file that regkeep reads. Consul
// does not show that token, so otherwise only its effects can be checked.
func (e *checker) checkAgentToken(ctx context.Context) {
	remedy := e.agentTokenRemedy()
	token := e.storedAgentToken()
	if !token.IsZero() {
		e.tryAgentToken(ctx, token)
	}
	e.checkNodeWritten(ctx)
	inCatalogOnly := func(o *orphan.Orphan) bool { return o.Kind == orphan.CatalogOnly }
	if !e.self.KeepsTombstones() && slices.ContainsFunc(e.Orphans, inCatalogOnly) {
		e.add(Warning, agentTokenCheck, "this Consul version removes orphans itself at its next full sync, with the agent's own token; "+
			"if they outlast that, which takes some minutes, that token may be dead or weak", remedy)
	}
	switch {
	case e.has(agentTokenCheck):
	case token.IsZero():
		e.add(OK, agentTokenCheck, "the catalog has the node metadata that the agent has; "+
			"Consul does not show the agent's own token, so that was not tried itself", "")
	default:
		e.add(OK, agentTokenCheck, "the token that is stored for the Consul agent is alive, and has its rules", "")
	}
}

func (e *checker) agentTokenRemedy() string {
	needs := fmt.Sprintf(`the Consul agent needs a live token with %s and service_prefix "" { policy = "read" }`,
		e.onNode("node", "write").Rule())
	if name := e.settings.SlotNames()[consul.SlotAgent]; name != "" {
		return fmt.Sprintf("%s: give the source of the %[2]s token those rules, and run regkeep rotate -name %[2]s",
			needs, name)
	}
	return needs + ": " + consul.HowToSetToken(consul.SlotAgent)
}

// storedAgentToken returns the token that the agent would start on, or the zero Token if that is not known.
func (e *checker) storedAgentToken() secret.Token {
	switch {
	case e.self.PersistsTokens && e.dataDir.Path != "":
		return e.dataDir.AgentToken()
	case !e.self.PersistsTokens && e.settings.AgentTokensFile != "":
		inFile, _ := slots.File{Path: e.settings.AgentTokensFile}.Read() // checkColdStart reports the error
		return inFile[consul.SlotAgent]
	}
	return secret.Token{}
}

func (e *checker) tryAgentToken(ctx context.Context, token secret.Token) {
	var lacking []consul.Right
	err := e.consul.Verify(ctx, token)
	if err == nil {
		everyService := consul.ReadOn(consul.AnyName)
		lacking, err = e.consul.Lacks(ctx, token, e.onNode("node", "write"), everyService)
	}
	switch {
	case errors.Is(err, secret.ErrDead) && e.storedAgentToken() != token: // it has just been rotated
		e.tryAgentToken(ctx, e.storedAgentToken())
	case errors.Is(err, secret.ErrDead):
		e.add(Problem, agentTokenCheck, "the Consul agent's own token is dead", e.agentTokenRemedy())
	case err != nil:
		e.add(Unknown, agentTokenCheck, "the Consul agent's own token could not be tried: "+err.Error(), "")
	case len(lacking) > 0:
		e.add(Problem, agentTokenCheck, fmt.Sprintf("the Consul agent's own token lacks %s:%s",
			lacking[0].Resource, lacking[0].Access), e.agentTokenRemedy())
	}
}

// checkNodeWritten compares the node's metadata, which the agent writes with its own token.
// It reads from the leader: with ACLs off, no other check notices that there is none.
func (e *checker) checkNodeWritten(ctx context.Context) {
	const unknown = "it is unknown whether the agent writes its node to the catalog: "
	cleanup := e.cleanup()
	if cleanup == nil {
		e.add(Unknown, agentTokenCheck, unknown+"there is no cleanup token to read that with", "")
		return
	}
	switch catalog, err := e.consul.Catalog(ctx, *cleanup, e.self.Node, consul.Consistent); {
	case err != nil:
		e.add(Unknown, agentTokenCheck, unknown+err.Error(), "")
	case catalog.Node == nil:
		e.add(Unknown, agentTokenCheck, unknown+"the node is not there, or the cleanup token may not read it", "")
	case !maps.Equal(catalog.Node.Meta, e.self.Meta):
		e.add(Warning, agentTokenCheck, "the agent has not written its node's metadata to the catalog: "+
			"unless it has only just started, its own token is dead or weak", e.agentTokenRemedy())
	}
}
