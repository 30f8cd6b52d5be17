package consul

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"sync/atomic"
	"time"

	"github.com/hashicorp/consul/api"

	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

const replicationPath = "/v1/acl/replication"

const (
	// askPrimaryFor bounds a question to the primary datacenter, which may be behind a dead link.
	askPrimaryFor = 3 * time.Second
	// Replication is asked about rarely, since every node asks the leader. A failure is asked about
	// again before it is reported: the servers retry after 2 s, and an election is no trouble.
	replicationEvery, replicationConfirmAfter, stoppedReplicationEvery = time.Minute, 3 * time.Second, 15 * time.Second
)

// Replication is how a secondary datacenter's copy of the ACLs stands. It is zero in the primary.
type Replication struct {
	Source      string
	LastSuccess time.Time
	// Trouble says why the copy is not kept up to date, and what to do. It is "" if it is.
	Trouble string
}

// datacenter is what the agent's answers have shown of its datacenter.
type datacenter struct {
	// Neither is set until the agent has answered.
	primary, secondary atomic.Bool
	trouble            atomic.Value // a string, from WatchReplication
}

func (d *datacenter) note(secondary bool) {
	d.primary.Store(!secondary)
	d.secondary.Store(secondary)
}

// Replication asks the leader how ACL replication stands. It needs no token.
func (c *Client) Replication(ctx context.Context) (Replication, error) {
	status, err := get[api.ACLReplicationStatus](ctx, c, secret.Token{}, "ask about ACL replication", replicationPath)
	if errors.Is(err, errACLsOff) {
		return Replication{}, nil
	} else if err != nil || status.SourceDatacenter == "" {
		return Replication{}, err
	}
	c.datacenter.note(true)
	r := Replication{Source: status.SourceDatacenter, LastSuccess: status.LastSuccess}
	if status.Running && !status.LastSuccess.IsZero() && !status.LastError.After(status.LastSuccess) {
		return r, nil
	}
	r.Trouble = "ACL replication from " + r.Source + " has stopped, so new tokens do not work here, and revoked ones do; "
	if c.reaches(ctx, r.Source) {
		r.Trouble += `this datacenter's servers need a live replication token with acl = "write": on each, ` +
			HowToSetToken(SlotReplication)
	} else {
		r.Trouble += "the primary datacenter cannot be reached; " + reachPrimary
	}
	if status.LastErrorMessage != "" { // old versions do not say
		r.Trouble += fmt.Sprintf("; the servers say: %.200s", status.LastErrorMessage)
	}
	return r, nil
}

// reaches reports whether another datacenter's leader answers.
func (c *Client) reaches(ctx context.Context, datacenter string) bool {
	ctx, cancel := context.WithTimeout(ctx, askPrimaryFor)
	defer cancel()
	_, err := get[struct{}](ctx, c, secret.Token{}, "ask the primary datacenter",
		replicationPath+"?dc="+url.QueryEscape(datacenter))
	return err == nil
}

// unlessUnreplicated returns dead, the servers' word that they do not know a token, unless that is
// only because replication has stopped. Such a token is not replaced, since the next would fare no better.
func (c *Client) unlessUnreplicated(ctx context.Context, token secret.Token, dead error) error {
	if !c.datacenter.secondary.Load() {
		return dead
	}
	ctx, cancel := context.WithTimeout(ctx, askPrimaryFor)
	defer cancel()
	r, err := c.Replication(ctx)
	if err != nil || r.Trouble == "" {
		return dead
	}
	if _, err := c.lifetimeIn(ctx, r.Source, token); err != nil {
		return dead
	}
	return secret.Explained(fmt.Errorf("only %s knows it: %s", r.Source, r.Trouble))
}

// WatchReplication keeps ReplicationTrouble up to date until ctx ends, and calls changed when that is
// another. It sends nothing once the agent has said that it is in the primary datacenter.
func (c *Client) WatchReplication(ctx context.Context, changed func()) {
	suspected := false
	for pause := replicationConfirmAfter; wait.Sleep(ctx, pause); {
		pause = replicationEvery
		if c.datacenter.primary.Load() {
			continue
		}
		r, err := c.Replication(ctx)
		switch {
		case err != nil: // the controller reports an agent or servers that do not answer
			pause = stoppedReplicationEvery
			continue
		case r.Trouble == "":
			suspected = false
		case !suspected:
			suspected, pause = true, replicationConfirmAfter
			continue
		default:
			pause = stoppedReplicationEvery
		}
		if r.Trouble != c.ReplicationTrouble() {
			c.datacenter.trouble.Store(r.Trouble)
			changed()
		}
	}
}

// ReplicationTrouble is the Replication.Trouble that WatchReplication last confirmed.
func (c *Client) ReplicationTrouble() string {
	trouble, _ := c.datacenter.trouble.Load().(string)
	return trouble
}

// Primary asks the primary datacenter about tokens. It is for the token with which a secondary
// datacenter replicates ACLs: while that token is dead, the secondary learns neither of its
// end nor of its successor.
type Primary struct{ *Client }

// Lifetime is Client.Lifetime at the datacenter that this one replicates from, if there is one.
func (p Primary) Lifetime(ctx context.Context, token secret.Token) (life secret.Lifetime, err error) {
	status, err := get[struct{ SourceDatacenter string }](ctx, p.Client, secret.Token{}, "ask for the primary datacenter", replicationPath)
	if err != nil {
		return life, err
	}
	if status.SourceDatacenter == "" {
		return p.Client.Lifetime(ctx, token)
	}
	return p.lifetimeIn(ctx, status.SourceDatacenter, token)
}

// lifetimeIn asks the leader of a datacenter about a token.
func (c *Client) lifetimeIn(ctx context.Context, dc string, token secret.Token) (secret.Lifetime, error) {
	query := api.QueryOptions{Datacenter: dc, RequireConsistent: true}
	found, err := c.lookUp(ctx, token, "look up the token in "+dc, query)
	return found.Lifetime, err
}

// Accepts does not ask the agent, which learns of the token only after that is in its slot.
func (Primary) Accepts(context.Context, secret.Token) error { return nil }
