package integration

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
	"regkeep/integration/envoy"
)

// meshNode is a node with an xDS port. regkeep gets its token from Vault, and has both gateways.
type meshNode struct {
	*cluster.Cluster
	t      testing.TB
	gate   *gate
	daemon *cluster.Daemon
	// agentXDS and gatewayXDS are values for -grpc-addr.
	agentXDS, gatewayXDS string
	changes              int
}

// newMeshNode prepares the daemon. With a ca, the agent's xDS port has TLS.
func newMeshNode(t testing.TB, lease time.Duration, ca func(*cluster.Sandbox) *cluster.CA) *meshNode {
	t.Helper()
	c := cluster.Start(t, cluster.Options{})
	m := &meshNode{Cluster: c, t: t, gate: newGate(t, c.Sandbox), gatewayXDS: "unix://" + c.Path("grpc.sock")}
	vault := c.StartVault()
	creds := vault.AddRole("mesh", cluster.RegistrationPolicy(c.Agent.Node)+`node_prefix "" { policy = "read" }`, lease, lease)
	m.daemon = c.Agent.NewDaemon(append(m.gate.flags(), "-vault-addr", vault.URL, "-vault-creds", creds,
		"-vault-token-file", c.WriteFile("vault-token", vault.NewToken(time.Hour, "mesh")), "-gc=false")...)
	var authority *cluster.CA
	if ca != nil {
		authority = ca(c.Sandbox)
		m.daemon.Env = []string{"CONSUL_CACERT=" + authority.File}
	}
	m.agentXDS = c.Agent.ServeXDS(authority)
	return m
}

func (m *meshNode) start(flags ...string) {
	m.t.Helper()
	m.daemon.Flags = append(append(m.daemon.Flags, "-gateway-grpc", m.gatewayXDS), flags...)
	m.daemon.Start()
	m.daemon.WaitReady()
}

// viaKey returns a client of the HTTP gateway.
func (m *meshNode) viaKey() cluster.Client {
	client := m.Agent.As(m.gate.key)
	client.URL = "http://" + m.gate.address
	return client
}

// addSidecar registers a service whose sidecar has the upstream db.
func (m *meshNode) addSidecar(name string) {
	m.t.Helper()
	m.viaKey().Put("/v1/agent/service/register", withSidecar(name, name, "db"))
}

// bootstrap runs the real `consul connect envoy -bootstrap`.
func (m *meshNode) bootstrap(token, grpcAddr string, args ...string) envoy.Bootstrap {
	m.t.Helper()
	return bootstrapEnvoy(m.t, m.Cluster, append([]string{"-http-addr", m.gate.address, "-token", token, "-grpc-addr", grpcAddr}, args...)...)
}

func bootstrapEnvoy(t testing.TB, c *cluster.Cluster, args ...string) envoy.Bootstrap {
	t.Helper()
	printed := c.ConsulCommand(append([]string{"connect", "envoy", "-bootstrap"}, args...)...)
	b, err := envoy.ParseBootstrap(printed[strings.Index(printed, "{"):])
	if err != nil {
		t.Fatal(err)
	}
	return b
}

// moveDB gives the service db a new address, and returns it. Nothing connects to it.
func (m *meshNode) moveDB() string {
	m.t.Helper()
	m.changes++
	address := fmt.Sprintf("127.9.%d.%d", 100+m.changes/100, 100+m.changes%100)
	m.Server().Put("/v1/catalog/register", object{"Node": "elsewhere", "Address": "127.9.0.1", "Service": object{
		"Kind": "connect-proxy", "Service": "db-sidecar-proxy", "Address": address, "Port": 21000,
		"Proxy": object{"DestinationServiceName": "db"},
	}})
	return address
}

// allowNewCaller adds an intention, and returns the caller's name.
func (m *meshNode) allowNewCaller(destination string) string {
	m.t.Helper()
	m.changes++
	source := fmt.Sprint("caller-", m.changes)
	m.Server().Must(http.MethodPost, "/v1/connect/intentions",
		object{"SourceName": source, "DestinationName": destination, "SourceType": "consul", "Action": "allow"}, nil)
	return source
}

// replaceRoot gives the mesh's certificate authority a new key.
func (m *meshNode) replaceRoot() {
	m.t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		m.t.Fatal(err)
	}
	der, _ := x509.MarshalECPrivateKey(key) // it knows the curve
	var stored struct {
		Provider string
		Config   object
	}
	m.Server().Get("/v1/connect/ca/configuration", &stored)
	stored.Config["PrivateKey"] = string(pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der}))
	m.Server().Put("/v1/connect/ca/configuration", stored)
}

func trustDomain(c *cluster.Cluster) string {
	var roots struct{ TrustDomain string }
	c.Server().Get("/v1/connect/ca/roots", &roots)
	return roots.TrustDomain
}

// waitSent returns when a proxy was sent a text.
func waitSent(t testing.TB, p *envoy.Proxy, text string) (at time.Time) {
	t.Helper()
	cluster.Eventually(t, "the proxy is up to date", func() (err error) {
		at, err = p.Got(text)
		return err
	})
	return at
}

func waitConfigured(t testing.TB, p *envoy.Proxy) {
	t.Helper()
	waitSent(t, p, "BEGIN CERTIFICATE")
}

func waitEnded(t testing.TB, p *envoy.Proxy, reason string) {
	t.Helper()
	cluster.Eventually(t, p.ID+"'s stream has ended with "+reason, func() error {
		if err := p.LastEnd(); err == nil || !strings.Contains(err.Error(), reason) {
			return fmt.Errorf("its last end was %q", fmt.Sprint(err))
		}
		return nil
	})
}

func wantNoStream(t testing.TB, p *envoy.Proxy, reason string) {
	t.Helper()
	waitEnded(t, p, reason)
	if updates := p.Updates(); len(updates) > 0 {
		t.Errorf("%s was sent %d updates", p.ID, len(updates))
	}
}
