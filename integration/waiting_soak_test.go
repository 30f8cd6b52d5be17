//go:build soak

package integration

import (
	"net/http"
	"testing"
	"time"
)

func TestSoakLeasesThatTheAgentKeepsRefusingAreReplaced(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	first := l.start(l.tokenLogin("web")...)
	l.daemon.Stop()
	l.daemon.Consul.Answer("/v1/agent/self", http.StatusForbidden, "Permission denied")

	l.daemon.Start()

	l.waitTokenAfter(first)
}

func TestSoakAFightIsNoLongerReportedOnceItHasStopped(t *testing.T) {
	t.Parallel()
	fightUntilReported(t).WaitHealthy()
}
