package doctor

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/hashicorp/go-hclog"

	"regkeep/agent/config"
	"regkeep/integration/cluster"
)

func inFile(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// diagnose runs doctor with a settings file.
func diagnose(t *testing.T, format string, args ...any) *Report {
	t.Helper()
	settings, err := config.Describe(inFile(t, fmt.Sprintf(format, args...)))
	if err != nil {
		t.Fatal(err)
	}
	settings.StateDir = t.TempDir()
	report, err := Run(t.Context(), settings, hclog.NewNullLogger())
	if err != nil {
		t.Fatal(err)
	}
	return report
}

func TestDoctorNamesAFrozenServiceAndAnOrphanAndWritesNothing(t *testing.T) {
	t.Parallel()
	consul := cluster.NewStandIn(t, cluster.StandInOptions{DataDir: t.TempDir(), Version: "1.16.4"})
	server := httptest.NewServer(consul)
	defer server.Close()
	for _, token := range []string{"regkeep", "owner", "revoked"} {
		consul.Mint(token)
	}
	consul.Do("revoked", http.MethodPut, "/v1/agent/service/register", `{"Name":"frozen","Check":{"TTL":"1h","Status":"passing"}}`)
	consul.Revoke("revoked")
	consul.Do("owner", http.MethodPut, "/v1/agent/check/fail/service:frozen", "")
	consul.Do("owner", http.MethodPut, "/v1/catalog/register", `{"Service":{"ID":"left","Service":"web"}}`)

	report := diagnose(t, "consul_addr = %q\ntoken_file = %q", server.URL, inFile(t, "regkeep"))

	for check, words := range map[string]string{"stranded": `-adopt "frozen"`, "orphan": "left is an orphan"} {
		if !slices.ContainsFunc(report.Findings, func(f Finding) bool {
			return f.Level == Problem && f.Check == check && strings.Contains(f.Message, words)
		}) {
			t.Errorf("no %s finding says %q: %+v", check, words, report.Findings)
		}
	}
	for _, request := range consul.Requests("/") {
		if request.Token == "regkeep" && request.Method == http.MethodPut {
			t.Errorf("it sent %+v", request)
		}
	}
}

func TestASlowCatalogBesideAMissingRuleIsNoOutage(t *testing.T) {
	t.Parallel()
	consul := cluster.NewStandIn(t, cluster.StandInOptions{DataDir: t.TempDir(), Version: "1.16.4"})
	consul.Mint("regkeep")
	consul.Mint("weak")
	// Each pass asks once under the weak token. The catalog answers only when they have outlasted watchFor.
	var denials atomic.Int64
	late, answer := context.WithCancel(t.Context())
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.URL.Path == "/v1/agent/self" && r.Header.Get("X-Consul-Token") == "weak":
			if denials.Add(1) == int64(watchFor/passEvery)+5 {
				answer()
			}
			http.Error(w, "Permission denied", http.StatusForbidden)
			return
		case strings.HasPrefix(r.URL.Path, "/v1/catalog/") && !r.URL.Query().Has("consistent"):
			<-late.Done()
		}
		consul.ServeHTTP(w, r)
	}))
	defer server.Close()
	defer answer()

	report := diagnose(t, "consul_addr = %q\ntoken_file = %q\ncleanup_token_file = %q",
		server.URL, inFile(t, "regkeep"), inFile(t, "weak"))

	if slices.ContainsFunc(report.Findings, func(f Finding) bool { return f.Check == "consul-servers" }) {
		t.Errorf("got %+v", report.Findings)
	}
}
