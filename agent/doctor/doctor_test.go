package doctor

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/go-hclog"

	"regkeep/agent/config"
	"regkeep/integration/cluster"
)

func TestDoctorNamesAFrozenServiceAndAnOrphanAndWritesNothing(t *testing.T) {
	dataDir, tokenFile := t.TempDir(), filepath.Join(t.TempDir(), "token")
	consul := cluster.NewStandIn(t, cluster.StandInOptions{DataDir: dataDir, Version: "1.16.4"})
	server := httptest.NewServer(consul)
	defer server.Close()
	if err := os.WriteFile(tokenFile, []byte("regkeep"), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, token := range []string{"regkeep", "owner", "revoked"} {
		consul.Mint(token)
	}
	consul.Do("revoked", http.MethodPut, "/v1/agent/service/register", `{"Name":"frozen","Check":{"TTL":"1h","Status":"passing"}}`)
	consul.Revoke("revoked")
	consul.Do("owner", http.MethodPut, "/v1/agent/check/fail/service:frozen", "")
	consul.Do("owner", http.MethodPut, "/v1/catalog/register", `{"Service":{"ID":"left","Service":"web"}}`)

	file := filepath.Join(t.TempDir(), "regkeep.hcl")
	text := fmt.Appendf(nil, "consul_addr = %q\ntoken_file = %q\nstate_dir = %q", server.URL, tokenFile, t.TempDir())
	if err := os.WriteFile(file, text, 0o600); err != nil {
		t.Fatal(err)
	}
	settings, err := config.Describe(file)
	if err != nil {
		t.Fatal(err)
	}
	report, err := Run(t.Context(), settings, hclog.NewNullLogger())

	if err != nil {
		t.Fatal(err)
	}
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
