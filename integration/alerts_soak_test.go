//go:build soak

package integration

import (
	"os/exec"
	"testing"

	"regkeep/integration/cluster"
)

// The cases are quick, but they need Prometheus, which no other test does.
func TestSoakAlertsFireWhenTheyShould(t *testing.T) {
	t.Parallel()
	promtool, err := exec.LookPath("promtool")
	if err != nil {
		t.Fatalf("%v; it comes with Prometheus, and Debian has it in the package promtool or prometheus", err)
	}
	s := cluster.NewSandbox(t)
	s.WriteFile("alerts.yml", s.Init("alerts"))
	cases := s.WriteFile("cases.yml", s.ReadFile("testdata/alerts/cases.yml"))
	if result := s.StartBinary(promtool, nil, "test", "rules", cases).Result(); result.Code != 0 {
		t.Error(result)
	}
}
