package integration

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

const byHand = "by-hand.md"

// manualBlocks returns the code blocks in a language that stand between a
// heading of a page and the next heading.
func manualBlocks(t *testing.T, page, heading, language string) (blocks []string) {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("..", "docs", page))
	if err != nil {
		t.Fatal(err)
	}
	var section, fence, block string
	for line := range strings.Lines(string(text)) {
		switch trimmed := strings.TrimSpace(line); {
		case fence == "" && strings.HasPrefix(trimmed, "```"):
			fence, block = trimmed, ""
		case fence == "" && strings.HasPrefix(line, "#"):
			section = strings.TrimLeft(trimmed, "# ")
		case trimmed == "```":
			if section == heading && fence == "```"+language {
				blocks = append(blocks, block)
			}
			fence = ""
		default:
			block += line
		}
	}
	if len(blocks) == 0 {
		t.Fatalf("%s has no %s block under %q", page, language, heading)
	}
	return blocks
}

// manualReader is an operator who types what the manual says, on one node.
type manualReader struct {
	*cluster.Cluster
	t     *testing.T
	agent *cluster.Agent
	vault *cluster.Vault

	gateway       string
	substitutions *strings.Replacer
	// shell is the environment of every command, and admin what an administrator adds to it.
	shell, admin []string
}

// startBareVault returns a Vault with no Consul secrets engine and no AppRole.
func startBareVault(c *cluster.Cluster) *cluster.Vault {
	vault := c.StartVault()
	vault.Must(http.MethodDelete, "/v1/sys/mounts/consul", nil, nil)
	vault.Must(http.MethodDelete, "/v1/sys/auth/approle", nil, nil)
	return vault
}

func newManualReader(t *testing.T, c *cluster.Cluster, agent *cluster.Agent, vault *cluster.Vault) *manualReader {
	t.Helper()
	r := &manualReader{Cluster: c, t: t, agent: agent, vault: vault, gateway: c.ClaimHost() + ":18502"}
	r.substitutions = strings.NewReplacer(
		"/etc/", r.path("/etc")+"/", "/run/", r.path("/run")+"/", "/var/", r.path("/var")+"/", "/usr/", r.path("/usr")+"/",
		"/opt/consul", agent.DataDir, "client-1", agent.Node, "-o consul", fmt.Sprint("-o ", os.Getuid()),
		"https://vault.example.com:8200", vault.URL, "https://consul.example.com:8501", c.Server().URL, "127.0.0.1:8599", r.gateway,
	)
	r.shell = []string{"PATH=" + r.path("/bin") + ":" + os.Getenv("PATH"), "CONSUL_HTTP_ADDR=" + agent.URL}
	r.admin = []string{"CONSUL_HTTP_TOKEN=" + c.Root, "VAULT_ADDR=" + vault.URL, "VAULT_TOKEN=" + vault.Credential()}

	for name, program := range c.ServerPrograms() {
		r.installProgram(name, fmt.Sprintf(`exec '%s' "$@"`, program))
	}
	// The default state directory is substituted like those that are written out.
	r.installProgram("regkeep", fmt.Sprintf(`command=$1; shift
case $command in init | fleet | setup) ;; *) set -- -state-dir '%s' "$@" ;; esac
exec '%s' "$command" "$@"`, r.path("/var/lib/regkeep"), c.JobBinary()))
	r.installProgram("sudo", `exec "$@"`)
	r.installProgram("systemctl", fmt.Sprintf(`echo "$@" >>'%s'`, r.path("/systemctl.log")))
	return r
}

// path returns where a path of the node's file system is in the sandbox.
func (r *manualReader) path(path string) string { return r.Path(r.agent.Node+"-root", path) }

func (r *manualReader) installProgram(name, script string) {
	r.t.Helper()
	path := r.WriteFile(r.path("/bin/"+name), "#!/bin/sh\n"+script+"\n")
	if err := os.Chmod(path, 0o700); err != nil {
		r.t.Fatal(err)
	}
}

// start stands in for a terminal. A command that fails, in a pipeline too, ends the script.
func (r *manualReader) start(script string, env ...string) *cluster.Command {
	r.t.Helper()
	script = r.substitutions.Replace(script)
	if address := regexp.MustCompile(`example\.com|localhost|127\.0\.0\.1:\d{4}\b`).FindString(script); address != "" {
		r.t.Fatalf("%s has no substitute in:\n%s", address, script)
	}
	return r.StartBinary("bash", slices.Concat(r.shell, env), "-euo", "pipefail", "-c", script)
}

func (r *manualReader) run(script string, env ...string) cluster.Result {
	r.t.Helper()
	result := r.start(script, env...).Result()
	if result.Code != 0 {
		r.t.Fatalf("the manual's commands failed:\n%s\n%s", script, result)
	}
	return result
}

// follow runs the commands under each heading of a page, as an administrator.
func (r *manualReader) follow(page string, headings ...string) {
	r.t.Helper()
	for _, heading := range headings {
		for _, block := range manualBlocks(r.t, page, heading, "sh") {
			r.run(block, r.admin...)
		}
	}
}

// followWithDaemon runs the commands under a heading of by-hand.md with no
// administrator's token, and leaves `regkeep agent` running.
func (r *manualReader) followWithDaemon(heading string) *cluster.Daemon {
	r.t.Helper()
	d := r.agent.NewDaemon()
	d.StateDir = r.path("/var/lib/regkeep")
	script := strings.Join(manualBlocks(r.t, byHand, heading, "sh"), "")
	for command := range strings.Lines(strings.ReplaceAll(script, "\\\n", " ")) {
		if strings.HasPrefix(command, "regkeep agent ") {
			d.Command = r.start("exec " + command)
			d.WaitHealthy()
		} else {
			r.run(command)
		}
	}
	if d.Command == nil {
		r.t.Fatalf("no daemon is started under %q", heading)
	}
	return d
}

func (r *manualReader) recipe(name string) string {
	r.t.Helper()
	return manualBlocks(r.t, byHand, name, "hcl")[0]
}

func (r *manualReader) startRecipe(settings string) *cluster.Daemon {
	r.t.Helper()
	r.WriteFile(r.path("/etc/regkeep/regkeep.hcl"), r.substitutions.Replace(settings))
	return r.followWithDaemon("Choose a recipe")
}

func (r *manualReader) setUpFleet() {
	r.t.Helper()
	r.follow("permissions.md", "Policies for a fleet", "The engine and the login method", "Roles and policy")
}

// sinkToken waits until the sink has the daemon's current token.
func (r *manualReader) sinkToken(d *cluster.Daemon) (token cluster.Token) {
	r.t.Helper()
	d.WaitStatus("the sink has the current token", func(s cluster.Status) bool {
		token = r.ReadToken(r.path("/var/lib/regkeep/consul-token"))
		return token.Fingerprint() == s.Current("registration").Fingerprint
	})
	return token
}
