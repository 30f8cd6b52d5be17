package integration

import (
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"testing"

	"regkeep/integration/cluster"
)

// gate is a gateway's settings, and a caller of it.
type gate struct {
	t                  testing.TB
	key, keyFile       string
	address, metricsAt string
	client             *http.Client
}

func newGate(t testing.TB, s *cluster.Sandbox) *gate {
	t.Helper()
	host, key := s.ClaimHost(), s.Secret("the gateway's key", cluster.UUID())
	transport := &http.Transport{MaxIdleConnsPerHost: 16, DisableCompression: true}
	t.Cleanup(transport.CloseIdleConnections)
	return &gate{
		t: t, key: key, keyFile: s.WriteFile("gateway-key", key+"\n"), address: host + ":18502", metricsAt: host + ":19180",
		client: &http.Client{
			Transport: transport, Timeout: 2 * cluster.Patience,
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		},
	}
}

func (g *gate) flags() []string {
	return []string{"-gateway", g.address, "-gateway-key-file", g.keyFile, "-http", g.metricsAt}
}

// gateReply has status 0, and the error as its body, if there was no answer.
type gateReply struct {
	status int
	header http.Header
	body   string
}

// askAt sends the path exactly as it is spelled. It is safe on any goroutine.
func (g *gate) askAt(address, token, method, path, body string) gateReply {
	req, err := http.NewRequest(method, "http://"+address+path, strings.NewReader(body))
	if err != nil {
		return gateReply{body: err.Error()}
	}
	if token != "" {
		req.Header.Set("X-Consul-Token", token)
	}
	resp, err := g.client.Do(req)
	if err != nil {
		return gateReply{body: err.Error()}
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	if err != nil {
		return gateReply{body: err.Error()}
	}
	return gateReply{resp.StatusCode, resp.Header, string(text)}
}

func (g *gate) ask(method, path, body string) gateReply {
	return g.askAt(g.address, g.key, method, path, body)
}

func (g *gate) must(method, path, body string) gateReply {
	g.t.Helper()
	reply := g.ask(method, path, body)
	if reply.status != http.StatusOK {
		g.t.Fatalf("%s %s through the gateway: %v", method, path, reply)
	}
	return reply
}

// metric is -1 if the series is missing.
func (g *gate) metric(name string) int {
	for line := range strings.Lines(g.askAt(g.metricsAt, "", http.MethodGet, "/metrics", "").body) {
		if value, ok := strings.CutPrefix(line, "regkeep_gateway_"+name+" "); ok {
			n, _ := strconv.Atoi(strings.TrimSpace(value))
			return n
		}
	}
	return -1
}

func (g *gate) waitBlocked(count int) {
	g.t.Helper()
	cluster.Eventually(g.t, fmt.Sprint(count, " blocking queries are held"), func() error {
		if n := g.metric("blocking_queries"); n != count {
			return fmt.Errorf("%d are", n)
		}
		return nil
	})
}

// watchKey holds blocking queries on a KV key, and returns how to get their answers.
func (g *gate) watchKey(name string, count int) (answers func() []gateReply) {
	g.t.Helper()
	return g.watchKeyBeside(name, count, 0)
}

// watchKeyBeside is watchKey while other blocking queries are held.
func (g *gate) watchKeyBeside(name string, count, others int) (answers func() []gateReply) {
	g.t.Helper()
	path := "/v1/kv/" + name + "?raw&wait=5m&index=" + g.must(http.MethodGet, "/v1/kv/"+name, "").header.Get("X-Consul-Index")
	replies := make([]gateReply, count)
	var asking sync.WaitGroup
	for i := range replies {
		asking.Go(func() { replies[i] = g.ask(http.MethodGet, path, "") })
	}
	g.waitBlocked(count + others)
	return func() []gateReply { asking.Wait(); return replies }
}

func gatewayPolicy(node string) string {
	return cluster.RegistrationPolicy(node) + `key_prefix "" { policy = "write" }` + "\n"
}
