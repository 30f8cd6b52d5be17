package integration

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

func TestASealedVaultIsOneProblemWhateverTheNumberOfNames(t *testing.T) {
	t.Parallel()
	n := newNamedNode(t)
	n.add("cleanup", time.Hour, "")
	for i := range 50 {
		n.addTeam(fmt.Sprint("team-", i), 20*time.Second, "")
	}
	d := n.start()
	d.WaitHealthy()
	n.vault.Seal()
	d.WaitStatus("every lease has run out", func(s cluster.Status) bool {
		return !slices.ContainsFunc(s.Tokens, func(token cluster.TokenStatus) bool { return token.Role != "cleanup" && token.State == "current" })
	})

	shown := n.RegkeepOnTerminal("status", "-state-dir", d.StateDir).Stdout
	t.Log(shown)
	wantNarrow(t, strings.ReplaceAll(shown, "\r", ""))
	if !strings.HasPrefix(shown, "PROBLEM: 1 thing") || strings.Count(unwrapped(shown), "Vault is sealed") != 1 || strings.Count(shown, "\n") > 30 {
		t.Error("it is not one problem on one screen")
	}
}
