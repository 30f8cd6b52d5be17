package integration

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// metricsFlag returns the flag that makes a daemon serve its pages, and a way to read one.
func (n *node) metricsFlag() (flag string, page func(path string) gateReply) {
	g := newGate(n.t, n.Sandbox)
	return "-http=" + g.metricsAt, func(path string) gateReply { return g.askAt(g.metricsAt, "", http.MethodGet, path, "") }
}

// wantEverywhere checks that status, the metrics and doctor all have a problem.
func (n *node) wantEverywhere(d *cluster.Daemon, page func(string) gateReply, code string, words ...string) {
	n.t.Helper()
	d.WaitStatus("status has the problem "+code, func(s cluster.Status) bool { return hasProblem(s, code, words...) })
	if series := fmt.Sprintf("regkeep_problem{code=%q} 1", code); !strings.Contains(page("/metrics").body, series) {
		n.t.Errorf("the metrics lack %s", series)
	}
	diagnosis := n.doctor(n.flags("-state-dir", d.StateDir)...)
	diagnosis.wantCode(n.t, 3)
	diagnosis.want(n.t, "problem", code, words...)
}

func TestAgentWithoutATokenOfItsOwnIsReported(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	good := n.Agent.Token
	n.Agent.Put("/v1/agent/token/agent", object{"Token": ""})
	n.Agent.RegisterPassing(n.token, "web-1", "web-2", "last")
	flag, page := n.metricsFlag()
	d := n.startDaemon(flag)

	n.Agent.Deregister("web-1")
	n.Agent.Deregister("web-2")

	n.Agent.WaitServices("last")
	if !n.Version.AtLeast("1.15") { // It deregisters with the service's token, so nothing is wrong.
		d.WaitHealthy()
		return
	}
	n.wantEverywhere(d, page, "agent-token", "set-agent-token")
	n.Agent.Put("/v1/agent/token/agent", object{"Token": good.Secret})
	n.Agent.Deregister("last")
	d.WaitHealthy()
}

func TestEntriesAreStrandedWhileTheOnlyTokenIsDead(t *testing.T) {
	t.Parallel()
	n := startNode(t, cluster.Options{Config: map[string]string{"client-1": `acl { token_ttl = "1s" }`}}, cluster.RegistrationPolicy)
	n.Agent.RegisterPassing(n.token, "web-1")
	flag, page := n.metricsFlag()
	d := n.Agent.StartDaemon("-token-file", n.tokenFile, flag)

	n.Revoke(n.token)
	n.Agent.SetCheck("web-1-ttl", "critical")

	d.WaitProblem("token-dead")
	d.WaitStatus("the entry is stranded", func(s cluster.Status) bool {
		return !s.Ready && s.Entry("web-1").State == "stranded" && strings.Contains(page("/metrics").body, `regkeep_entries{state="stranded"} 1`)
	})
	n.replaceToken()
	n.Agent.WaitCheck("web-1-ttl", "critical")
	d.WaitHealthy()
}

func TestMoveThatTheFullDiskHidIsReportedAfterARestart(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Agent.RegisterPassing(n.token, "web-1")
	flag, page := n.metricsFlag()
	d := n.startDaemon(flag)
	d.WaitPass()
	d.FillDisk()
	n.Agent.RegisterPassing(n.token, "never-recorded")
	n.rotate()
	d.Kill()
	unrecorded := n.replaceToken()

	d.Start()

	n.wantEverywhere(d, page, "scope", "2 in all", "-adopt")
	t.Log("the report outlasts a restart, and its remedy works")
	d.Stop()
	d.Start()
	d.WaitProblem("scope")
	d.Stop()
	d.Flags = append(d.Flags, "-adopt", "*")
	n.Revoke(unrecorded)
	d.Start()
	n.Agent.WaitAllOn(n.token)
	d.WaitHealthy()
}

func TestFightsOverARowAndOverADeclarationAreReported(t *testing.T) {
	t.Parallel()
	fightUntilReported(t)
}

// fightUntilReported returns a daemon that reports two fights, both of which the other side has given up.
func fightUntilReported(t *testing.T) *cluster.Daemon {
	n := newNode(t)
	n.Agent.RegisterPassing(n.token, "web-1")
	n.WriteFile("services/db.json", `{"service": {"name": "db"}}`)
	flag, page := n.metricsFlag()
	d := n.startDaemon(flag, "-services-dir", n.Path("services"))
	n.Agent.WaitServices("db", "web-1")

	// The agent's own full sync can put the row back first, and that is no round of the fight.
	for len(d.Events("repair"))-len(d.Events("repair-failed")) < 3 {
		n.Server().Put("/v1/catalog/deregister", object{"Node": n.Agent.Node, "ServiceID": "web-1"})
		n.Agent.WaitServices("db", "web-1")
		d.WaitPass()
	}
	n.wantEverywhere(d, page, "fight", "web-1", "catalog row")
	for range 3 {
		n.Agent.Deregister("db")
		n.Agent.WaitServices("db", "web-1")
		d.WaitPass()
	}
	d.WaitStatus("both are reported", func(s cluster.Status) bool { return hasProblem(s, "fight", "db", "2 in all", "at the agent") })
	return d
}

func TestAgentPastItsLimitIsNotCalledDown(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	d := n.startDaemon()

	d.Consul.Answer("", http.StatusTooManyRequests, "Your IP is issuing too many concurrent connections, please rate limit your calls")

	status := d.WaitProblem("consul-agent")
	if !hasProblem(status, "consul-agent", "http_max_conns_per_client") || hasProblem(status, "consul-agent", "running") {
		t.Errorf("status has %+v", status.Problems)
	}
	if result := n.Regkeep(append([]string{"doctor", "-consul-addr", d.Consul.URL}, n.flags()...)...); result.Code == 0 ||
		!strings.Contains(result.Stdout, "http_max_conns_per_client") || strings.Contains(result.Stdout, "start the Consul agent") {
		t.Errorf("doctor: %s", result)
	}
}

func TestAgentWithANewNodeIDGetsARemedyThatWorks(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Agent.RegisterPassing(n.token, "web-1")
	flag, page := n.metricsFlag()
	d := n.startDaemon(flag)

	n.Agent.Stop()
	n.Agent.Config = fmt.Sprintf("node_id = %q", cluster.UUID())
	n.Agent.Start()
	// The agent opens its API a moment before it has a server to ask about the token.
	cluster.Eventually(t, "the check has failed", func() error {
		return n.Agent.Do(http.MethodPut, "/v1/agent/check/update/web-1-ttl", object{"Status": "critical"}, nil)
	})

	n.wantEverywhere(d, page, "node", "node ID", "consul leave")
	if findings := n.doctor(n.flags()...).Findings; strings.Contains(fmt.Sprint(findings), "will repair it") {
		t.Errorf("doctor promises a repair: %+v", findings)
	}
	n.Agent.Leave()
	n.Agent.Start()
	n.Agent.WaitCheck("web-1-ttl", "critical")
	d.WaitHealthy()
}

func TestNodeThatTheServersSeeAsFailedIsReported(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Agent.RegisterPassing(n.token, "web-1")
	for _, id := range []string{"WEB-2", "web-2"} {
		n.Agent.Register(n.token, object{"ID": id, "Name": "web"})
	}
	flag, page := n.metricsFlag()
	d := n.startDaemon(flag)

	t.Log("of two IDs that differ in letter case, one is not served")
	d.WaitStatus("the twins are reported", func(s cluster.Status) bool {
		return s.Code == 3 && strings.Contains(s.Entry("web-2").Detail+s.Entry("WEB-2").Detail, "letter case")
	})
	n.Agent.Deregister("WEB-2")
	n.Agent.Deregister("web-2")
	d.WaitHealthy()

	t.Log("nor is anything on a failed node")
	serf := func(status string) {
		n.Agent.WriteCatalog("Check", object{"CheckID": "serfHealth", "Name": "Serf Health Status", "Status": status})
	}
	d.WaitStatus("the node is reported", func(s cluster.Status) bool { serf("critical"); return hasProblem(s, "node", "alive") })
	if series := `regkeep_problem{code="node"} 1`; !strings.Contains(page("/metrics").body, series) {
		t.Errorf("the metrics lack %s", series)
	}
	serf("passing")
	d.WaitHealthy()

	t.Log("and a daemon that has died protects nothing")
	d.Kill()
	n.doctor(n.flags("-state-dir", d.StateDir)...).want(t, "problem", "daemon", "has died")
	d.Start()
	d.WaitHealthy()
	n.doctor(n.flags("-state-dir", d.StateDir)...).wantCode(t, 0)
}

func TestRotationsInterruptNeitherEvidenceNorReadiness(t *testing.T) {
	t.Parallel()
	// The one token does everything, so each rotation changes the token that reads.
	n := startNode(t, cluster.Options{AgentPolicy: cluster.BlindCleanupPolicy}, cluster.NodeChecksPolicy)
	n.Agent.RegisterPassing(n.token, "pace")
	flag, page := n.metricsFlag()
	d := n.Agent.StartDaemon("-token-file", n.tokenFile, flag) // with the default grace
	// Whatever waits for a first answer under a new token shows for this long.
	d.Consul.Delay("/v1/catalog/node-services", 100*time.Millisecond)
	n.plantOrphan("orphan")

	cluster.Eventually(t, "the orphan is deleted", func() error {
		old := n.replaceToken()
		cluster.Holds(t, 300*time.Millisecond, "the daemon is ready", func() error {
			if reply := page("/readyz"); reply.status != http.StatusOK {
				return errors.New(reply.body)
			}
			return nil
		})
		n.Agent.WaitStoredOn(n.token, "service/pace")
		n.Revoke(old)
		return n.Agent.ServicesAre("pace")
	})
}

func TestUnusableFileInTheDataDirectoryReleasesNoToken(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	first := l.start(l.tokenLogin("web")...)
	l.Agent.Register(first, object{"Name": "lone"})
	services := filepath.Join(l.Agent.DataDir, "services")
	files, _ := filepath.Glob(filepath.Join(services, "*"))
	var file, content string
	for _, path := range files {
		if text := l.ReadFile(path); strings.Contains(text, `"lone"`) {
			file, content = path, text
		}
	}

	l.WriteFile(file, content[:len(content)/2])
	l.daemon.WaitProblem("data-dir")
	for range 5 { // more than may retire at once
		l.daemon.Rotate()
	}
	cluster.Holds(t, 3*time.Second, "the token in the broken file lives", func() error {
		if !l.Alive(first) {
			return errors.New("it was revoked")
		}
		return nil
	})
	l.WriteFile(file, content)
	l.WaitRevoked(first)
	l.Agent.WaitAllOn(l.ReadToken(l.sink))

	t.Log("a FIFO hangs neither a running daemon nor one that starts")
	fifo := filepath.Join(services, "fifo")
	if err := syscall.Mkfifo(fifo, 0o600); err != nil {
		t.Fatal(err)
	}
	for range 2 {
		l.daemon.WaitStatus("the FIFO is reported", func(s cluster.Status) bool { return hasProblem(s, "data-dir", "fifo", "not a regular file") })
		l.daemon.Stop()
		l.daemon.Start()
	}
	if err := os.Remove(fifo); err != nil {
		t.Fatal(err)
	}
	l.daemon.WaitHealthy()
}

// The daemon takes moves in batches of 256.
func TestAFullBatchOfMovesIsConfirmedFromTheCatalog(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	for i := range 256 {
		n.Agent.Register(n.token, object{"ID": fmt.Sprint("web-", i), "Name": "web"})
	}
	d := n.startDaemon()
	cluster.Holds(t, 300*time.Millisecond, "the files have settled", func() error { return n.Agent.AllOn(n.token) })

	n.rotate()

	d.WaitPass()
	moves := sent(d, "")
	if !slices.ContainsFunc(d.Consul.Requests("/v1/catalog/node-services"), func(r cluster.Request) bool {
		return r.Query.Has("consistent") && r.Time.After(moves[len(moves)-1].Time)
	}) {
		t.Errorf("no consistent read followed the last of %d moves", len(moves))
	}
}

// An agent that is killed as it writes a check leaves a copy, which at its next start makes it delete the real file.
func TestACheckWhoseFileTheAgentDeletedIsReported(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Agent.RegisterPassing(n.token, "web-1")
	d := n.startDaemon()
	n.Agent.Stop()
	files, _ := filepath.Glob(filepath.Join(n.Agent.DataDir, "checks", "[0-9a-f]*")) // The pattern is well formed.
	n.WriteFile(files[0]+"-"+cluster.UUID()+".tmp", n.ReadFile(files[0]))
	n.Agent.Start()
	n.Agent.WaitSynced()
	if _, stored := n.Agent.Stored()["check/web-1-ttl"]; stored {
		t.Fatalf("Consul %s has kept the file", n.Version)
	}

	n.rotate()
	n.Agent.SetCheck("web-1-ttl", "warning")

	d.WaitStatus("the frozen check is reported", func(s cluster.Status) bool { return s.Code == 3 && strings.Contains(s.Entry("web-1").Detail, "*.tmp") })
	n.Agent.Register(n.token, withCheck("web-1", "web"))
	n.Agent.SetCheck("web-1-ttl", "critical")
	n.Agent.WaitCheck("web-1-ttl", "critical")
	d.WaitHealthy()
}
