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
func (s *cleanupRig) warnsOnSync() error {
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
func (s *cleanupRig) forbidPassing(consul *cluster.Proxy) {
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
	for name, remove := range map[string]func(*cleanupRig) *cluster.Proxy{
		"daemon": func(s *cleanupRig) *cluster.Proxy {
			d := s.Agent.NewDaemon(s.flags("-grace", "200ms")...)
			s.forbidPassing(d.Consul)
			d.Start()
			d.WaitReady()
			return d.Consul
		},
		"cleanup": func(s *cleanupRig) *cluster.Proxy {
			d := s.startDaemon("-gc=false", "-grace", "200ms")
			s.forbidPassing(d.Consul)
			s.cleanup(0, "-apply", "-token-file", s.tokenFile, "-state-dir", d.StateDir)
			if err := none(s.consul.Requests("/v1/agent/service/register")); err != nil {
				s.t.Errorf("cleanup registered under a borrowed token: %v", err)
			}
			return d.Consul
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newCleanupRig(t, 1)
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

// blockCheckRemoval leaves the row of a check of the service "live", which the agent no longer has.
// From Consul 1.15 the agent removes it by itself.
func (s *cleanupRig) blockCheckRemoval(add, remove string, body object) {
	foreign := s.Mint(s.policy)
	s.Agent.Register(s.token, object{"ID": "live", "Name": "live"})
	s.Agent.As(foreign.Secret).Put(add, body)
	s.Revoke(foreign)
	s.Agent.Put(remove, nil)
}

func TestPromise4AnOwnersCheckOutlivesTheClearingOfItsTombstone(t *testing.T) {
	t.Parallel()
	s := newCleanupRig(t, 1)
	check := object{"ID": "disk", "Name": "disk", "ServiceID": "live", "TTL": "1h"}
	s.blockCheckRemoval("/v1/agent/check/register", "/v1/agent/check/deregister/disk", check)
	registerAgain := sync.OnceValue(func() error {
		return s.Agent.As(s.token.Secret).Do(http.MethodPut, "/v1/agent/check/register", check, nil)
	})
	d := s.startDaemon("-gc=false", "-grace", "200ms")
	d.Consul.Before("/v1/agent/service/register", func(cluster.Request) { _ = registerAgain() }) // It is checked below.

	s.cleanup(0, "-apply", "-token-file", s.tokenFile, "-state-dir", d.StateDir)

	if !s.Version.AtLeast("1.15") {
		d.WaitEvent("clear-tombstone", "disk")
	}
	d.WaitPass()
	if raced := len(d.Consul.Requests("/v1/agent/service/register")) > 0; raced == s.Version.AtLeast("1.15") {
		t.Fatalf("on Consul %s a tombstone was cleared: %t", s.Version, raced)
	}
	if err := registerAgain(); err != nil {
		t.Fatal(err)
	}
	var checks map[string]struct{ ServiceID string }
	s.Agent.Get("/v1/agent/checks", &checks)
	if checks["disk"].ServiceID != "live" {
		t.Errorf("the agent has the checks %v", checks)
	}
}

func TestTheTombstoneOfAMaintenanceModeIsLeftAlone(t *testing.T) {
	t.Parallel()
	s := newCleanupRig(t, 1)
	const path = "/v1/agent/service/maintenance/live?enable="
	s.blockCheckRemoval(path+"true", path+"false", nil)

	output := s.text(0, "-apply", "-token-file", s.tokenFile)

	if strings.Contains(output, "only the daemon") {
		t.Errorf("it was handed to the daemon:\n%s", output)
	}
	if row := s.Agent.Catalog().Checks["_service_maintenance:live"]; row != nil {
		t.Errorf("the catalog still has %v", row)
	}
}
