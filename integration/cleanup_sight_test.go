package integration

import (
	"testing"

	"regkeep/integration/cluster"
)

func TestCleanupDoesNotCallANodeCleanThatItSeesOnlyInPart(t *testing.T) {
	t.Parallel()
	s := newCleanupRig(t, 1)
	s.Agent.Register(s.token, withCheck("db", "db"))
	s.plantOrphan("hidden")
	s.WriteFile(s.cleanupFile, s.Mint(cluster.BlindCleanupPolicy(s.Agent.Node)+`service "db" { policy = "read" }`).Secret)

	s.cleanup(1).wantUnchecked("ACLs may hide")
	s.cleanup(1, "-force", "-node", s.Agent.Node, "-id", "hidden", "-apply").wantUnchecked("ACLs may hide")
	s.cleanup(0, "-service", "db")
	s.cleanup(1, "-service", "web").wantUnchecked(`service "web"`)
	s.cleanup(1, "-service", "d*").wantUnchecked(`service_prefix "d"`)

	t.Log("-force succeeds on what it does not find only if that is known to be absent")
	policy := cluster.CleanupPolicy(s.Agent.Node)
	s.WriteFile(s.cleanupFile, s.Mint(policy+`service "db" { policy = "deny" }`).Secret)
	s.cleanup(1, "-force", "-node", s.Agent.Node, "-id", "db", "-apply").wantUnchecked("ACLs may hide")
	s.cleanup(1, "-force", "-node", s.Agent.Node, "-id", cluster.CheckID("db"), "-apply").wantUnchecked("ACLs may hide")
	s.WriteFile(s.cleanupFile, s.Mint(policy).Secret)
	s.cleanup(1, "-force", "-node", "misspelt", "-id", "db", "-apply").wantUnchecked("not in the catalog")
	s.cleanup(0, "-force", "-node", s.Agent.Node, "-id", "absent", "-apply")
}
