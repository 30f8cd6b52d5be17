package doctor

import (
	"context"
	"fmt"

	"regkeep/agent/internal/nodename"
	"regkeep/tokens/secret"
)

const nodeNameCheck = "node-name"

// checkNodeName returns false if the settings are for another node than the agent's. It also works
// without a token, since Vault may well refuse the roles of another node.
func (e *checker) checkNodeName(ctx context.Context) bool {
	if e.settings.Consul.NodeName == "" {
		return true
	}
	var held []secret.Token
	for _, t := range e.settings.Tokens() {
		if token := e.tokens[t.Name]; token != nil {
			held = append(held, *token)
		}
	}
	name, err := nodename.Ask(ctx, e.consul, held)
	if wrong := e.settings.CheckNode(name); wrong != nil {
		e.add(Problem, nodeNameCheck, wrong.Error(), "")
		return false
	}
	if err == nil {
		return true
	}
	if wrong := e.settings.CheckNode(nodename.Guess(e.settings)); wrong != nil {
		e.add(Problem, nodeNameCheck,
			fmt.Sprintf("the Consul agent does not say its name, and it seems that %v", wrong), "")
		return false
	}
	return true
}
