package integration

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// secured is a node where regkeep reaches Consul, Vault and Nomad over mutual TLS.
type secured struct {
	*lead
	durable *cluster.DurableVault
	nomad   *cluster.Nomad
	// addrs are the servers' HTTPS addresses, by the prefix of their flags.
	addrs map[string]string
	// login is the flags that get regkeep its tokens.
	login     []string
	deadAlloc string
}

func startSecured(t *testing.T) *secured {
	t.Helper()
	s := &secured{lead: &lead{node: newOrphanNode(t, 1)}}
	s.durable = s.StartDurableVault()
	s.vault, s.sink = s.durable.Vault, s.Path("sink")
	// With a token that cannot deregister, Nomad leaves the dead allocation's services to regkeep.
	s.nomad = s.StartNomad(cluster.NomadOptions{ConsulToken: s.ReadToken(s.cleanupFile).Secret, ACLs: true})
	s.login = append(s.tokenLogin("web"), "-vault-creds", s.vault.AddRole("web", s.policy, time.Hour, time.Hour),
		"-cleanup-token-file", s.cleanupFile, "-nomad-token-file", s.WriteFile("nomad-token", s.nomad.Mint(s.Regkeep("init", "policy-nomad").Stdout)))

	job := s.nomad.Submit(`
job "once" {
  type        = "batch"
  datacenters = ["dc1"]
  task "once" {
    driver = "raw_exec"
    config { command = "/bin/true" }
  }
}`)
	cluster.Eventually(t, "the job has run", func() error {
		allocs := s.nomad.Allocations(job)
		if len(allocs) != 1 || allocs[0].ClientStatus != "complete" {
			return fmt.Errorf("its allocations are %v", allocs)
		}
		s.deadAlloc = allocs[0].ID
		return nil
	})
	return s
}

// trustOnly restarts the servers with certificates from ca, and has them refuse every other client.
func (s *secured) trustOnly(ca *cluster.CA) {
	s.t.Helper()
	s.addrs = map[string]string{"consul": s.Agent.RequireTLS(ca), "vault": s.durable.RequireTLS(ca), "nomad": s.nomad.RequireTLS(ca)}
}

// enrol replaces regkeep's TLS files with ones from ca.
func (s *secured) enrol(ca *cluster.CA) cluster.KeyPair {
	s.t.Helper()
	pair := ca.IssueClient()
	s.WriteFile("ca.pem", s.ReadFile(ca.File))
	s.WriteFile("cert.pem", s.ReadFile(pair.CertFile))
	s.WriteFile("key.pem", s.ReadFile(pair.KeyFile))
	return pair
}

// flags returns regkeep's flags for all three servers. Of a repeated flag the last counts.
func (s *secured) flags(extra ...string) []string {
	flags := append(slices.Clone(s.login), "-grace", "100ms")
	for name, addr := range s.addrs {
		flags = append(flags, "-"+name+"-addr", addr, "-"+name+"-ca-file", s.Path("ca.pem"),
			"-"+name+"-cert-file", s.Path("cert.pem"), "-"+name+"-key-file", s.Path("key.pem"))
	}
	return append(flags, extra...)
}

func (s *secured) cleanup(extra ...string) cluster.Result {
	s.t.Helper()
	return s.Regkeep(append([]string{"cleanup", "-apply"}, s.flags(extra...)...)...)
}

// leaveDeadService registers a service that only Nomad can show to be an orphan.
func (s *secured) leaveDeadService(suffix string) string {
	s.t.Helper()
	id := "_nomad-task-" + s.deadAlloc + "-once-" + suffix
	s.Agent.RegisterPassing(s.token, id)
	return id
}

// rotateAndClean has the daemon rotate and remove an orphan, and the command remove another.
func (s *secured) rotateAndClean(round string) {
	s.t.Helper()
	s.rotateFromVault()

	byDaemon := "_nomad-task-" + s.deadAlloc + "-once-" + round
	s.Agent.Register(s.token, object{"ID": byDaemon, "Name": "web"})
	s.daemon.WaitEvent("delete", byDaemon)
	s.Agent.WaitServices("web-1", "web-2")

	id := s.leaveDeadService(round + "-by-command")
	wantRemoved(s.t, s.cleanup("-json"), "dead-alloc", id)
	s.Agent.WaitServices("web-1", "web-2")
	s.daemon.WaitHealthy()
}

// rotateFromVault fails unless the entries move to a new lease and the old one is revoked.
func (l *lead) rotateFromVault() {
	l.t.Helper()
	old := l.ReadToken(l.sink)
	l.daemon.Rotate("-revoke-now")
	l.Agent.WaitAllOn(l.waitTokenAfter(old))
	l.WaitRevoked(old)
}

// wantRemoved expects `cleanup -apply -json` to have removed exactly one orphan.
func wantRemoved(t *testing.T, result cluster.Result, kind, id string) {
	t.Helper()
	var found struct{ Orphans []cluster.Orphan }
	if err := json.Unmarshal([]byte(result.Stdout), &found); err != nil || result.Code != 0 || len(found.Orphans) != 1 {
		t.Fatalf("want one orphan removed, got %s", result)
	}
	if o := found.Orphans[0]; o.Kind != kind || o.ServiceID != id || o.Result != "removed" {
		t.Fatalf("want %s removed as %s, got %+v", id, kind, o)
	}
}

func TestMutualTLSAcrossACertificateChange(t *testing.T) {
	startEarly(t, changeEveryCertificate)
}

func changeEveryCertificate(t *testing.T) {
	s := startSecured(t)
	oldCA, newCA := s.NewCA(), s.NewCA()
	s.trustOnly(oldCA)
	oldPair := s.enrol(oldCA)
	s.daemon = s.Agent.NewDaemon(s.flags("-token-sink", s.sink, "-exclude", "*-by-command")...)
	s.daemon.ConsulAddr = s.addrs["consul"]
	s.start()
	s.rotateAndClean("before")

	s.trustOnly(newCA)
	s.daemon.WaitStatus("regkeep says that it does not trust Consul", func(status cluster.Status) bool {
		return slices.ContainsFunc(status.Problems, func(p cluster.Problem) bool { return strings.Contains(p.Message, "-consul-ca-file") })
	})
	s.enrol(newCA)
	s.daemon.WaitHealthy()
	s.rotateAndClean("after")

	// The same command again, but each time with one server set up wrongly.
	id := s.leaveDeadService("refused-by-command")
	for name, addr := range s.addrs {
		result := s.cleanup("-"+name+"-addr", strings.Replace(addr, "https:", "http:", 1))
		if result.Code != 1 || !strings.Contains(result.Stdout+result.Stderr, "-"+name+"-addr with https://") {
			t.Errorf("without TLS for %s, want exit code 1 and the flag, got %s", name, result)
		}
		result = s.cleanup("-"+name+"-ca-file", oldCA.File)
		said := result.Stdout + result.Stderr
		if result.Code != 1 || !strings.Contains(said, "unknown authority") || !strings.Contains(said, "-"+name+"-ca-file") {
			t.Errorf("with the wrong CA for %s, want exit code 1, the cause and the flag, got %s", name, result)
		}
		// Under TLS 1.3 the refusal may arrive as a closed connection, so the wording varies.
		result = s.cleanup("-"+name+"-cert-file", oldPair.CertFile, "-"+name+"-key-file", oldPair.KeyFile)
		if result.Code != 1 {
			t.Errorf("with the old certificate for %s, want exit code 1, got %s", name, result)
		}
	}
	wantRemoved(t, s.cleanup("-json"), "dead-alloc", id)
	if leases := s.vault.Leases("web"); len(leases) != 1 {
		t.Errorf("want only the daemon's lease left, got %v", leases)
	}
}
