package integration

import (
	"fmt"
	"net/http"
	"testing"

	"regkeep/integration/cluster"
)

// denying is a cleanup policy with one service hidden from it.
func denying(name string) string {
	return datacenterCleanupPolicy + fmt.Sprintf(`service %q { policy = "deny" }`, name)
}

// standInNomad has the node as ready and knows no allocation. Its client listens on 127.0.0.1:4646.
func (s *cleanupRig) standInNomad() {
	nomad := s.StartProxy(s.Agent.URL)
	client := fmt.Sprintf(`{"ID":"n","Status":"ready","HTTPAddr":"127.0.0.1:4646",
		"Attributes":{"unique.consul.name":%q,"consul.datacenter":"dc1"}}`, s.Agent.Node)
	nomad.Answer("", http.StatusNotFound, "alloc not found")
	nomad.Answer("/v1/nodes", http.StatusOK, "["+client+"]")
	nomad.Answer("/v1/node/n", http.StatusOK, client)
	nomad.Answer("/v1/node/n/allocations", http.StatusOK, "[]")
	s.env = []string{"NOMAD_ADDR=" + nomad.URL}
}

func TestNoNodeIsDeletedOnAFilteredList(t *testing.T) {
	t.Parallel()
	s := newCleanupRig(t, 2)
	dead := s.Clients[1]
	token := s.Mint(cluster.RegistrationPolicy(dead.Node))
	dead.Register(token, object{"ID": "keep-1", "Name": "keep-1"})
	dead.Register(token, object{"ID": "db-1", "Name": "db"})
	dead.RegisterPassing(token, "web-1")
	dead.Fail()
	run := func(code int, token string, flags ...string) findings {
		t.Helper()
		s.WriteFile(s.cleanupFile, token)
		return s.cleanup(code, append(flags, "-dead-nodes", "-node", dead.Node, "-apply")...)
	}
	const onlyWeb = `node_prefix "" { policy = "write" } agent_prefix "" { policy = "read" }
service "web" { policy = "read" }`

	run(1, s.Mint(onlyWeb).Secret, "-exclude", "keep-*").want(nil).wantUnchecked("ACLs may hide")
	run(1, s.Mint(onlyWeb).Secret).want(nil).wantUnchecked("ACLs may hide")
	run(1, s.Mint(denying("db")).Secret).want(nil).wantUnchecked("ACLs may hide")
	run(1, s.Mint(denying("keep-1")).Secret, "-exclude", "keep-*").want(nil).wantUnchecked("ACLs")
	s.wantNoWrites()

	removed := run(0, s.Root, "-exclude", "other-*").want(outcomes{dead.Node: "dead-node removed"})
	if services := removed.Orphans[0].Services; len(services) != 3 {
		t.Errorf("the record has %v", services)
	}
}

func TestATokenThatCannotReadEverythingCausesNoMoreDeletes(t *testing.T) {
	t.Parallel()
	s := newCleanupRig(t, 1)
	s.standInNomad()
	shown, hidden := workloadID("web"), workloadID("db")
	s.Agent.Register(s.token, object{"ID": hidden, "Name": "db"})
	s.Agent.Register(s.token, object{"Name": "api",
		"Connect": object{"SidecarService": object{"Check": object{"CheckID": "keep", "TTL": "1h"}}}})
	s.Agent.RegisterPassing(s.token, shown)
	apply := []string{"-apply", "-token-file", s.tokenFile}

	t.Log("a hidden sidecar goes with its service, and has an excluded check")
	s.WriteFile(s.cleanupFile, s.Mint(denying("api-sidecar-proxy")).Secret)
	s.cleanup(1, append(apply, "-exclude", "keep", "-force", "-node", s.Agent.Node, "-id", "api")...).
		want(nil).wantUnchecked("ACLs may hide")

	t.Log("a hidden orphan would have passed the limit")
	s.WriteFile(s.cleanupFile, s.Mint(denying("db")).Secret)
	s.cleanup(1, append(apply, "-max-deletes", "1")...).want(nil).wantUnchecked("ACLs may hide")
	s.wantNoWrites()

	t.Log("the daemon holds back too, until its token reads everything")
	d := s.Agent.NewDaemon("-cleanup-token-file", s.cleanupFile,
		"-token-file", s.WriteFile("narrow", s.Mint(`service "web" { policy = "write" }`).Secret),
		"-grace", "100ms", "-exclude", hidden)
	d.Env = s.env
	d.Start()
	d.WaitStatus("the delete is held back", func(status cluster.Status) bool {
		return hasProblem(status, "orphan", "ACLs may hide")
	})
	s.wantServices(shown, hidden, "api", "api-sidecar-proxy")
	s.WriteFile(s.cleanupFile, s.Mint(datacenterCleanupPolicy).Secret)
	s.Agent.WaitServices(hidden, "api", "api-sidecar-proxy")
}

func TestCleanupDeletesNothingThatItCannotRecord(t *testing.T) {
	t.Parallel()
	s := newCleanupRig(t, 1)
	s.plantOrphan("orphan")
	noDirectory := s.WriteFile("a file", "")

	result := s.StartRegkeep([]string{"HOME=" + noDirectory, "TMPDIR=" + noDirectory},
		s.args("-apply", "-state-dir", s.Path("no state"))...).Result()

	if result.Code != 1 {
		t.Errorf("got %s", result)
	}
	wantMentions(t, result.Stderr, "cannot record the deletes", "nothing was removed")
	s.wantNoWrites()
}

func TestForceRemovesOnlyTheIDAsItIsSpelled(t *testing.T) {
	t.Parallel()
	s := newCleanupRig(t, 1)
	s.Agent.RegisterPassing(s.token, "web-b")
	force := func(code int) findings {
		t.Helper()
		return s.cleanup(code, "-token-file", s.tokenFile, "-force", "-node", s.Agent.Node, "-id", "WEB-B", "-apply")
	}

	force(0).want(nil).wantUnchecked(`it has "web-b"`)

	t.Log("the agent holds both spellings, and the catalog has one row for them")
	s.Agent.Register(s.token, object{"ID": "WEB-B", "Name": "twin"})
	force(1).want(nil).wantUnchecked(`also the row of "web-b"`)
	s.wantNoWrites()
}

func TestAnOldServiceOfTheNomadClientIsNotTakenForAnotherCluster(t *testing.T) {
	t.Parallel()
	s := newCleanupRig(t, 1)
	s.standInNomad()
	ours, theirs := startProbeTarget(t, s.Cluster), startProbeTarget(t, s.Cluster)
	register := func(id, host, probed, status string) {
		s.Agent.Register(s.token, object{"ID": id, "Name": "nomad-client", "Address": host, "Port": 4646,
			"Check": object{"CheckID": id, "HTTP": "http://" + probed + "/v1/agent/health?type=client", "Interval": "1s"}})
		cluster.Eventually(t, id+" has been probed", func() error {
			var checks map[string]object
			s.Agent.Get("/v1/agent/checks", &checks)
			if check := checks[id]; check["Status"] != status || check["Output"] == "" {
				return fmt.Errorf("its check is %v", check)
			}
			return nil
		})
	}
	apply := []string{"-apply", "-token-file", s.tokenFile}
	register("_nomad-client-ours", "127.0.0.1", ours.addr, "passing")
	nobody := s.ClaimHost()
	register("_nomad-client-old", nobody, nobody+":4646", "critical")
	// A client that binds every address answers its old check too.
	register("_nomad-client-older", s.ClaimHost(), ours.addr, "passing")
	collected := workloadID("web")
	s.Agent.RegisterPassing(s.token, collected)

	found := s.cleanup(0, apply...).want(outcomes{collected: "dead-alloc removed"})
	wantMentions(t, fmt.Sprint(found.Unchecked), "left over", "_nomad-client-old ", "_nomad-client-older")

	t.Log("a second cluster shows by a service that answers, even if its client is not registered")
	s.Agent.Register(s.token, object{"ID": collected, "Name": "web",
		"Check": object{"CheckID": "probe", "TCP": theirs.addr, "Interval": "1s"}})
	s.Agent.WaitCheck("probe", "passing")
	s.cleanup(1, apply...).want(nil).wantUnchecked("answers the agent's probe")

	t.Log("or by its living client")
	s.Agent.RegisterPassing(s.token, workloadID("db"))
	register("_nomad-client-theirs", theirs.host, theirs.addr, "passing")
	s.cleanup(0, apply...).want(nil).wantUnchecked("another Nomad cluster runs on this node")
}
