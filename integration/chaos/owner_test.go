//go:build soak

package chaos

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"regkeep/integration/cluster"
)

type checkKind int

const (
	byTTL checkKind = iota
	muted           // a TTL check with one heartbeat after each registration, and no more
	byHTTP
	byScript
	byAlias
	// These know no warning.
	byTCP
	byUDP
	byGRPC
	byH2Ping
)

type habit int

const (
	churns    habit = iota
	flipsOnce       // registers once, and changes only its health, as each round ends
	staysPut
)

// ownerMark is a parameter that tells an owner's request through the gateway from one of regkeep's.
const ownerMark = "owner"

// owner is an application that registers one service by itself.
type owner struct {
	id        string
	check     checkKind
	aliasOf   *owner
	sidecar   bool
	habit     habit
	tokenFile string // the gateway's key file has it use the gateway
	role      string // a part of the description of each token that regkeep may put it on

	node    *node
	health  *healthServer
	port    port
	script  string
	history []desiredState
	// steps goes up as each change begins and ends, so it is odd during one. The checker reads it at any time.
	steps atomic.Int64
}

func (o *owner) last() desiredState { return o.history[len(o.history)-1] }

// churn changes the service every few seconds until ctx ends.
func (o *owner) churn(ctx context.Context, random *rand.Rand) error {
	switch o.habit {
	case staysPut:
		return nil
	case flipsOnce:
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
		case choice < 6 || o.check == muted || o.check == byAlias:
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
	o.steps.Add(1)
	defer o.steps.Add(1)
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
		if o.check >= byTCP {
			failing = critical
		}
		if s.status == passing {
			s.status = failing
		} else {
			s.status = passing
		}
		return o.report(s.status)
	})
}

func (o *owner) report(status string) (err error) {
	switch o.check {
	case byTTL, muted:
		_, err = o.put("check/update/"+o.id+"-check", object{"Status": status})
	case byHTTP:
		o.health.statuses.Store(o.healthPath(), status)
	case byScript:
		err = os.WriteFile(o.script, fmt.Append(nil, "exit ", slices.Index([]string{passing, warning, critical}, status)), 0o600)
	case byTCP, byUDP, byGRPC, byH2Ping:
		err = o.port.set(status == passing)
	}
	return err
}

// repeat sends a desired state again.
func (o *owner) repeat(desired desiredState) error {
	if !desired.registered {
		return o.deregister()
	}
	if err := o.register(desired.status); err != nil {
		return err
	}
	return o.maintain(desired.maintenance)
}

// put sends a request to the node and then to its twin. It returns the token that the node took.
func (o *owner) put(path string, body any) (cluster.Token, error) {
	token, err := o.putAt(o.node.Agent, o.tokenFile, path, body)
	if err == nil {
		_, err = o.putAt(o.node.twin.Agent, o.node.twin.tokenFile, path, body)
	}
	return token, err
}

// putAt retries until an agent takes a request, and returns the token that it took.
func (o *owner) putAt(agent *cluster.Agent, tokenFile, path string, body any) (cluster.Token, error) {
	retry := time.NewTicker(300 * time.Millisecond)
	defer retry.Stop()
	for deadline := time.Now().Add(faultsFor + 2*cluster.Patience); ; <-retry.C {
		secret, err := os.ReadFile(tokenFile)
		if err != nil {
			return cluster.Token{}, err
		}
		client := agent.As(string(secret))
		if tokenFile == o.node.keyFile {
			client.URL = "http://" + o.node.gateway
		}
		target, query, _ := strings.Cut(path, "?")
		o.node.reloading.RLock()
		err = client.Do(http.MethodPut, "/v1/agent/"+target+"?"+ownerMark+"&"+query, body, nil)
		o.node.reloading.RUnlock()
		if err == nil || strings.HasPrefix(path, "service/deregister/") && strings.Contains(err.Error(), "Unknown service") {
			return cluster.Token{Secret: string(secret)}, nil
		}
		if refusal, ok := errors.AsType[*cluster.StatusError](err); ok && refusal.Code == http.StatusBadRequest || time.Now().After(deadline) {
			return cluster.Token{}, fmt.Errorf("the owner of %s on %s gave up: %w", o.id, agent.Node, err)
		}
	}
}
