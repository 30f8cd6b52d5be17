//go:build soak

package chaos

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"strings"
	"time"

	"regkeep/integration/cluster"
)

type checkKind int

const (
	byTTL checkKind = iota
	byHTTP
	muted // a TTL check with one heartbeat after each registration, and no more
)

// owner is an application that registers one service by itself.
type owner struct {
	id      string
	check   checkKind
	sidecar bool
	// steady is for one that registers once and changes only its health, as each round ends.
	steady    bool
	tokenFile string

	node    *node
	health  *healthServer
	history []desiredState
}

// addOwners registers a node's services. Those named guest are covered by -adopt.
func (w *world) addOwners(n *node) {
	own := w.WriteFile(n.Node+"/own", w.Mint(cluster.RegistrationPolicy(n.Node)).Secret)
	n.owners = []*owner{
		{id: "steady", check: byHTTP, steady: true, tokenFile: n.sink},
		{id: "ttl-a", check: byTTL, tokenFile: n.sink},
		{id: "ttl-b", check: byTTL, tokenFile: n.sink},
		{id: "http-a", check: byHTTP, tokenFile: n.sink},
		{id: "http-b", check: byHTTP, tokenFile: n.sink},
		{id: "muted", check: muted, tokenFile: n.sink},
		{id: "mesh", check: byHTTP, sidecar: true, tokenFile: n.sink},
		{id: "guest-ttl", check: byTTL, tokenFile: n.guestFile},
		{id: "guest-http", check: byHTTP, tokenFile: n.guestFile},
		{id: "guest-own", check: byTTL, tokenFile: own},
		{id: "private", check: byHTTP, tokenFile: own},
	}
	for _, o := range n.owners {
		o.node, o.health, o.history = n, w.health, []desiredState{{}}
		w.must(o.register(passing))
	}
}

func (o *owner) last() desiredState { return o.history[len(o.history)-1] }

// churn changes the service every few seconds until ctx ends.
func (o *owner) churn(ctx context.Context, random *rand.Rand) error {
	if o.steady {
		<-ctx.Done()
		return o.flip(random)
	}
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(between(random, time.Second, 7*time.Second)):
		}
		var err error
		switch choice := random.IntN(10); {
		case !o.last().registered || choice < 2:
			err = o.register([]string{passing, critical}[choice%2])
		case choice < 4:
			err = o.deregister()
		case choice < 6 || o.check == muted:
			err = o.maintain(!o.last().maintenance)
		default:
			err = o.flip(random)
		}
		if err != nil {
			return err
		}
	}
}

func between(random *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(random.Int64N(int64(most-least)))
}

// record runs a change, and adds the new state to the history with the time that the change took.
func (o *owner) record(change func(*desiredState) error) error {
	next := o.last()
	next.begun = time.Now()
	err := change(&next)
	next.done = time.Now()
	o.history = append(o.history, next)
	return err
}

func (o *owner) register(status string) error {
	return o.record(func(s *desiredState) (err error) {
		s.registered, s.status = true, status
		s.revision++
		s.token, err = o.put("service/register", o.definition(s.revision))
		if err != nil {
			return err
		}
		if o.check == muted {
			s.status, status = critical, passing
		}
		return o.report(status)
	})
}

func (o *owner) deregister() error {
	return o.record(func(s *desiredState) error {
		s.registered, s.maintenance = false, false
		// After a restart an old Consul has forgotten that the sidecar goes with its parent.
		for _, part := range o.parts(s.revision) {
			if _, err := o.put("service/deregister/"+part.ID, nil); err != nil {
				return err
			}
		}
		return nil
	})
}

func (o *owner) maintain(enable bool) error {
	return o.record(func(s *desiredState) error {
		s.maintenance = enable
		_, err := o.put(fmt.Sprintf("service/maintenance/%s?enable=%t", o.id, enable), nil)
		return err
	})
}

func (o *owner) flip(random *rand.Rand) error {
	return o.record(func(s *desiredState) error {
		failing := []string{warning, critical}[random.IntN(2)]
		if s.status == passing {
			s.status = failing
		} else {
			s.status = passing
		}
		return o.report(s.status)
	})
}

func (o *owner) report(status string) (err error) {
	if o.check == byHTTP {
		o.health.statuses.Store(o.healthPath(), status)
	} else {
		_, err = o.put("check/update/"+o.id+"-check", object{"Status": status})
	}
	return err
}

// repeat sends the last desired state again.
func (o *owner) repeat() error {
	desired := o.last()
	if !desired.registered {
		return o.deregister()
	}
	if err := o.register(desired.status); err != nil {
		return err
	}
	return o.maintain(desired.maintenance)
}

// put retries until the agent takes a request, and returns the token that it took.
func (o *owner) put(path string, body any) (cluster.Token, error) {
	retry := time.NewTicker(300 * time.Millisecond)
	defer retry.Stop()
	for deadline := time.Now().Add(faultsFor + 2*cluster.Patience); ; <-retry.C {
		secret, err := os.ReadFile(o.tokenFile)
		if err != nil {
			return cluster.Token{}, err
		}
		o.node.reloading.RLock()
		err = o.node.As(string(secret)).Do(http.MethodPut, "/v1/agent/"+path, body, nil)
		o.node.reloading.RUnlock()
		if err == nil || strings.HasPrefix(path, "service/deregister/") && strings.Contains(err.Error(), "Unknown service") {
			return cluster.Token{Secret: string(secret)}, nil
		}
		if refusal, ok := errors.AsType[*cluster.StatusError](err); ok && refusal.Code == http.StatusBadRequest || time.Now().After(deadline) {
			return cluster.Token{}, fmt.Errorf("the owner of %s on %s gave up: %w", o.id, o.node.Node, err)
		}
	}
}
