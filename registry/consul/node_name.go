package consul

import (
	"context"
	"errors"
	"fmt"
	"regexp"

	"regkeep/tokens/secret"
)

// WrongNodeError says that regkeep's settings, and so its tokens, are for another node than the agent's.
type WrongNodeError struct{ Settings, Agent string }

func (e *WrongNodeError) Error() string {
	return fmt.Sprintf("the settings are for the node %.200q, but the Consul agent is %.200q; "+
		"set node_name = %.200[2]q, and set the servers up for that name", e.Settings, e.Agent)
}

// CheckNode returns a *WrongNodeError if both names are known and differ. Case counts, as in Consul's ACL rules.
func CheckNode(settings, agent string) error {
	if settings == "" || agent == "" || settings == agent {
		return nil
	}
	return secret.Explained(&WrongNodeError{settings, agent})
}

// deniedAgent finds the node's name in a denial, which has it from Consul 1.12.
var deniedAgent = regexp.MustCompile(`lacks permission 'agent:read' on "([^"]+)"`)

// nameInDenial is "" if the error names no agent.
func nameInDenial(err error) string {
	if answer, ok := errors.AsType[*answerError](err); ok {
		if match := deniedAgent.FindStringSubmatch(answer.text); match != nil {
			return match[1]
		}
	}
	return ""
}

// NodeName finds the agent's name even with a token that lacks agent:read, as another node's does.
// If the agent does not show it, the error is that of Self.
func (c *Client) NodeName(ctx context.Context, token secret.Token) (string, error) {
	self, err := c.Self(ctx, token)
	if wrong, ok := errors.AsType[*WrongNodeError](err); ok {
		return wrong.Agent, nil
	}
	if !errors.Is(err, ErrDenied) {
		return self.Node, err
	}
	if name := nameInDenial(err); name != "" {
		return name, nil
	}
	// An older agent has it only in its checks. Without an answer there are none.
	checks, _ := get[map[string]struct{ Node string }](ctx, c, token, "list the agent's checks", "/v1/agent/checks")
	for _, check := range checks {
		if check.Node != "" {
			return check.Node, nil
		}
	}
	return "", err
}
