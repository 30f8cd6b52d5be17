//go:build systemd

package systemd

import (
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

const nomadsPolicy = `
agent_prefix "" { policy = "read" }
node_prefix "" { policy = "read" }
service_prefix "" { policy = "write" }`

// guideBlocks returns the code blocks of docs/setup.md in one language, from the sections whose headings match.
func (n *node) guideBlocks(heading, language string) []string {
	n.t.Helper()
	return n.manualBlocks("setup.md", heading, language)
}

func (n *node) manualBlocks(page, heading, language string) (blocks []string) {
	n.t.Helper()
	for section := range strings.SplitSeq(n.readSource("../../docs/"+page), "\n## ") {
		if !regexp.MustCompile("^" + heading).MatchString(section) {
			continue
		}
		for _, match := range regexp.MustCompile("(?s)```"+language+"\n(.*?)```").FindAllStringSubmatch(section, -1) {
			blocks = append(blocks, match[1])
		}
	}
	if len(blocks) == 0 {
		n.t.Fatalf("docs/%s has no %s block under %q", page, language, heading)
	}
	return blocks
}

// guideCommands returns the commands of those sections, one for each line.
func (n *node) guideCommands(heading string) []string {
	n.t.Helper()
	script := strings.ReplaceAll(strings.Join(n.guideBlocks(heading, "sh"), ""), "\\\n", "")
	return strings.Split(strings.TrimSpace(script), "\n")
}

// follow runs one of the guide's commands. The administrator's machine is the node too, so there is nothing to
// copy, and only the commands without sudo get the administrator's tokens.
func (n *node) follow(command string) cluster.Result {
	n.t.Helper()
	const prelude = `cd /root; sudo() { env -u CONSUL_HTTP_TOKEN -u VAULT_TOKEN "$@"; }; scp() { :; }
export CONSUL_HTTP_ADDR=%s CONSUL_HTTP_TOKEN=%s VAULT_ADDR=%s VAULT_TOKEN=%s
`
	addresses := strings.NewReplacer("https://consul.example.com:8501", n.Server().URL)
	result := n.try(fmt.Sprintf(prelude, n.Server().URL, n.Root, n.vault.URL,
		n.vault.Credential()) + addresses.Replace(command))
	n.t.Logf("$ %s\n%s%s", command, result.Stdout, result.Stderr)
	n.ForbidSecrets("the output of "+command, result.Stdout+result.Stderr)
	return result
}

func (n *node) mustFollow(command string) string {
	n.t.Helper()
	result := n.follow(command)
	if result.Code != 0 {
		n.t.Fatalf("%s exited with %d", command, result.Code)
	}
	return result.Stdout
}

// giveStaticTokens puts a new token in Consul's JSON file and one in Nomad's HCL file.
func (n *node) giveStaticTokens() (agent, nomad cluster.Token) {
	n.t.Helper()
	agent, nomad = n.Mint(cluster.AgentPolicy(n.Agent.Node)), n.Mint(nomadsPolicy)
	n.run(fmt.Sprintf(`sed -i 's/"tokens":{}/"tokens":{"agent":"%s"}/' /etc/consul.d/base.json`, agent.Secret))
	n.write("/etc/nomad.d/token.hcl", fmt.Sprintf("consul {\n  token = %q\n}", nomad.Secret))
	return agent, nomad
}

// tasks returns the processes of the jobs' tasks.
func (n *node) tasks() string {
	n.t.Helper()
	return n.run("grep -slx sleep /proc/[0-9]*/comm | sort || true")
}

func TestTheGuideLeadsToANodeWithNoStaticTokenAndBack(t *testing.T) {
	takeTurn(t)
	n := bootNode(t, nodeOptions{})
	n.vault.Must(http.MethodDelete, "/v1/sys/mounts/consul", nil, nil)
	n.vault.Must(http.MethodDelete, "/v1/sys/auth/approle", nil, nil)
	n.installConsul()
	n.write("/etc/consul.d/mesh.hcl", "ports { grpc = 18503 }")
	agentToken, nomadToken := n.giveStaticTokens()
	n.run("dpkg -i " + currentPackage + "; systemctl enable --now consul.service")
	n.installNomad(cluster.NomadOptions{})
	n.runJob("job")
	n.waitServed("job")
	tasks := n.tasks()
	const listFiles = "find /etc/consul.d /etc/nomad.d /etc/regkeep /etc/systemd/system -printf '%p %u %m\n' | sort"
	files := n.run(listFiles)

	settings := strings.ReplaceAll(n.guideBlocks(`1\.`, "hcl")[0], "https://vault.example.com:8200", n.vault.URL)
	n.write("/root/regkeep.hcl", fmt.Sprintf("%sconsul_addr = %q", settings, n.Agent.URL))
	commands := n.guideCommands(`\d\.`)
	if len(commands) > 6 {
		t.Errorf("the guide has %d commands", len(commands))
	}
	var printed, setUpNode string
	for _, command := range commands {
		if strings.Contains(command, "setup node") {
			setUpNode = command
		}
		if !strings.Contains(command, "$ACCESSOR") {
			printed += n.mustFollow(command)
			continue
		}
		for _, match := range regexp.MustCompile(`token delete -id (\S+)`).FindAllStringSubmatch(printed, -1) {
			n.mustFollow("ACCESSOR=" + match[1] + "; " + command)
		}
	}
	n.WaitRevoked(agentToken)
	n.WaitRevoked(nomadToken)
	n.nomad.WaitReady()
	n.waitServed("job")
	n.waitUntil(fmt.Sprintf(`[ -z "$(grep -rl -e %s -e %s /etc /opt/consul)" ]`, agentToken.Secret, nomadToken.Secret))
	if now := n.tasks(); now != tasks || now == "" {
		t.Errorf("the tasks were %q, and are %q", tasks, now)
	}

	t.Log("a new job, and a rotation")
	n.runJob("second")
	n.waitWell()
	n.run("regkeep rotate -revoke-now")
	n.waitServed("job", "second")

	t.Log("a reboot")
	n.powerOff()
	n.boot()
	n.waitServed("job", "second")
	n.waitWell()

	n.wantProxiesSentByVersion()

	n.getUpWithoutRegkeep(setUpNode)

	t.Log("a second run")
	var second struct {
		Changed bool
		Changes []cluster.JSON
	}
	output := n.mustFollow(setUpNode + " -json")
	if err := json.Unmarshal([]byte(output), &second); err != nil || second.Changed || len(second.Changes) > 0 {
		t.Errorf("it gives %+v, %v", second, err)
	}

	t.Log("there is no way back without living tokens")
	back := n.guideCommands("The way back")
	if result := n.follow(back[0]); result.Code != 1 || !strings.Contains(result.Stderr, "acl.tokens.agent") {
		t.Fatalf("want a refusal with the next step: %s", result)
	}

	t.Log("new static tokens are taken out, and come back")
	tasks = n.tasks()
	_, nomadToken = n.giveStaticTokens()
	n.mustFollow(setUpNode)
	n.mustFollow(back[0])
	// The servers keep what a living lease still uses, and say so.
	if result := n.follow(back[1]); result.Code != 0 && result.Code != 3 {
		t.Errorf("the way back on the servers: %s", result)
	}
	for _, accessor := range n.vaultTokens() {
		n.Server().Must(http.MethodDelete, "/v1/acl/token/"+accessor, nil, nil)
	}
	n.run("! systemctl is-active regkeep.service regkeep.socket")
	n.run("grep -rq " + nomadToken.Secret + " /etc/nomad.d")
	n.run(fmt.Sprintf(`[ "$(grep -rl %s /opt/consul/services | wc -l)" = 2 ]`, nomadToken.Secret))
	n.waitServed("job", "second")
	if now := n.run(listFiles); now != files || n.tasks() != tasks {
		t.Errorf("the tasks were %q, and are %q. The files were\n%s\nand are\n%s", tasks, n.tasks(), files, now)
	}
}

// getUpWithoutRegkeep follows the runbook, and comes back as it says.
func (n *node) getUpWithoutRegkeep(setUpNode string) {
	n.t.Helper()
	blocks := n.manualBlocks("runbook.md", "Consul will not start", "sh")
	secrets := regexp.MustCompile(`SecretID:\s+(\S+)`).FindAllStringSubmatch(n.mustFollow(blocks[1]), -1)
	n.mustFollow(fmt.Sprintf("set -e; AGENT_TOKEN=%s NOMADS_TOKEN=%s\n%s", secrets[0][1], secrets[1][1], blocks[2]))
	n.nomad.WaitReady()
	n.runJob("rescued")
	n.waitServed("job", "second", "rescued")
	n.nomad.StopJob("rescued")

	n.run("! systemctl is-active regkeep.service")
	n.run("rm /etc/nomad.d/zz-regkeep.hcl")
	n.mustFollow(setUpNode)
	for _, match := range secrets {
		var token cluster.Token
		n.Server().As(match[1]).Get("/v1/acl/token/self", &token)
		n.Revoke(token)
	}
	n.nomad.WaitReady()
	n.waitServed("job", "second")
	n.waitWell()
}

// wantProxiesSentByVersion expects Nomad's proxies at the gateway, whose socket systemd holds. Before Consul 1.9
// they must stay with the agent, since they would need regkeep for each new connection.
func (n *node) wantProxiesSentByVersion() {
	n.t.Helper()
	const meshSocket = "/run/regkeep-grpc.sock"
	for _, command := range []string{
		"grep grpc_address /etc/nomad.d/zz-regkeep.hcl",
		"systemctl show -p Listen regkeep.socket",
		"regkeep doctor -all -config /etc/regkeep/regkeep.hcl | grep -A1 'answers at'",
	} {
		if result := n.try(command); strings.Contains(result.Stdout, meshSocket) != n.Version.AtLeast("1.9") {
			n.t.Errorf("on Consul %s, %s: %s", n.Version, command, result)
		}
	}
}
