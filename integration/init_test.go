package integration

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

func TestPrintedConfigLeadsFromVault(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	vault := n.StartVault()
	creds := vault.AddRole("web", n.policy, time.Hour, time.Hour)
	login, sink := vault.NewToken(time.Hour, "web"), n.Path(`sink "${x}" %{y} \z`)
	config := n.WriteFile("regkeep.hcl", n.Init("config", "-state-dir", n.Path("state"), "-token-sink", sink,
		"-consul-addr", n.Agent.URL, "-consul-data-dir", n.Agent.DataDir, "-vault-addr", vault.URL, "-vault-creds", creds))
	n.strand("_nomad-client-a")

	n.StartRegkeep(nil, "agent", "-config", config, "-vault-token-file", n.WriteFile("vault-token", login))

	cluster.Eventually(t, "Nomad's entry is on the sink's token", func() error { return n.Agent.AllOn(n.ReadToken(sink)) })
}

func TestADeclaredNameIsLiteralInThePrintedPolicy(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{})
	c.WriteFile("team/services.hcl", `services = [{ name = "*" }, { name = "pay*" }, { name = "web" }]`)
	config := c.WriteFile("regkeep.hcl", fmt.Sprintf(`
cleanup_token_file = "/cleanup"
token "team" {
  token_file     = "/team"
  services_dir   = %q
  adopt_services = ["team-*"]
}`, c.Path("team")))

	token := c.Mint(c.Init("policy-token", "-config", config, "-name", "team"))

	for name, want := range map[string]bool{"*": true, "web": true, "team-a": true, "db": false, "payments": false} {
		err := c.Agent.As(token.Secret).Do(http.MethodPut, "/v1/agent/service/register", object{"Name": name}, nil)
		if (err == nil) != want {
			t.Errorf("registering %q: %v", name, err)
		}
	}
	c.WriteFile("team/disk.hcl", `check { id = "disk", name = "disk", ttl = "1h" }`)
	if result := c.Regkeep("init", "policy-token", "-config", config, "-name", "team"); result.Code != 2 {
		t.Errorf("a file got its token the right to write every node: %s", result)
	}
	if rules := c.Init("policy-token", "-config", config, "-name", "team", "-node", "n"); !strings.Contains(rules, `node "n"`) {
		t.Errorf("with -node, the policy is %s", rules)
	}
}

func TestUnitsAndJobsRunTheProgramThatPrintedThem(t *testing.T) {
	t.Parallel()
	s := cluster.NewSandbox(t)
	link := s.Path("regkeep-link")
	if err := os.Symlink(s.PlainRegkeep(), link); err != nil {
		t.Fatal(err)
	}
	for _, what := range []string{"systemd", "systemd-consul", "systemd-consul-start", "nomad", "nomad-cleanup"} {
		for _, program := range []string{s.PlainRegkeep(), link} {
			result := s.StartBinary(program, nil, "init", what).Result()
			if !strings.Contains(result.Stdout, program) || strings.Contains(result.Stdout, "/usr/local/bin") {
				t.Errorf("%s init %s does not name that program: %s", program, what, result.Stderr)
			}
		}
	}
}
