package integration

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"regkeep/integration/cluster"
)

// warnsOnSync makes the agent sync, and returns an error if it then logs a blocked write.
func (s *sweeper) warnsOnSync() error {
	const warning = "blocked by ACLs"
	before := strings.Count(s.Agent.Log(), warning)
	s.Agent.Register(s.token, object{"ID": "live", "Name": "live", "Meta": object{"nonce": cluster.UUID()}})
	if more := strings.Count(s.Agent.Log(), warning) - before; more > 0 {
		return fmt.Errorf("the agent logged %q %d more times", warning, more)
	}
	return nil
}

// forbidPassing fails the test if the tombstone is ever listed as healthy. It looks
// all the time, and once more while the deregistration is held up.
func (s *sweeper) forbidPassing(consul *cluster.Proxy) {
	look := func() {
		var passing []object
		if err := s.Server().Do(http.MethodGet, "/v1/health/service/regkeep-tombstone?passing", nil, &passing); err != nil || len(passing) > 0 {
			s.t.Errorf("passing tombstones: %v, %v", passing, err)
		}
	}
	consul.Before("/v1/agent/service/deregister/", func(cluster.Request) { look() })
	var done atomic.Bool
	var looking sync.WaitGroup
	looking.Go(func() {
		for !done.Load() && !s.t.Failed() {
			look()
		}
	})
	s.t.Cleanup(func() { done.Store(true); looking.Wait() })
}

func TestTombstonesAreCleared(t *testing.T) {
	t.Parallel()
	for name, remove := range map[string]func(*sweeper) *cluster.Proxy{
		"daemon": func(s *sweeper) *cluster.Proxy {
			d := s.Agent.NewDaemon(s.flags("-grace", "200ms")...)
			s.forbidPassing(d.Consul)
			d.Start()
			d.WaitReady()
			return d.Consul
		},
		"cleanup": func(s *sweeper) *cluster.Proxy {
			s.forbidPassing(s.consul)
			s.cleanup(0, "-apply", "-token-file", s.tokenFile)
			return s.consul
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newSweeper(t, 1)
			s.strand("web-1")
			s.Agent.Deregister("web-1")
			// From 1.15 the agent deletes with its own token, so there is nothing to clear.
			blocked := !s.Version.AtLeast("1.15")
			if err := s.warnsOnSync(); blocked != (err != nil) {
				t.Fatalf("Consul %s: %v", s.Version, err)
			}

			consul := remove(s)

			cluster.Eventually(t, "the warnings have stopped", func() error {
				return errors.Join(s.warnsOnSync(), s.Agent.ServicesAre("live"))
			})
			if err := s.warnsOnSync(); err != nil {
				t.Error(err)
			}
			if flashes := consul.Requests("/v1/agent/service/register"); blocked != (len(flashes) > 0) {
				t.Errorf("on Consul %s regkeep registered %v", s.Version, flashes)
			}
		})
	}
}
