package consul

import (
	"context"
	"errors"
	"net/http"
	"regexp"
	"time"

	"github.com/hashicorp/consul/api"

	"regkeep/tokens/secret"
)

// outageWithin bounds each question about an outage. A server answers them from its memory.
const outageWithin = 2 * time.Second

var (
	errNoLeader      = errors.New("the Consul servers have no leader, as when they have lost their quorum")
	errServersSilent = errors.New("the Consul agent answers, but no leader of its servers does, as when they have lost their quorum")
)

// noSessionPath is a read that costs the leader next to nothing, and needs no right.
const noSessionPath = "session/info/00000000-0000-0000-0000-000000000000"

// serverFault matches what the agent says when it cannot pass a request on.
var serverFault = regexp.MustCompile(`(?i)no known consul servers|no cluster leader|rpc error`)

// ServerOutage returns why the servers can take no write. It is nil if they have a leader,
// and also if the agent is what fails.
//
// It needs no token, and does not wait for the agent's lock on its entries. The agent holds
// that for seconds at a time while it cannot publish a change, and then looks stuck itself.
func (c *Client) ServerOutage(ctx context.Context) error {
	asking, cancel := context.WithTimeout(ctx, outageWithin)
	defer cancel()
	const op = "ask for the leader of the Consul servers"
	leader, err := get[string](asking, c, secret.Token{}, op, "/v1/status/leader")
	if err == nil && leader != "" { // a follower goes on naming a leader for seconds after it has gone
		_, err = get[[]struct{}](asking, c, secret.Token{}, op, "/v1/"+noSessionPath+"?consistent")
	}
	answer, answered := errors.AsType[*answerError](err)
	switch {
	case err == nil && leader == "":
		return errNoLeader
	case answered && serverFault.MatchString(answer.text):
		return err
	case errors.Is(err, context.DeadlineExceeded) && c.agentAnswers(ctx):
		return errServersSilent
	}
	return nil
}

// agentAnswers asks for a page that the agent serves without the servers. Any status will do.
func (c *Client) agentAnswers(ctx context.Context) bool {
	ctx, cancel := under(context.WithValue(ctx, uncountedKey{}, true), secret.Token{}, outageWithin)
	defer cancel()
	_, _, err := c.send(ctx, http.MethodGet, "/", nil)
	_, answered := errors.AsType[api.StatusError](err)
	return err == nil || answered
}
