package integration

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// holdOpen opens connections that each send the text and then nothing more. It
// returns when all have sent it, have been closed, or are not being read.
func holdOpen(t *testing.T, address string, count int, text string) (leave func()) {
	t.Helper()
	var conns []net.Conn
	leave = func() {
		for _, conn := range conns {
			_ = conn.Close()
		}
	}
	t.Cleanup(leave)
	var sending sync.WaitGroup
	payload := []byte(text)
	for range count {
		conn, err := net.Dial("tcp", address)
		if err != nil {
			t.Fatal(err)
		}
		conns = append(conns, conn)
		_ = conn.SetWriteDeadline(time.Now().Add(2 * time.Second))
		sending.Go(func() { _, _ = conn.Write(payload) })
	}
	sending.Wait()
	return leave
}

func TestCallersWithoutAKeyCannotCrowdOutAKeyHolder(t *testing.T) {
	t.Parallel()
	n := startNode(t, cluster.Options{}, gatewayPolicy)
	g := newGate(t, n.Sandbox)
	g.client.Transport.(*http.Transport).DisableKeepAlives = true // each request has to get in anew
	d := n.Agent.NewDaemon(n.flags(g.flags()...)...)
	d.ConsulAddr, d.Binary = n.Agent.URL, n.PlainRegkeep()
	d.Start()
	d.WaitHealthy()
	g.must(http.MethodPut, "/v1/agent/service/register", `{"Name": "web", "Check": {"TTL": "10m"}}`)

	wantLittleMemory := func(crowd string) {
		peak := d.Usage(t).PeakMiB
		t.Logf("after %s the peak is %.0f MiB", crowd, peak)
		if peak >= 100 {
			t.Errorf("with %s the daemon took %.0f MiB", crowd, peak)
		}
	}

	const head = " HTTP/1.1\r\nHost: gateway\r\n"
	var shortHeaders strings.Builder
	for i := range 8000 {
		fmt.Fprintf(&shortHeaders, "%x:\r\n", i)
	}
	for _, crowd := range []struct {
		name  string
		count int
		sends string
	}{
		{"unfinished bodies", 500, "PUT /v1/kv/a" + head + "Content-Length: 1048576\r\n\r\n" + strings.Repeat("x", 1<<20-1)},
		{"unfinished long headers", 500, "GET /" + head + "X-Long: " + strings.Repeat("x", 63<<10)},
		{"unfinished short headers", 500, "GET /" + head + shortHeaders.String()},
		{"idle connections", 600, "GET /v1/status/leader" + head + "\r\n"},
	} {
		leave := holdOpen(t, g.address, crowd.count, crowd.sends)
		g.must(http.MethodPut, "/v1/agent/check/pass/service:web", "")
		g.must(http.MethodPut, "/v1/kv/large", strings.Repeat("x", 400<<10))
		wantLittleMemory(crowd.name)
		leave()
	}

	holdOpen(t, g.address, 500, "GET /v1/catalog/services?index=99999999&wait=5m&long=+"+strings.Repeat("x", 60<<10)+head+"\r\n")
	g.waitBlocked(100)
	watchers := g.watchKeyBeside("large", 50, 100)
	g.must(http.MethodPut, "/v1/kv/large", "changed")
	for _, reply := range watchers() {
		if reply.body != "changed" {
			t.Errorf("a key holder's blocking query: %v", reply)
		}
	}
	d.WaitProblem("gateway-full")
	wantLittleMemory("blocking queries")
}

func TestCallersOfTheHTTPListenerCannotExhaustTheDaemon(t *testing.T) {
	t.Parallel()
	s := cluster.NewSandbox(t)
	host := s.ClaimHost()
	address := host + ":19180"
	d := s.StartBinary(s.PlainRegkeep(), nil, "agent", "-state-dir", s.Path("state"), "-consul-addr", host+":1", "-http", address)
	scrape := func() error {
		resp, err := (&http.Client{Timeout: cluster.Patience}).Get("http://" + address + "/metrics")
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		if text, _ := io.ReadAll(resp.Body); resp.StatusCode != http.StatusOK {
			return fmt.Errorf("%s: %s", resp.Status, text)
		}
		return nil
	}
	cluster.Eventually(t, "metrics are served", scrape)

	const head = "GET /metrics HTTP/1.1\r\nHost: regkeep\r\n"
	holdOpen(t, address, 300, head+"X-Long: "+strings.Repeat("x", 900<<10))
	holdOpen(t, address, 300, head)
	holdOpen(t, address, 8, head+"Content-Length: 1\r\n\r\n") // on a connection that stayed open, each would keep its scrape in flight
	holdOpen(t, address, 8, strings.Repeat(head+"\r\n", 2000))

	cluster.Eventually(t, "metrics are served beside the crowd", scrape)
	if peak := d.Usage(t).PeakMiB; peak >= 100 {
		t.Errorf("the daemon took %.0f MiB", peak)
	}
}
