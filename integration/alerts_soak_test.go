//go:build soak

package integration

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os/exec"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// These tests are quick, but they need Prometheus, which no other test does.

func findPrometheus(t *testing.T, program string) string {
	t.Helper()
	path, err := exec.LookPath(program)
	if err != nil {
		t.Fatalf("%v; it comes with Prometheus, and Debian has it in the package %s", err, program)
	}
	return path
}

func TestSoakAlertsFireWhenTheyShould(t *testing.T) {
	t.Parallel()
	s := cluster.NewSandbox(t)
	rules, cases := s.Init("alerts"), s.ReadFile("testdata/alerts/cases.yml")
	s.WriteFile("alerts.yml", rules)
	if result := s.StartBinary(findPrometheus(t, "promtool"), nil, "test", "rules", s.WriteFile("cases.yml", cases)).Result(); result.Code != 0 {
		t.Error(result)
	}
	// Each case lists all that fires, so it also shows that the other alerts are quiet.
	for _, name := range submatches(`alert: (\w+)`, rules) {
		if !strings.Contains(cases, `alertname="`+name+`"`) {
			t.Errorf("no case has %s fire", name)
		}
	}
}

func TestSoakEveryQueryOfTheDashboardReturnsData(t *testing.T) {
	t.Parallel()
	m := newMeshNode(t, time.Hour, nil)
	m.start()
	m.addSidecar("web")
	m.daemon.Rotate()
	m.WriteFile(m.gate.keyFile, "") // so that there is a problem to show

	m.WriteFile("alerts.yml", m.Init("alerts", "-prometheus-job", "keepers"))
	config := m.WriteFile("prometheus.yml", fmt.Sprintf(`
global: {scrape_interval: 1s, evaluation_interval: 1s}
rule_files: [alerts.yml]
scrape_configs: [{job_name: keepers, static_configs: [{targets: [%q]}]}]
`, m.gate.metricsAt))
	prometheus := m.Agent.As("")
	address := m.ClaimHost() + ":19090"
	prometheus.URL = "http://" + address
	m.StartBinary(findPrometheus(t, "prometheus"), nil,
		"--config.file", config, "--storage.tsdb.path", m.Path("tsdb"), "--web.listen-address", address)

	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	if err := json.Unmarshal([]byte(m.Init("dashboard", "-prometheus-job", "keepers")), &dashboard); err != nil || len(dashboard.Panels) == 0 {
		t.Fatalf("the dashboard has no panels: %v", err)
	}
	for _, panel := range dashboard.Panels {
		query := panel.Targets[0].Expr
		cluster.Eventually(t, query+" returns data", func() error {
			var answer struct {
				Data struct{ Result []json.RawMessage }
			}
			err := prometheus.Do(http.MethodGet, "/api/v1/query?query="+url.QueryEscape(query), nil, &answer)
			if err == nil && len(answer.Data.Result) == 0 {
				return errors.New("it has no series")
			}
			return err
		})
	}
}
