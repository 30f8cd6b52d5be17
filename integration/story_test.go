package integration

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// story is the case that regkeep exists for: Nomad runs a job with a Consul token from Vault.
type story struct {
	*node
	vault *cluster.Vault
	nomad *cluster.Nomad
	lease string
}

func startStory(t *testing.T) *story {
	t.Helper()
	s := &story{node: newNode(t)}
	s.vault = s.StartVault()
	s.vault.AddRole("nomad", s.policy, time.Hour, time.Hour)
	s.renderToken()
	s.nomad = s.StartNomad(cluster.NomadOptions{ConsulToken: s.token.Secret})
	s.nomad.RunJob(cluster.ServiceJob("web"))
	cluster.Eventually(t, "the job's service is passing", func() error {
		var passing []object
		s.Server().Get("/v1/health/service/web?passing", &passing)
		if checks := s.Agent.Catalog().Checks; len(passing) != 1 || len(checks) != 2 {
			return fmt.Errorf("the checks are %v", checks)
		}
		return nil
	})
	return s
}

// renderToken does Vault Agent's job.
func (s *story) renderToken() {
	token, lease := s.vault.Creds("nomad")
	s.setToken(token)
	s.lease = lease
}

func (s *story) rotateAndRestartNomad() (oldLease string) {
	oldLease = s.lease
	s.renderToken()
	s.nomad.Restart(s.token.Secret)
	return oldLease
}

// stopJob returns once Nomad has deregistered the service at the agent.
func (s *story) stopJob() {
	s.nomad.StopJob("web")
	cluster.Eventually(s.t, "the agent has no services", func() error {
		var services object
		s.Agent.Get("/v1/agent/services", &services)
		if len(services) > 0 {
			return fmt.Errorf("it has %v", services)
		}
		return nil
	})
}

// leaveOrphan plays the whole story without regkeep, and checks how it ends.
func (s *story) leaveOrphan() {
	ids := s.Agent.Catalog().ServiceIDs()
	s.vault.RevokeLease(s.rotateAndRestartNomad())
	s.stopJob()
	if s.Version.AtLeast("1.15") { // These deregister with the agent's own token.
		s.Agent.WaitServices()
		return
	}
	cluster.Eventually(s.t, "the agent has tried to deregister", func() error {
		if !strings.Contains(s.Agent.Log(), "Service deregistration blocked by ACLs") {
			return errors.New("its log has no refusal")
		}
		return nil
	})
	cluster.Holds(s.t, aWhile, "the service is in the catalog", func() error { return s.Agent.ServicesAre(ids...) })
}

func (s *story) waitNothingLeft() {
	cluster.Eventually(s.t, "nothing of the job is in the catalog", func() error {
		catalog := s.Agent.Catalog()
		if len(catalog.Services) != 0 || len(catalog.Checks) != 1 || catalog.Checks["serfHealth"] == nil {
			return fmt.Errorf("it has %v", catalog)
		}
		return nil
	})
}

func TestNomadStoryWithoutRegkeep(t *testing.T) {
	t.Parallel()
	startStory(t).leaveOrphan()
}

func TestNomadStoryWithRegkeepThroughout(t *testing.T) {
	t.Parallel()
	s := startStory(t)
	d := s.startDaemon()

	oldLease := s.rotateAndRestartNomad()
	s.Agent.WaitAllOn(s.token)
	s.vault.RevokeLease(oldLease)
	s.stopJob()

	s.waitNothingLeft()
	d.WaitHealthy()
}

func TestNomadStoryWithRegkeepAfterwards(t *testing.T) {
	t.Parallel()
	s := startStory(t)
	s.leaveOrphan()

	d := s.startDaemon()

	s.waitNothingLeft()
	d.WaitHealthy()
}
