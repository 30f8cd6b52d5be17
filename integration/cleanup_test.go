package integration

import (
	"os/exec"
	"strings"
	"testing"
	"unicode"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"regkeep/integration/cluster"
)

func TestCleanupSelectsAndForces(t *testing.T) {
	t.Parallel()
	s := newCleanupRig(t, 1)
	s.Agent.RegisterPassing(s.token, "live")
	s.plantOrphan("web-1")
	s.plantOrphan("web/2")
	s.Agent.WriteCatalog("Service", object{"ID": "db-1", "Service": "db"})
	const planned, removed = "catalog-only planned", "catalog-only removed"

	s.cleanup(3, "-service", "d*").want(outcomes{"db-1": planned})
	s.cleanup(3, "-id", "WEB*").want(outcomes{"web-1": planned, "web/2": planned})
	s.cleanup(3, "-id", "*-1", "-service", "web", "-kind", "catalog-only", "-node", s.Agent.Node).want(outcomes{"web-1": planned})
	s.cleanup(0, "-apply", "-kind", "dead-alloc").want(nil)
	s.cleanup(0, "-apply", "-exclude", "*").want(nil)
	s.cleanup(1, "-apply", "-node", "no-such-node").want(nil).wantUnchecked("not in the catalog")
	for _, flags := range [][]string{
		{"-id", ""}, {"-kind", "sick"}, {"-kind", "dead-node"}, {"-force"}, {"-force", "-id", "live"},
		{"-force", "-node", s.Agent.Node, "-id", "live", "-all-nodes"}, {"-max-deletes", "-1"}, {"web-1"},
	} {
		s.text(2, append([]string{"-apply"}, flags...)...)
	}

	force := func(id string, flags ...string) []string {
		return append([]string{"-token-file", s.tokenFile, "-force", "-node", s.Agent.Node, "-id", id}, flags...)
	}
	s.cleanup(3, force("live")...).want(outcomes{"live": "forced planned"})
	s.cleanup(0, force("*", "-apply")...).want(nil).wantUnchecked("no such entry")
	s.cleanup(1, force("serfHealth", "-apply")...).want(nil).wantUnchecked("never removed")
	s.cleanup(1, force("live", "-apply", "-exclude", "live-ttl")...).want(nil).wantUnchecked("beats -force")
	s.wantNoWrites()

	s.cleanup(0, "-apply", "-exclude", "web-*", "-service", "web").want(outcomes{"web/2": removed})
	s.cleanup(0, force("live", "-apply")...).want(outcomes{"live": "forced removed"})

	t.Log("A forced removal does not count as done if the agent may still hold the entry.")
	s.plantOrphan("unasked")
	noAgent := s.WriteFile("no-agent", s.Mint(`node_prefix "" { policy = "write" } service_prefix "" { policy = "read" }`).Secret)
	s.cleanup(1, force("unasked", "-apply", "-cleanup-token-file", noAgent)...).wantUnchecked("agent was not asked")
	s.wantServices("web-1", "db-1")
	if stored := s.Agent.Stored(); len(stored) != 0 {
		t.Errorf("the agent still holds %v", stored)
	}
}

func TestCleanupOutput(t *testing.T) {
	t.Parallel()
	s := newCleanupRig(t, 1)

	t.Log("The printed command, split by a shell, removes what was listed.")
	const odd = "it's $HOME; *"
	s.plantOrphan(odd)
	s.plantOrphan("other")
	_, printed, _ := strings.Cut(s.text(3, "-id", odd), "run:\n")
	words, err := exec.Command("sh", "-c", `regkeep() { printf '%s\n' "$@"; };`+printed).Output()
	if err != nil {
		t.Fatalf("sh -c %q: %v", printed, err)
	}
	if result := s.Regkeep(strings.Split(strings.TrimSpace(string(words)), "\n")...); result.Code != 0 || !strings.Contains(result.Stdout, "Removed 1 of 1") {
		t.Fatalf("%s gave %s", printed, result)
	}
	s.wantServices("other")

	t.Log("Control characters in an ID do not reach the terminal.")
	s.Agent.RegisterPassing(s.token, "live") // The agent cannot be asked for such an ID; its list has to show a namesake.
	s.plantOrphan("a\x1b[2J\r\u009b\u202eb")
	plan := s.text(3)
	wantMentions(t, plan, `a\x1b[2J\r\u009b\u202eb`)
	if strings.ContainsFunc(plan, func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }) {
		t.Errorf("the plan is %q", plan)
	}

	t.Log("Only a terminal gets a progress bar, which is erased before the results.")
	if piped := s.Regkeep(s.args("-grace", "1s")...); piped.Code != 3 || piped.Stderr != "" {
		t.Errorf("without a terminal: %s", piped)
	}
	shown := s.RegkeepOnTerminal(s.args("-grace", "1s", "-apply")...)
	wantMentions(t, shown.Stdout, "#] ", "\r\x1b[KOK: looked at 1 node", "Removed 2 of 2")

	t.Log("The rows in the JSON can be put back.")
	s.Agent.WriteCatalog("Service", object{"ID": "rich", "Service": "web", "Port": 80, "Address": s.ClaimHost(),
		"Tags": []string{"a"}, "Meta": object{"k": "v"}, "Weights": object{"Passing": 7, "Warning": 2}})
	s.Agent.WriteCatalog("Check", object{"CheckID": "rich-1", "Name": "n", "ServiceID": "rich", "Status": "warning", "Output": "o", "Notes": "x"})
	before := s.Agent.Catalog()
	o := s.cleanup(0, "-apply").want(outcomes{"rich": "catalog-only removed"}).Orphans[0]
	s.wantServices("live")
	s.Agent.As(s.token.Secret).Put("/v1/catalog/register", object{"Node": o.Node, "SkipNodeUpdate": true, "Service": o.Row, "Checks": o.Checks})
	indexes := cmpopts.IgnoreMapEntries(func(key string, _ any) bool { return strings.HasSuffix(key, "Index") })
	if diff := cmp.Diff(before, s.Agent.Catalog(), indexes); diff != "" {
		t.Errorf("the catalog (-before +after):\n%s", diff)
	}
}

func TestCleanupNeedsOnlyTheEnvironment(t *testing.T) {
	t.Parallel()
	n := newOrphanNode(t, 1)
	n.Agent.RegisterPassing(n.token, "live")
	n.plantOrphan("orphan")
	run := func(addr, token string, code int, mention string) {
		t.Helper()
		result := n.StartRegkeep([]string{"CONSUL_HTTP_ADDR=" + addr, "CONSUL_HTTP_TOKEN=" + token}, "cleanup", "-apply").Result()
		if result.Code != code || !strings.Contains(result.Stdout+result.Stderr, mention) {
			t.Errorf("want exit code %d and %q, got %s", code, mention, result)
		}
	}
	token := n.Mint(cluster.CleanupPolicy(n.Agent.Node)).Secret

	run(n.ClaimHost()+":18500", token, 1, "refused")
	run(n.Agent.URL, "", 1, "agent_prefix")
	run(n.Agent.URL, n.Mint(cluster.BlindCleanupPolicy(n.Agent.Node)).Secret, 1, "service_prefix")
	run(n.Agent.URL, token, 0, "Removed 1 of 1")

	if err := n.Agent.ServicesAre("live"); err != nil {
		t.Error(err)
	}
}

func TestCleanupCommandWorksWithACLsOff(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{NoACLs: true})
	c.Agent.RegisterPassing(cluster.Token{}, "live")
	// Without ACLs the agent itself would remove a catalog-only row, at a time of its choosing.
	lone := (&node{Cluster: c, t: t}).registerProxy(workloadID("web"))
	c.Agent.WaitServices("live", lone)

	result := c.Regkeep("cleanup", "-consul-addr", c.Agent.URL, "-grace", "100ms", "-apply", "-json")

	parseFindings(t, result.Stdout).want(outcomes{lone: "parentless-sidecar removed"})
	if err := c.Agent.ServicesAre("live"); err != nil || result.Code != 0 {
		t.Errorf("%v\n%s", err, result)
	}
}
