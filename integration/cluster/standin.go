package cluster

import (
	"net/http"
	"net/http/httptest"

	"regkeep/integration/internal/standin"
)

// These give the unit tests of the other folders a Consul and a Vault in memory.
type (
	// StandIn is a Consul agent and its servers in memory.
	StandIn = standin.Consul
	// StandInVault mints the tokens lease-1, lease-2 and so on for a StandIn.
	StandInVault = standin.Vault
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

// NewStandInVault returns a Vault that has minted nothing.
func NewStandInVault(consul *StandIn) *StandInVault { return standin.NewVault(consul) }

// StandInAccessor returns the AccessorID that a StandIn gives a token.
func StandInAccessor(secret string) string { return standin.Accessor(secret) }

// ServeStandIn serves a StandIn or a StandInVault on loopback until the test ends, and returns its URL.
func ServeStandIn(t TB, server http.Handler) string {
	listening := httptest.NewServer(server)
	t.Cleanup(func() {
		listening.CloseClientConnections() // ends the blocking queries
		listening.Close()
	})
	return listening.URL
}
