package integration

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

func fetchPage(addr, path string) (code int, body string, err error) {
	client := http.Client{Timeout: cluster.Patience, Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get("http://" + addr + path)
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	content, err := io.ReadAll(response.Body)
	return response.StatusCode, string(content), err
}

func waitAnswer(t *testing.T, addr, path string, want int) {
	t.Helper()
	cluster.Eventually(t, fmt.Sprint(path, " answers ", want), func() error {
		code, body, err := fetchPage(addr, path)
		if err == nil && code != want {
			err = fmt.Errorf("it answers %d: %s", code, body)
		}
		return err
	})
}

// series maps each of regkeep's own series, written as it is served, to its value.
type series map[string]float64

var seriesLine = regexp.MustCompile(`(?m)^(regkeep_.*) (\S+)$`)

// waitSeries waits until the daemon serves these values, and returns all that it serves.
func waitSeries(t *testing.T, s *cluster.Sandbox, addr string, want series) (got series) {
	t.Helper()
	cluster.Eventually(t, "the metrics are right", func() error {
		_, body, err := fetchPage(addr, "/metrics")
		s.ForbidSecrets("/metrics", body)
		got = series{}
		for _, line := range seriesLine.FindAllStringSubmatch(body, -1) {
			value, parseErr := strconv.ParseFloat(line[2], 64)
			got[line[1]], err = value, errors.Join(err, parseErr)
		}
		for name, value := range want {
			if have, ok := got[name]; !ok || have != value {
				err = errors.Join(err, fmt.Errorf("%s is %v (served: %t), want %v", name, have, ok, value))
			}
		}
		return err
	})
	return got
}

// metricsIn returns the metrics that a text names, sorted, but for the gateway's.
func metricsIn(text string) []string {
	names := regexp.MustCompile(`\bregkeep_\w+`).FindAllString(text, -1)
	names = slices.DeleteFunc(names, func(name string) bool { return strings.HasPrefix(name, "regkeep_gateway_") })
	slices.Sort(names)
	return slices.Compact(names)
}

func TestMetricsCountAndAreThoseOfAlertsAndManual(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	addr := l.ClaimHost() + ":19180"
	l.start(append(l.tokenLogin("web"), "-http", addr, "-grace", "1s")...)
	calm := waitSeries(t, l.Sandbox, addr, series{
		`regkeep_ready`: 1, `regkeep_problems`: 0, `regkeep_entries{state="ok"}`: 2, `regkeep_token_valid{role="registration"}`: 1,
		`regkeep_moves_total`: 0, `regkeep_rotations_total{role="registration"}`: 0, `regkeep_deletes_total{kind="catalog-only"}`: 0,
	})
	if left := calm[`regkeep_token_expiry_seconds{role="registration"}`]; left <= 0 || left > time.Hour.Seconds() {
		t.Errorf("a lease of an hour has %v seconds left", left)
	}

	l.daemon.Rotate("-revoke-now")
	l.plantOrphan("web-orphan")
	waitSeries(t, l.Sandbox, addr, series{
		`regkeep_moves_total`: 2, `regkeep_rotations_total{role="registration"}`: 1, `regkeep_rotations_total{role="cleanup"}`: 0,
		`regkeep_tokens_retiring{role="registration"}`: 0, `regkeep_deletes_total{kind="catalog-only"}`: 1, `regkeep_repairs_total`: 0,
	})
	// The agent's own full sync can mend the row first.
	for len(l.daemon.Events("repair")) == 0 {
		l.Agent.WriteCatalog("Service", object{"ID": "web-1", "Service": "web", "Tags": []string{"wrong"}})
		cluster.Eventually(t, "the row is mended", func() error {
			if row := fmt.Sprint(l.Agent.Catalog().Services["web-1"]); strings.Contains(row, "wrong") {
				return errors.New(row)
			}
			return nil
		})
	}
	waitSeries(t, l.Sandbox, addr, series{`regkeep_repairs_total`: 1})

	l.daemon.Stop() // A new daemon probes every token at once.
	l.strand("web-frozen")
	// The row is worse than the agent's view, which is drift that regkeep leaves.
	l.Agent.WriteCatalog("Check", object{"CheckID": cluster.CheckID("web-frozen"), "ServiceID": "web-frozen", "Status": "critical"})
	l.daemon.Start()
	l.daemon.WaitReady()
	l.WriteFile(l.cleanupFile, "")
	troubled := waitSeries(t, l.Sandbox, addr, series{
		`regkeep_entries{state="stranded"}`: 1, `regkeep_drift_entries`: 1, `regkeep_problem{code="token-file"}`: 1,
	})

	if last := `regkeep_last_good_pass_timestamp_seconds`; troubled[last] < calm[last] || calm[last] == 0 {
		t.Errorf("the last good pass went from %v to %v", calm[last], troubled[last])
	}
	all := strings.Join(slices.Sorted(maps.Keys(troubled)), "\n")
	if strings.Contains(all, "web") {
		t.Errorf("a label names a service:\n%s", all)
	}
	served := metricsIn(all)
	alerts := l.Init("alerts")
	selectors := regexp.MustCompile(`regkeep_\w+\{[^}]*\}`).FindAllString(alerts, -1)
	if len(selectors) == 0 {
		t.Errorf("no alert has a selector:\n%s", alerts)
	}
	for _, name := range append(metricsIn(alerts), selectors...) {
		if _, ok := troubled[name]; !ok && !slices.Contains(served, name) {
			t.Errorf("an alert rests on %s, which is not served", name)
		}
	}
	manual, err := os.ReadFile("../docs/metrics.md")
	rows := regexp.MustCompile("(?m)^\\| `regkeep_\\w+`").FindAllString(string(manual), -1)
	if listed := metricsIn(strings.Join(rows, "\n")); err != nil || !slices.Equal(listed, served) {
		t.Errorf("docs/metrics.md (%v) lists\n%v\nand the daemon serves\n%v", err, listed, served)
	}
}

func TestDaemonStartsBeforeItsServers(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	// With no right to see services, Nomad leaves the dead allocation's to regkeep.
	nomad := l.StartNomad(cluster.NomadOptions{ConsulToken: l.Mint(cluster.BlindCleanupPolicy(l.Agent.Node)).Secret})
	l.Agent.RegisterPassing(l.token, "web-1", "_nomad-task-"+cluster.UUID()+"-app-gone")
	addr := l.ClaimHost() + ":19180"
	l.daemon.Flags = slices.Concat(l.daemon.Flags, l.tokenLogin("web"),
		[]string{"-cleanup-token-file", l.cleanupFile, "-nomad-addr", nomad.URL, "-http", addr, "-grace", "1s"})
	l.daemon.ConsulAddr = l.Agent.URL
	nomad.Stop()
	l.vaultProxy.Cut()
	l.Agent.Stop()

	l.daemon.Start()
	l.daemon.WaitProblem("vault")
	waitAnswer(t, addr, "/healthz", http.StatusOK)
	waitAnswer(t, addr, "/readyz", http.StatusServiceUnavailable)
	waitSeries(t, l.Sandbox, addr, series{
		`regkeep_ready`: 0, `regkeep_token_valid{role="registration"}`: 0, `regkeep_last_good_pass_timestamp_seconds`: 0,
	})

	l.vaultProxy.Heal()
	l.Agent.Start()
	waitAnswer(t, addr, "/readyz", http.StatusOK)
	nomad.Start()
	l.Agent.WaitServices("web-1")
	waitSeries(t, l.Sandbox, addr, series{`regkeep_deletes_total{kind="dead-alloc"}`: 1, `regkeep_problems`: 0})

	l.Server().Stop()
	waitAnswer(t, addr, "/readyz", http.StatusServiceUnavailable)
	waitAnswer(t, addr, "/healthz", http.StatusOK)
}
