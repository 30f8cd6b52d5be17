package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

func TestFlagBeatsConfigBeatsEnvironment(t *testing.T) {
	n := newStandInNode(t)
	config := n.WriteFile("regkeep.hcl", fmt.Sprintf("token_file = %q\ngc = false\ndry_run = true\n", n.tokenFile))
	t.Setenv("CONSUL_HTTP_TOKEN", n.mint().Secret)

	s := n.startDaemon("--config", config, "--dry-run=false")

	if s.GC || s.DryRun || s.Current("registration").Fingerprint != n.token.Fingerprint() {
		t.Errorf("want gc off, no dry run and token %s, got %+v", n.token.Fingerprint(), s)
	}
}

func TestExclusionsAddUp(t *testing.T) {
	n := newStandInNode(t)
	for _, id := range []string{"a", "b", "c"} {
		n.put("/v1/catalog/register", cluster.JSON{
			"Node": cluster.StandInNode, "Service": cluster.JSON{"ID": id, "Service": "web"},
		})
	}
	cleanup := func(flags ...string) cluster.Result {
		return n.regkeep(append([]string{
			"cleanup", "-consul-addr", n.consulURL, "-cleanup-token-file", n.tokenFile, "-grace", "100ms", "-apply",
			"-config", n.WriteFile("regkeep.hcl", `exclude = ["a"]`),
		}, flags...)...)
	}

	result := cleanup("-exclude", "b", "-json")

	var found struct{ Orphans []cluster.Orphan }
	if err := json.Unmarshal([]byte(result.Stdout), &found); err != nil || result.Code != 0 || len(found.Orphans) != 1 {
		t.Fatalf("want one orphan, got %s", result)
	}
	o := found.Orphans[0]
	if o.ServiceID != "c" || o.Kind != "catalog-only" || o.Result != "removed" || o.Evidence == "" || o.Row == nil {
		t.Errorf("the orphan is %+v", o)
	}
	if result := cleanup("-config", n.WriteFile("other.hcl", "max_deletes = 5")); result.Code != 2 {
		t.Errorf("with a second file: %s", result)
	}
	if left := slices.Sorted(maps.Keys(n.consul.Entries())); !slices.Equal(left, []string{"service/a", "service/b"}) {
		t.Errorf("the catalog has %v", left)
	}
}

func TestValidateNeedsNoServerAndNoSecret(t *testing.T) {
	s := newTerminal(t)
	validate := func(code int, mention string, flags ...string) {
		t.Helper()
		result := s.regkeep(append([]string{"validate"}, flags...)...)
		if result.Code != code || !strings.Contains(result.Stdout+result.Stderr, mention) {
			t.Errorf("validate %q: want exit code %d and %q, got %s", flags, code, mention, result)
		}
	}
	good := strings.NewReplacer("ABSENT", s.Path("absent"), "HOST", s.ClaimHost()).Replace(`
state_dir        = "ABSENT/state"
consul_addr      = "https://HOST:18501"
consul_data_dir  = "ABSENT/consul"
consul_ca_file   = "ABSENT/ca.pem"
consul_cert_file = "ABSENT/cert.pem"
consul_key_file  = "ABSENT/key.pem"
vault_addr       = "https://HOST:18200"
vault_creds      = "consul/creds/web"
token_sink       = "ABSENT/sink"
token_sink_group = "absent-group"
gateway          = "HOST:18502"
gateway_key_file = "ABSENT/gateway-key"
`)

	validate(0, "valid", "-config", s.WriteFile("good.hcl", good))
	if _, err := os.Stat(s.Path("absent")); err == nil {
		t.Error("validate has written something")
	}
	for mention, line := range map[string]string{
		"overlpa": `overlpa = "1m"`, "soon": `overlap = "soon"`,
		"no source": `token "a" {}`, "loud": `log_level = "loud"`,
	} {
		validate(2, mention, "-config", s.WriteFile("bad.hcl", good+line))
	}
	validate(2, "missing.hcl", "-config", s.Path("missing.hcl"))
	validate(2, "-config")
}
