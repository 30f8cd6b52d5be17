package cluster

import "regkeep/integration/internal/standin"

// These give the unit tests of the other folders a Consul in memory.
type (
	// StandIn is a Consul agent and its servers in memory.
	StandIn = standin.Consul
	// StandInOptions shape a StandIn.
	StandInOptions = standin.Options
	// StandInEntry is one service or check as all sides have it.
	StandInEntry = standin.Entry
	// StandInRequest is one request that a StandIn received.
	StandInRequest = standin.Request
)

// StandInNode is the name of a StandIn's node.
const StandInNode = standin.Node

// NewStandIn returns a node without services.
func NewStandIn(t TB, o StandInOptions) *StandIn {
	t.Helper()
	consul, err := standin.New(o)
	if err != nil {
		t.Fatalf("make the stand-in's data directory: %v", err)
	}
	return consul
}
