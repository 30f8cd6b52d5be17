package integration

import (
	"bytes"
	"crypto/x509"
	"encoding/pem"
	"flag"
	"fmt"
	"net"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
	"regkeep/integration/envoy"
)

var (
	meshFor    = flag.Duration("mesh", 5*time.Minute, "how long TestEnvoyOutlivesEveryToken runs")
	meshWithin = flag.Duration("mesh-within", cluster.Patience, "how late an update may be in TestEnvoyOutlivesEveryToken")
)

const newRootEvery = 50 * time.Second

func TestEnvoyOutlivesEveryToken(t *testing.T) { startEarly(t, outliveEveryToken) }

func outliveEveryToken(t *testing.T) {
	m := newMeshNode(t, 12*time.Second, nil)
	m.start("-token-sink", m.Path("sink"))
	m.addSidecar("web")
	m.addSidecar("direct")
	first := m.moveDB()
	bootstraps := []envoy.Bootstrap{m.bootstrap(m.gate.key, m.gatewayXDS, "-sidecar-for", "web")}
	if m.Version.AtLeast("1.8") {
		bootstraps = append(bootstraps, m.addIngress())
	}
	// Each twin is the same proxy with a lasting token and no gateway. It shows when Consul has a new certificate.
	// It connects first: Consul 1.7 numbers a proxy's streams by their count, so a returning one would take a later one's place.
	var proxies, twins []*envoy.Proxy
	for i, b := range bootstraps {
		twin := b
		twin.Token, twin.Network, twin.Address = m.Root, "tcp", m.agentXDS
		twins = append(twins, envoy.Start(t, twin))
		waitConfigured(t, twins[i])
		proxies = append(proxies, envoy.Start(t, b))
	}
	sidecar := proxies[0]
	unaided := m.bootstrap(m.Root, m.agentXDS, "-sidecar-for", "direct")
	m.daemon.Rotate() // so that the token has its whole life before it
	unaided.Token = m.ReadToken(m.Path("sink")).Secret
	direct := envoy.Start(t, unaided)
	for _, p := range slices.Concat([]*envoy.Proxy{direct}, proxies, twins) {
		waitSent(t, p, first)
	}

	var slowestEndpoint, slowestIntention time.Duration
	var address string
	domain, restarted := trustDomain(m.Cluster), false
	var lastRoot time.Time
	for began := time.Now(); time.Since(began) < *meshFor; <-time.After(700 * time.Millisecond) {
		// Consul then gives each proxy a new certificate within 30 s.
		if time.Since(lastRoot) > newRootEvery {
			m.replaceRoot()
			lastRoot = time.Now()
		}
		if !restarted && time.Since(began) > *meshFor/2 {
			m.daemon.Stop()
			m.daemon.Start()
			restarted = true
		}
		changed := time.Now()
		address = m.moveDB()
		for _, p := range proxies {
			slowestEndpoint = max(slowestEndpoint, waitSent(t, p, address).Sub(changed))
		}
		changed = time.Now()
		caller := m.allowNewCaller("web")
		cluster.Eventually(t, "the intention holds", func() error { return sidecar.Admits(t.Context(), domain, caller) })
		slowestIntention = max(slowestIntention, time.Since(changed))
	}
	if sidecar.Admits(t.Context(), domain, "stranger") == nil {
		t.Error("a service without an intention is admitted")
	}

	for i, p := range proxies {
		leaves, slowestLeaf := certificateDelays(t, p, twins[i])
		t.Logf("%s: %d streams, %d changes, %d certificates; at worst %s for an endpoint, %s for an intention and %s for a certificate",
			p.ID, len(p.Streams()), m.changes, leaves, slowestEndpoint, slowestIntention, slowestLeaf)
		if tokens := int(*meshFor / (12 * time.Second)); len(p.Streams()) < tokens || leaves < int(*meshFor/newRootEvery) {
			t.Errorf("%s has not been through %d tokens, or has had too few certificates", p.ID, tokens)
		}
		if max(slowestEndpoint, slowestIntention, slowestLeaf) > *meshWithin {
			t.Errorf("%s had an update later than %s", p.ID, *meshWithin)
		}
		for _, update := range p.Updates() {
			if bytes.Contains(update.Text, []byte(unaided.Token)) {
				t.Fatalf("%s was sent a token", p.ID)
			}
		}
	}

	t.Log("without the gateway a proxy is cut off, and regkeep names it")
	if _, err := direct.Got(address); err == nil || !strings.Contains(err.Error(), "ACL not found") {
		t.Errorf("the proxy without the gateway: %v", err)
	}
	status := m.daemon.WaitProblem("proxy")
	i := slices.IndexFunc(status.Problems, func(p cluster.Problem) bool { return p.Code == "proxy" })
	if message := status.Problems[i].Message; !strings.Contains(message, "direct-sidecar-proxy") || strings.Contains(message, "web") {
		t.Errorf("the problem is %s", message)
	}
	if result := m.daemon.Run("doctor", append(m.daemon.Flags, "-consul-addr", m.Agent.URL)...); !strings.Contains(result.Stdout, "direct-sidecar-proxy") {
		t.Errorf("doctor does not name it: %s", result)
	}
}

func (m *meshNode) addIngress() envoy.Bootstrap {
	m.t.Helper()
	m.Server().Put("/v1/config", object{"Kind": "ingress-gateway", "Name": "door", "Listeners": []object{
		{"Port": 18080, "Protocol": "tcp", "Services": []object{{"Name": "db"}}},
	}})
	m.viaKey().Put("/v1/agent/service/register", object{"Kind": "ingress-gateway", "Name": "door", "Port": 18081})
	return m.bootstrap(m.gate.key, m.gatewayXDS, "-gateway", "ingress", "-proxy-id", "door", "-service", "door")
}

var certificate = regexp.MustCompile(`-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----`)

func isLeaf(text string) bool {
	block, _ := pem.Decode([]byte(text))
	parsed, err := x509.ParseCertificate(block.Bytes)
	return err == nil && !parsed.IsCA
}

// certificateDelays says how long after its twin, at worst, a proxy had each leaf certificate or a later one.
func certificateDelays(t *testing.T, p, twin *envoy.Proxy) (count int, slowest time.Duration) {
	t.Helper()
	var issued []string
	for _, update := range twin.Updates() {
		for _, text := range certificate.FindAllString(string(update.Text), -1) {
			if !slices.Contains(issued, text) && isLeaf(text) {
				issued = append(issued, text)
			}
		}
	}
	had := waitSent(t, p, issued[len(issued)-1])
	for _, text := range slices.Backward(issued) {
		if at, err := p.Got(text); err == nil && at.Before(had) {
			had = at
		}
		slowest = max(slowest, had.Sub(waitSent(t, twin, text)))
	}
	return len(issued), slowest
}

func TestTheGatewayForEnvoyLendsOnlyToAKeyThatHolds(t *testing.T) {
	t.Parallel()
	m := newMeshNode(t, time.Hour, nil)
	m.start()
	m.addSidecar("web")
	keyed := m.bootstrap(m.gate.key, m.gatewayXDS, "-sidecar-for", "web")
	with := func(token string) *envoy.Proxy {
		b := keyed
		b.Token = token
		return envoy.Start(t, b)
	}
	p := with(m.gate.key)
	waitConfigured(t, p)
	m.daemon.WaitStatus("the stream is shown", func(s cluster.Status) bool {
		return s.Code == 0 && slices.Equal(s.Proxies, []cluster.ProxyStatus{{ID: "web-sidecar-proxy", Stream: "key"}})
	})
	if text := m.gate.askAt(m.gate.metricsAt, "", "GET", "/metrics", "").body; !strings.Contains(text, `regkeep_proxies{stream="key"} 1`) {
		t.Errorf("the metrics are %s", text)
	}

	t.Log("any other token passes as it came")
	waitConfigured(t, with(m.MintForService("web", 0).Secret))
	wantNoStream(t, with(m.MintForService("other", 0).Secret), "ermission denied")
	wantNoStream(t, with(cluster.UUID()), "ACL not found")

	t.Log("a key opens only the discovery methods")
	if err := p.Check(t.Context(), m.gate.key, trustDomain(m.Cluster), "a", "web"); !strings.Contains(fmt.Sprint(err), "lent only to") {
		t.Errorf("got %v", err)
	}

	t.Log("a withdrawn key's stream ends, and it gets no other")
	m.WriteFile(m.gate.keyFile, cluster.UUID())
	waitEnded(t, p, "the key is not in its key file")
	wantNoStream(t, with(m.gate.key), "the key is not in its key file")
	doctor := m.daemon.Run("doctor", append(m.daemon.Flags, "-consul-addr", m.Agent.URL, "-consul-grpc-addr", m.ClaimHost()+":1")...)
	wantMentions(t, doctor.Stdout, "the agent's xDS port gives no answer")
}

func TestEnvoyReachesAnAgentWithTLSThroughAnActivatedSocket(t *testing.T) {
	t.Parallel()
	m := newMeshNode(t, time.Hour, (*cluster.Sandbox).NewCA)
	m.gatewayXDS = m.ClaimHost() + ":18503"
	sockets := []*os.File{listenAsSystemd(t, m.gatewayXDS), listenAsSystemd(t, m.gate.address)}
	m.daemon.Flags = append(m.daemon.Flags, "-gateway-grpc", m.gatewayXDS)
	m.daemon.StartActivated(sockets...)
	m.addSidecar("web")
	p := envoy.Start(t, m.bootstrap(m.gate.key, m.gatewayXDS, "-sidecar-for", "web"))
	waitSent(t, p, m.moveDB())
	m.daemon.Stop()
	m.daemon.StartActivated(sockets...)
	waitSent(t, p, m.moveDB())

	t.Log("an agent that cannot be verified is a problem")
	m.daemon.Stop()
	m.daemon.Env = []string{"CONSUL_CACERT=" + m.NewCA().File}
	m.daemon.StartActivated(sockets...)
	waitSays(m.daemon, "gateway-closed", "certificate")
	m.daemon.WaitStatus("the proxy counts as at risk", func(s cluster.Status) bool {
		return slices.Equal(s.Proxies, []cluster.ProxyStatus{{ID: "web-sidecar-proxy", Stream: "none", AtRisk: true}})
	})
}

func listenAsSystemd(t *testing.T, address string) *os.File {
	t.Helper()
	listener, err := net.Listen("tcp", address)
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	socket, err := listener.(*net.TCPListener).File()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = socket.Close() })
	return socket
}
