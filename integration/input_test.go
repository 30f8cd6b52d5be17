package integration

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"regkeep/integration/cluster"
)

func TestAReloadPastALimitLeavesTheOldSettings(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	config := n.WriteFile("regkeep.hcl", "gc = false")
	d := n.Agent.NewDaemon(n.flags("-config", config)...)
	d.Binary = n.PlainRegkeep()
	d.Start()
	d.WaitReady()

	ten := "[0, 1, 2, 3, 4, 5, 6, 7, 8, 9]"
	for _, c := range []struct{ file, want string }{
		{"adopt = " + strings.Repeat("[", 200_000), "nested deeper"},
		{"max_deletes = 1e9999999", "a number is past the limit"},
		{"adopt = " + strings.Repeat("[for i in "+ten+" : ", 6) + "i" + strings.Repeat("]", 6), "a computed value"},
		{`{"adopt": ` + strings.Repeat("[", 1_000_000), "nested deeper"},
		{`{"gc": "${` + strings.Repeat("[", 1_000_000) + `"}`, "give true or false"},
	} {
		n.WriteFile(config, c.file)
		d.Signal(syscall.SIGHUP)
		s := d.WaitStatus("the reload is refused with: "+c.want, func(s cluster.Status) bool {
			return slices.ContainsFunc(s.Problems, func(p cluster.Problem) bool { return p.Code == "config" && strings.Contains(p.Message, c.want) })
		})
		if peak := d.Usage(t).PeakMiB; s.GC || !s.Ready || peak >= 100 {
			t.Errorf("after %.30q the daemon has taken %.0f MiB, and its status is %+v", c.file, peak, s)
		}
	}
}

func TestDefinitionsThatOnlyConsulsLoaderTakesAreRegisteredAndRemoved(t *testing.T) {
	t.Parallel()
	n := startNode(t, cluster.Options{}, func(node string) string {
		return cluster.RegistrationPolicy(node) + fmt.Sprintf("node %q { policy = \"write\" }\n", node)
	})
	url := "http://" + n.ClaimHost() + ":9/up"
	files := []string{
		n.WriteFile("services/address.json", `{"service": {"name": "a", "address": "0.0.0.0", "port": 80, "connect": {"sidecar_service": {"address": "::", "check": {"ttl": "10m"}}}}}`),
		n.WriteFile("services/status.json", `{"check": {"name": "new", "ttl": "10m", "status": "unknown"}}`),
		n.WriteFile("services/name.json", fmt.Sprintf(`{"check": {"name": "probe of %s", "http": %[1]q, "interval": "5s"}}`, url)),
	}

	d := n.startDaemon("-services-dir", n.Path("services"), "-grace", "1s")

	if s := d.WaitPass(); slices.ContainsFunc(s.Problems, func(p cluster.Problem) bool { return p.Code == "services-dir" }) {
		t.Fatalf("the problems are %+v", s.Problems)
	}
	probe := "probe of " + strings.ReplaceAll(url, "/", "_")
	n.Agent.WaitServices("a", "a-sidecar-proxy")
	n.Agent.WaitCheck("new", "critical")
	n.Agent.WaitCheck(probe, "critical")
	if name := n.Agent.Catalog().Checks[probe]["Name"]; name != "probe of "+url {
		t.Errorf("the check is named %q", name)
	}
	n.rotate()

	for _, file := range files {
		n.WriteFile(file, `{"services": []}`)
	}
	cluster.Eventually(t, "the agent holds nothing", func() error {
		if stored := n.Agent.Stored(); len(stored) > 0 {
			return fmt.Errorf("it holds %v", stored)
		}
		return nil
	})
	d.WaitHealthy()
}

func TestLongAndOddIDsAreShortenedAndEscapedInText(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	long, odd := "long-"+strings.Repeat("x", 100_000), "first\nsecond"
	for _, id := range []string{long, odd, "plain"} {
		n.Agent.Register(n.token, object{"ID": id, "Name": "web"})
	}
	d := n.startDaemon()

	n.rotate()

	d.WaitEvent("move", odd)
	if s := d.WaitPass(); s.Entry(long).ID != long || s.Entry(odd).ID != odd {
		t.Error("status -json does not have the whole IDs")
	}
	for name, text := range map[string]string{"status": d.Run("status", "-all").Stdout, "log": d.Run("log").Stdout, "the daemon's log": d.Stderr()} {
		if len(text) > 20_000 || !strings.Contains(text, `first\nsecond`) || !strings.Contains(text, "long-xxx") {
			t.Errorf("%s has %d bytes: %.3000s", name, len(text), text)
		}
	}
	for line := range strings.Lines(d.Stderr()) {
		if !strings.Contains(line, " regkeep") {
			t.Errorf("a line of the daemon's log is no record: %.200q", line)
		}
	}
	if history := d.Run("log", "-json").Stdout; len(history) > 20_000 {
		t.Errorf("the history has %d bytes", len(history))
	}
}
