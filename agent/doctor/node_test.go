package doctor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"

	"regkeep/agent"
	"regkeep/agent/config"
	"regkeep/agent/control"
	"regkeep/integration/cluster"
)

// standInNode is a Consul and a Vault in memory, and a directory with the files that the settings name.
type standInNode struct {
	*cluster.StandIn
	vault    *cluster.StandInVault
	t        *testing.T
	dir      string
	settings *config.Settings
}

// newStandInNode puts the node's directory in place of DIR. The tokens "cleanup" and "web" are in files of their names.
func newStandInNode(t *testing.T, settings string) *standInNode {
	t.Parallel()
	consul := cluster.NewStandIn(t, cluster.StandInOptions{DataDir: t.TempDir(), Version: "1.16.4"})
	n := &standInNode{StandIn: consul, vault: cluster.NewStandInVault(consul), t: t, dir: t.TempDir()}
	for _, token := range []string{"cleanup", "web", "vault"} {
		n.Mint(token)
		n.write(token, token, 0o600)
	}
	settings += fmt.Sprintf("\nconsul_addr = %q\nvault_addr = %q\n",
		cluster.ServeStandIn(t, consul), cluster.ServeStandIn(t, n.vault))
	settings += "vault_token_file = \"DIR/vault\"\ncleanup_token_file = \"DIR/cleanup\"\nstate_dir = \"DIR/state\"\n"
	var err error
	n.settings, err = config.Describe(n.write("regkeep.hcl", strings.ReplaceAll(settings, "DIR", n.dir), 0o600))
	if err != nil {
		t.Fatal(err)
	}
	return n
}

func (n *standInNode) write(name, text string, mode os.FileMode) string {
	path := filepath.Join(n.dir, name)
	if err := os.WriteFile(path, []byte(text), mode); err != nil {
		n.t.Fatal(err)
	}
	return path
}

func (n *standInNode) register(token, name string) {
	n.Do(token, http.MethodPut, "/v1/agent/service/register",
		`{"Name":"`+name+`","Check":{"TTL":"1h","Status":"passing"}}`)
}

// diagnose runs doctor. Each wanted finding is its level, its check, and some words of its message.
func (n *standInNode) diagnose(wanted ...string) *Report {
	n.t.Helper()
	report, err := Run(n.t.Context(), n.settings, hclog.NewNullLogger())
	if err != nil {
		n.t.Fatal(err)
	}
	for _, want := range wanted {
		parts := strings.SplitN(want+" ", " ", 3)
		if !slices.ContainsFunc(report.Findings, func(f Finding) bool {
			return string(f.Level) == parts[0] && f.Check == parts[1] &&
				strings.Contains(f.Message, strings.TrimSpace(parts[2]))
		}) {
			n.t.Errorf("no finding is %q", want)
		}
	}
	if n.t.Failed() {
		for _, f := range report.Findings {
			n.t.Log(f)
		}
	}
	return report
}

// startDaemon returns when the daemon's status is as wanted.
func (n *standInNode) startDaemon(isWanted func(*control.Status) bool) (stop func()) {
	ctx, cancel := context.WithCancel(n.t.Context())
	var running sync.WaitGroup
	stop = func() { cancel(); running.Wait() }
	n.t.Cleanup(stop)
	running.Go(func() {
		load := func() (*config.Settings, error) { return n.settings, nil }
		if err := agent.Run(ctx, agent.Options{Load: load, Logs: io.Discard}); err != nil {
			n.t.Error(err)
		}
	})
	cluster.Eventually(n.t, "the daemon's status is as wanted", func() error {
		status, err := control.Client{StateDir: n.settings.StateDir}.Status(ctx)
		if err == nil && !isWanted(status) {
			return fmt.Errorf("its status is %+v", status)
		}
		return err
	})
	return stop
}

const agentToken = `
agent_tokens_file = "DIR/tokens.json"
token "node" {
  vault_creds = "consul/creds/node"
  agent_slots = ["agent"]
}
`

func TestDoctorFindsNothingWrongBesideAHealthyDaemonAndEndsItsLeases(t *testing.T) {
	n := newStandInNode(t, agentToken+`
token_file       = "DIR/web"
fleet_prefix     = "fleet"
real_time        = false
gateway          = "unix://DIR/gateway"
gateway_key_file = "DIR/key"
`)
	n.write("key", strings.Repeat("0123456789abcdef", 2), 0o600)
	n.register("web", "web")
	stop := n.startDaemon(func(s *control.Status) bool { return !s.Troubled() && len(s.Slots) > 0 })

	report := n.diagnose("ok daemon", "ok gateway", "ok gateway-key", "ok vault", "ok cold-start", "ok agent-slot",
		"ok agent-token alive", "ok entries (1 checked)", "ok registration-token", "ok cleanup-token", "ok named-token")
	// The stand-in's tokens have every right.
	if slices.ContainsFunc(report.Findings, func(f Finding) bool { return f.Level != OK && f.Check != excessCheck }) {
		t.Errorf("the findings are %+v", report.Findings)
	}
	_, daemons := n.vault.Revocation("lease-1")
	if _, own := n.vault.Revocation("lease-2"); daemons || !own {
		t.Errorf("the daemon's lease is revoked: %t, and doctor's: %t", daemons, own)
	}

	stop()
	n.Revoke("lease-1")
	n.diagnose("warning daemon is stopped", "warning gateway does not answer", "problem agent-token is dead")
}

func TestDoctorNamesEachRuleThatATokenLacks(t *testing.T) {
	n := newStandInNode(t, `
token_file = "DIR/web"
token "dns" {
  vault_creds = "consul/creds/dns"
  agent_slots = ["default", "dns"]
}
`)
	n.register("web", "web")
	n.Deny("web", "write", "service")
	n.Deny("web", "read", "node")
	n.Deny("cleanup", "write", "node", "agent")
	n.diagnose(
		`problem permission the registration token lacks service_prefix "" { policy = "write" }`,
		`problem permission the registration token lacks node_prefix "" { policy = "read" }`,
		`problem permission the cleanup token lacks node "node-1" { policy = "write" }`,
		`problem permission the cleanup token lacks agent "node-1" { policy = "write" }`,
		"problem agent-slot came with Consul 1.17", "problem agent-slot every caller without a token",
		"warning agent-slot loses its slots",
	)
}

func TestDoctorTriesTheRoleOfEachService(t *testing.T) {
	n := newStandInNode(t, `
token "each" {
  vault_creds    = "consul/creds/{service}"
  adopt_services = ["*"]
}
`)
	n.Mint("gone")
	for _, name := range []string{"api", "db"} {
		n.register("gone", name)
	}
	n.Revoke("gone")
	n.Deny("lease-2", "write", "service")
	n.diagnose("warning service-tokens consul/creds/api can write every service",
		"problem permission consul/creds/db lacks")
}

func TestWithoutTheAgentDoctorRehearsesAColdStart(t *testing.T) {
	n := newStandInNode(t, agentToken)
	n.Fail("/", http.StatusInternalServerError)
	n.diagnose("failed consul-agent", "ok vault", "unknown cold-start Consul was not asked")
	if _, revoked := n.vault.Revocation("lease-1"); !revoked {
		t.Error("the lease was left alive")
	}
	n.vault.Fail("/v1/consul/creds/", http.StatusForbidden)
	n.diagnose("problem named-token", "unknown cold-start no confirmed token for node")
	n.write("tokens.json", `{"datacenter":"dc1"}`, 0o600)
	n.diagnose("problem cold-start something other than acl.tokens")
}

func TestDoctorCallsNothingWellThatNoTokenCouldRead(t *testing.T) {
	n := newStandInNode(t, `token_file = "DIR/web"`)
	n.Revoke("web")
	n.Fail("/v1/agent/self", http.StatusForbidden)
	report := n.diagnose("problem registration-token", "problem permission ask the agent its name",
		"unknown not-checked")
	if report.Count(OK) > 0 {
		t.Errorf("the findings are %+v", report.Findings)
	}
}

func TestNomadUnaskedIsOneFindingAndAWarningIfItsEntriesAreKept(t *testing.T) {
	n := newStandInNode(t, "token_file = \"DIR/web\"\nreal_time = false")
	const task = "_nomad-task-24bcdbdf-0d85-8d1f-5593-6d4e3029eb3d-group-g-"
	n.register("web", task+"api")
	n.startDaemon(func(s *control.Status) bool { return !s.Troubled() })
	if report := n.diagnose("warning nomad dead allocations"); report.Count(Unknown) > 0 {
		t.Errorf("the findings are %+v", report.Findings)
	}
	n.Mint("other")
	n.register("other", task+"db")
	if report := n.diagnose("unknown nomad dead allocations"); report.Count(Unknown) != 1 {
		t.Errorf("the findings are %+v", report.Findings)
	}
}

func TestDoctorRepeatsTheDaemonsProblemsEvenIfItCannotReadTheNode(t *testing.T) {
	n := newStandInNode(t, "token_file = \"DIR/missing\"\nreal_time = false")
	n.startDaemon(func(s *control.Status) bool { return len(s.Problems) > 0 })
	n.Fail("/", http.StatusInternalServerError)
	report := n.diagnose("failed consul-agent")
	if !slices.ContainsFunc(report.Findings, func(f Finding) bool {
		return f.Level == Problem && strings.HasPrefix(f.Message, "the daemon reports: ")
	}) {
		t.Errorf("the findings are %+v", report.Findings)
	}
}

func TestAStoppedDaemonDoesNotFailTheCheckBeforeItsStart(t *testing.T) {
	n := newStandInNode(t, agentToken+"token_file = \"DIR/web\"\nreal_time = false")
	stop := n.startDaemon(func(s *control.Status) bool { return !s.Troubled() })
	stop()
	if report := n.diagnose("warning daemon is stopped"); !strings.Contains(fmt.Sprint(report.Findings), "systemctl start regkeep") {
		t.Errorf("the findings are %+v", report.Findings)
	}
}

func TestTheAdviceOnAMissingGatewayKeyMindsItsCallers(t *testing.T) {
	t.Parallel()
	var e checker
	e.checkGatewayKeys("registration", filepath.Join(t.TempDir(), "key"))
	for _, want := range []string{"callers", "regkeep setup node -apply -restart"} {
		if !strings.Contains(e.Findings[0].Remedy, want) {
			t.Errorf("%q lacks %q", e.Findings[0].Remedy, want)
		}
	}
}

func TestDoctorPromisesNoMoveOfWhatAWithdrawnTokenWrote(t *testing.T) {
	n := newStandInNode(t, "vault_creds = \"consul/creds/web\"\nadopt = \"*\"\nreal_time = false\n")
	n.startDaemon(func(s *control.Status) bool { return s.Ready })
	daemon := control.Client{StateDir: n.settings.StateDir}
	if _, err := daemon.Rotate(t.Context(), control.RotateOptions{RevokeNow: true}, time.Minute); err != nil {
		t.Fatal(err)
	}
	n.Mint("lease-1") // as the agent's cache has it
	n.register("lease-1", "late")
	n.Revoke("lease-1")
	cluster.Eventually(t, "the daemon has seen it", func() error {
		status, err := daemon.Status(t.Context())
		if err == nil && len(status.Entries) == 0 {
			return errors.New("it lists no entry")
		}
		return err
	})

	for _, f := range n.diagnose("problem stranded after its token was withdrawn").Findings {
		if strings.Contains(f.Remedy, "will move it") {
			t.Errorf("doctor says %+v", f)
		}
	}
}
