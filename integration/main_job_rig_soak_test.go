//go:build soak

package integration

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// mixedNode has one check of each kind, and all of them follow healthy.
type mixedNode struct {
	*cluster.Cluster
	t          *testing.T
	daemon     *cluster.Daemon
	vaultProxy *cluster.Proxy
	nomad      *cluster.Nomad
	owner      cluster.Client // through the gateway
	lasting    cluster.Token  // the remote alias check's

	healthy    atomic.Bool
	script     string
	nomadCheck string
	deadSince  time.Time
}

func startMixedNode(t *testing.T) *mixedNode {
	t.Helper()
	m := &mixedNode{t: t, Cluster: cluster.Start(t, cluster.Options{Config: map[string]string{"client-1": "enable_script_checks = true"}})}
	m.script = m.WriteFile("check.sh", fmt.Sprintf("#!/bin/sh\ngrep -q passing '%s' || exit 2\n", m.Path("health")))
	if err := os.Chmod(m.script, 0o700); err != nil {
		t.Fatal(err)
	}
	m.setHealth(true)
	m.daemon = m.Agent.NewDaemon()
	m.registerRemoteAlias()
	m.startBystander()
	m.startDaemonAndNomad()
	m.registerServices()
	return m
}

func statusWord(healthy bool) string {
	if healthy {
		return "passing"
	}
	return "critical"
}

func (m *mixedNode) setHealth(healthy bool) {
	m.healthy.Store(healthy)
	m.WriteFile("health", statusWord(healthy))
	m.Server().Put("/v1/catalog/register", object{
		"Node": "far", "Address": m.Server().Host, "Service": object{"ID": "db", "Service": "db"},
		"Check": object{"CheckID": "db", "Name": "db", "ServiceID": "db", "Status": statusWord(healthy)},
	})
}

// followedChecks returns the IDs of the checks that follow healthy, by kind.
func (m *mixedNode) followedChecks() map[string]string {
	return map[string]string{
		"HTTP": "http", "TTL": "ttl", "Consul script": "script", "Nomad script": m.nomadCheck,
		"local alias": "local-alias", "remote alias": "remote-alias", "beside the remote alias": "remote-http", "sidecar": "sidecar-http",
	}
}

func (m *mixedNode) startBackend() (url string) {
	backend := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if !m.healthy.Load() {
			w.WriteHeader(http.StatusInternalServerError)
		}
	}))
	m.t.Cleanup(backend.Close)
	return backend.URL
}

// A check with AliasNode cannot move without stalling the agent, and nobody can
// follow it once its token has ended. So it starts on a token that lasts, and that
// regkeep has held: it is in scope, and due to move at every rotation.
func (m *mixedNode) registerRemoteAlias() {
	m.lasting = m.Mint(`service_prefix "" { policy = "write" }
node_prefix "" { policy = "write" }
agent_prefix "" { policy = "read" }`)
	m.Agent.Register(m.lasting, object{"Name": "remote", "Checks": []object{
		{"CheckID": "remote-alias", "AliasNode": "far", "AliasService": "db"},
		{"CheckID": "remote-http", "HTTP": m.startBackend(), "Interval": "1s"},
	}})
	m.daemon.Flags = []string{"-token-file", m.WriteFile("lasting-token", m.lasting.Secret)}
	m.daemon.Start()
	m.daemon.WaitStatus("the remote alias is in scope", func(s cluster.Status) bool { return s.Ready && s.Entry("remote").InScope })
	m.daemon.Stop()
}

func (m *mixedNode) startDaemonAndNomad() {
	vault := m.StartVault()
	m.vaultProxy = m.StartProxy(vault.URL)
	roleID, secretID := vault.NewAppRole(time.Hour, 24*time.Hour, "web", "cleanup")
	gateway, key := m.ClaimHost()+":18502", m.Secret("the gateway key", cluster.UUID())
	m.daemon.Flags = []string{
		"-vault-addr", m.vaultProxy.URL, "-vault-role-id-file", m.WriteFile("role-id", roleID), "-vault-secret-id-file", m.WriteFile("secret-id", secretID),
		"-vault-creds", vault.AddRole("web", cluster.RegistrationPolicy(m.Agent.Node), mainJobLease, mainJobLease),
		"-cleanup-vault-creds", vault.AddRole("cleanup", cluster.CleanupPolicy(m.Agent.Node), mainJobLease, mainJobLease),
		"-gateway", gateway, "-gateway-key-file", m.WriteFile("gateway-key", key), "-token-sink", m.Path("sink"), "-adopt", "_nomad-*",
	}
	// Nomad's address is known only once it runs, and it runs only behind the gateway.
	m.daemon.Start()
	m.daemon.WaitReady()
	m.nomad = m.StartNomad(cluster.NomadOptions{ConsulAddr: gateway, ConsulToken: key})
	m.daemon.Stop()
	m.daemon.Flags = append(m.daemon.Flags, "-nomad-addr", m.nomad.URL)
	m.daemon.Start()
	m.daemon.WaitReady()
	m.owner = m.Agent.As(key)
	m.owner.URL = "http://" + gateway
}

func (m *mixedNode) register(definition object) {
	m.t.Helper()
	m.owner.Put("/v1/agent/service/register", definition)
}

func (m *mixedNode) registerServices() {
	backend := m.startBackend()
	m.nomad.RunJob(strings.Replace(cluster.ServiceJob("job"), "/bin/true", m.script, 1))
	cluster.Eventually(m.t, "the job has its check", func() error {
		for id, check := range m.Agent.Catalog().Checks {
			if check["ServiceName"] == "job" {
				m.nomadCheck = id
				return nil
			}
		}
		return errors.New("it has none")
	})
	m.register(object{"Name": "http", "Check": object{"CheckID": "http", "HTTP": backend, "Interval": "1s"}})
	m.register(object{"Name": "ttl", "Check": object{"CheckID": "ttl", "TTL": "10s"}})
	m.repeat(500*time.Millisecond, func() {
		// A heartbeat that is lost for good shows as a frozen check.
		_ = m.owner.Do(http.MethodPut, "/v1/agent/check/update/ttl", object{"Status": statusWord(m.healthy.Load())}, nil)
	})
	m.register(object{"Name": "local", "Check": object{"CheckID": "local-alias", "AliasService": "http"}})
	m.register(object{"Name": "front", "Port": 8080, "Connect": object{"SidecarService": object{
		"Proxy":  object{"Upstreams": []object{{"DestinationName": "db", "LocalBindPort": 9191}}},
		"Checks": []object{{"CheckID": "sidecar-http", "Name": "listening", "HTTP": backend, "Interval": "1s"}},
	}}})
	// The gateway refuses script checks, so this owner reads the sink.
	cluster.Eventually(m.t, "the script check is registered", func() error {
		return m.Agent.As(m.ReadToken(m.Path("sink")).Secret).Do(http.MethodPut, "/v1/agent/service/register",
			object{"Name": "script", "Check": object{"CheckID": "script", "Args": []string{m.script}, "Interval": "1s"}}, nil)
	})
	m.deadSince = time.Now()
	m.register(object{"Name": "dead", "Check": object{
		"CheckID": "dead", "HTTP": "http://" + m.ClaimHost() + ":1", "Interval": "1s", "DeregisterCriticalServiceAfter": "1m",
	}})
	m.Agent.WaitCheck("dead", "critical")
	m.changeHealth(true, map[string]time.Duration{})
}

// repeat calls f at each interval until the test ends.
func (m *mixedNode) repeat(interval time.Duration, f func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		for ticks := time.Tick(interval); ; {
			select {
			case <-ctx.Done():
				return
			case <-ticks:
				f()
			}
		}
	})
	m.t.Cleanup(func() {
		cancel()
		running.Wait()
	})
}

// startBystander runs a service with a token of its own, which talks to the agent directly.
func (m *mixedNode) startBystander() {
	token := m.Mint(`service "bystander" { policy = "write" }`)
	m.Agent.Register(token, object{"Name": "bystander", "Check": object{"CheckID": "bystander", "TTL": "5s", "Status": "passing"}})
	times := &heartbeatTimes{}
	// Cleanups run in reverse, so this one has the last heartbeat, also after a failure.
	m.t.Cleanup(func() { times.report(m.t) })
	m.repeat(100*time.Millisecond, func() {
		sent := time.Now()
		err := m.Agent.As(token.Secret).Do(http.MethodPut, "/v1/agent/check/pass/bystander", nil, nil)
		times.took, times.err = append(times.took, time.Since(sent)), errors.Join(times.err, err)
	})
}

// heartbeatTimes is how long each heartbeat took.
type heartbeatTimes struct {
	took []time.Duration
	err  error
}

func (h *heartbeatTimes) report(t *testing.T) {
	if len(h.took) == 0 {
		t.Error("the bystander sent no heartbeat")
		return
	}
	slices.Sort(h.took)
	slowest := h.took[len(h.took)-1]
	t.Logf("the bystander's %d heartbeats: median %s, slowest %s", len(h.took), h.took[len(h.took)/2], slowest)
	if slowest > time.Second || h.err != nil {
		t.Errorf("a bystander's heartbeat was held up for more than a second, or failed: %s, %v", slowest, h.err)
	}
}
