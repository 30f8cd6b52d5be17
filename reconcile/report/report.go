// Package report has the words in which regkeep says how the entries of a node stand.
package report

import (
	"regkeep/registry"
	"regkeep/tokens/secret"
)

// State is how an entry stands.
type State string

// The states, from best to worst.
const (
	StateOK       State = "ok"
	StateExcluded State = "excluded"
	StateMoving   State = "moving"
	StateDrift    State = "drift"    // the catalog differs from the agent
	StateStranded State = "stranded" // on a dead or replaced token, and not being moved
)

// States lists every State, from best to worst.
func States() []State { return []State{StateOK, StateExcluded, StateMoving, StateDrift, StateStranded} }

// Origins of an entry.
const (
	OriginAdopted  = "adopted" // registered through the agent's API, and in scope
	OriginAPI      = "api"     // registered in that way, and out of scope
	OriginDeclared = "declared"
	OriginConfig   = "config"  // Consul's own configuration files
	OriginUnknown  = "unknown" // the data directory is not being read, or the entry's file is gone or damaged
)

// EntryStatus describes a service with its checks, or a node-level check.
type EntryStatus struct {
	registry.Key
	Name     string             `json:"name"`
	Origin   string             `json:"origin"`
	State    State              `json:"state"`
	Drift    bool               `json:"drift"` // the catalog differs, whatever the state
	InScope  bool               `json:"in_scope"`
	Token    secret.Fingerprint `json:"token"`
	Accessor string             `json:"accessor,omitempty"` // of Token; the daemon's status fills it in
	Role     string             `json:"role,omitempty"`     // the name of the token that it belongs on, if it is in scope or awaits an extension
	Detail   string             `json:"detail,omitempty"`
	// Withdrawn is set if it, or one of its checks, is stranded because a withdrawn token wrote it.
	Withdrawn bool `json:"withdrawn,omitempty"`
	// Proxy is set for a proxy or gateway of the mesh whose file has been read.
	Proxy bool `json:"-"`
}

// Unprotected reports whether regkeep would leave the entry on a token that ends. One that has a Role
// and is not in scope is moved when its workload's token has expired.
func (e EntryStatus) Unprotected() bool {
	return !e.InScope && e.Role == "" || e.State == StateExcluded
}
