//go:build soak

package chaos

import (
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"

	"regkeep/integration/cluster"
)

const (
	passing  = "passing"
	warning  = "warning"
	critical = "critical"
)

// healthServer is the target of every HTTP check. A probe without the secret
// header fails, so a move that loses it shows.
type healthServer struct {
	url, header string
	statuses    sync.Map // by path
}

func startHealthServer(t *testing.T, c *cluster.Cluster) *healthServer {
	h := &healthServer{header: c.Secret("a check's header", cluster.UUID())}
	server := httptest.NewServer(h)
	t.Cleanup(server.Close)
	h.url = server.URL
	return h
}

func (h *healthServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch status, _ := h.statuses.Load(r.URL.Path); {
	case r.Header.Get("Authorization") != h.header:
		w.WriteHeader(http.StatusUnauthorized)
	case status == warning:
		w.WriteHeader(http.StatusTooManyRequests)
	case status != passing:
		w.WriteHeader(http.StatusServiceUnavailable)
	}
}
