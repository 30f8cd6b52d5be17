//go:build soak

package integration

import (
	"errors"
	"io"
	"log"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// Some builds of Consul 1.22 give their HTTP server this time-out, as the proxy here has.
func TestSoakAWriteTimeoutAtTheAgentCausesNoProblem(t *testing.T) {
	t.Parallel()
	n := newOrphanNode(t, 1)
	n.Agent.RegisterPassing(n.token, "web-1")
	target, err := url.Parse(n.Agent.URL)
	if err != nil {
		t.Fatal(err)
	}
	forward := httputil.NewSingleHostReverseProxy(target)
	forward.ErrorLog = log.New(io.Discard, "", 0)
	proxy := httptest.NewUnstartedServer(forward)
	proxy.Config.WriteTimeout = 30 * time.Second
	proxy.Start()
	defer proxy.Close()
	defer proxy.CloseClientConnections()
	d := n.Agent.NewDaemon(n.flags("-grace", "1s")...)
	d.ConsulAddr = proxy.URL
	d.Start()
	d.WaitHealthy()
	logged := len(d.Stderr())

	cluster.Holds(t, 3*time.Minute, "no problem is logged", func() error {
		if later := d.Stderr()[logged:]; strings.Contains(later, "consul-servers") {
			return errors.New(later)
		}
		return nil
	})

	n.plantOrphan("orphan")
	n.Agent.WaitServices("web-1")
}
