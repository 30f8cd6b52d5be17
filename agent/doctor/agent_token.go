package doctor

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"regkeep/agent/internal/slots"
	"regkeep/reconcile/orphan"
	"regkeep/registry/consul"
	"regkeep/tokens"
	"regkeep/tokens/secret"
)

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
		e.add(Warning, agentTokenCheck, "this Consul version removes orphans with the agent's own token, and has not: "+
			"that token may be dead or weak", remedy)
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
		everyService := consul.Right{Resource: "service", Segment: anyService, Access: "read"}
		lacking, err = e.consul.Lacks(ctx, token, e.onNode("node", "write"), everyService)
	}
	switch {
	case errors.Is(err, tokens.ErrDead) && e.storedAgentToken() != token: // it has just been rotated
		e.tryAgentToken(ctx, e.storedAgentToken())
	case errors.Is(err, tokens.ErrDead):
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
