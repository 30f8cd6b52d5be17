package integration

import (
	"os"
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

// The steps on the node need systemd, and are followed in integration/systemd.
func TestManualSetsUpTheServersAndShowsWhatThatPrints(t *testing.T) {
	t.Parallel()
	const page, step = "setup.md", "2. Set up the servers"
	c := cluster.Start(t, cluster.Options{})
	r := newManualReader(t, c, c.Agent, startBareVault(c))
	r.admin = append(r.admin, "CONSUL_HTTP_ADDR="+c.Server().URL)
	r.WriteFile(r.path("/home/regkeep.hcl"), manualBlocks(t, page, "1. Write the settings", "hcl")[0])
	inHome := func(script string) string { return r.run("cd '"+r.path("/home")+"'\n"+script, r.admin...).Stdout }
	command := manualBlocks(t, page, step, "sh")[0]

	printed := strings.ReplaceAll(inHome(command), c.Agent.Node, "client-1")

	words := strings.Join(strings.Fields(printed), " ")
	for line := range strings.Lines(manualBlocks(t, page, step, "text")[0]) {
		if shown := strings.Join(strings.Fields(line), " "); shown != "..." && !strings.Contains(words, shown) {
			t.Errorf("the manual shows %q, and the command prints:\n%s", shown, printed)
		}
	}
	if _, err := os.Stat(r.path("/home/creds/" + c.Agent.Node + "/secret-id")); err != nil {
		t.Error(err)
	}
	if again := inHome(command); !strings.HasPrefix(again, "Nothing to change.") {
		t.Errorf("a second run prints:\n%s", again)
	}
	if back := inHome(manualBlocks(t, page, "The way back", "sh")[1]); !strings.Contains(back, "delete") {
		t.Errorf("the way back prints:\n%s", back)
	}
}
