package cluster

import "time"

// Status is the output of `regkeep status -json`. It and the types below are
// written out here, not imported, so that a change to the contract fails a test.
type Status struct {
	// Code is the command's exit code.
	Code int `json:"-"`

	Version       string        `json:"version"`
	Node          string        `json:"node"`
	Datacenter    string        `json:"datacenter"`
	ConsulVersion string        `json:"consul_version"`
	DryRun        bool          `json:"dry_run"`
	GC            bool          `json:"gc"`
	Ready         bool          `json:"ready"`
	LastPass      time.Time     `json:"last_pass"`
	Tokens        []TokenStatus `json:"tokens"`
	Slots         []SlotStatus  `json:"slots"`
	Entries       []EntryStatus `json:"entries"`
	Proxies       []ProxyStatus `json:"proxies"`
	Orphans       []Orphan      `json:"orphans"`
	Problems      []Problem     `json:"problems"`
}

// Entry returns the entry with the ID, or the zero value.
func (s Status) Entry(id string) EntryStatus {
	for _, entry := range s.Entries {
		if entry.ID == id {
			return entry
		}
	}
	return EntryStatus{}
}

// Current returns the current token of a role, or the zero value.
func (s Status) Current(role string) TokenStatus {
	for _, token := range s.Tokens {
		if token.Role == role && token.State == "current" {
			return token
		}
	}
	return TokenStatus{}
}

// TokenStatus is a token that the daemon holds.
type TokenStatus struct {
	Role        string    `json:"role"`
	Source      string    `json:"source"`
	Fingerprint string    `json:"fingerprint"`
	State       string    `json:"state"`
	Expires     time.Time `json:"expires"`
	Entries     int       `json:"entries"`
	Accessor    string    `json:"accessor"`
}

// SlotStatus is the token that the daemon last put in one of the Consul agent's slots.
type SlotStatus struct {
	Slot  string `json:"slot"`
	Role  string `json:"role"`
	Token string `json:"token"`
}

// EntryStatus is a service with its checks, or a node-level check.
type EntryStatus struct {
	Kind     string `json:"kind"`
	ID       string `json:"id"`
	Name     string `json:"name"`
	Origin   string `json:"origin"`
	State    string `json:"state"`
	InScope  bool   `json:"in_scope"`
	Token    string `json:"token"`
	Role     string `json:"role"`
	Detail   string `json:"detail"`
	Accessor string `json:"accessor"`
}

// ProxyStatus is a proxy of the mesh.
type ProxyStatus struct {
	ID     string `json:"id"`
	Stream string `json:"stream"`
	AtRisk bool   `json:"at_risk"`
}

// Orphan is a row that has no owner.
type Orphan struct {
	Kind      string `json:"kind"`
	Node      string `json:"node"`
	ServiceID string `json:"service_id"`
	CheckID   string `json:"check_id"`
	Evidence  string `json:"evidence"`
	Result    string `json:"result"`
	Row       JSON   `json:"row"`
}

// Problem is something wrong, under a stable code.
type Problem struct {
	Code    string `json:"code"`
	Message string `json:"message"`
	Role    string `json:"role"`
}

// Event is a line of `regkeep log -json`.
type Event struct {
	Time     time.Time `json:"time"`
	Action   string    `json:"action"`
	Kind     string    `json:"kind"`
	ID       string    `json:"id"`
	Reason   string    `json:"reason"`
	Token    string    `json:"token"`
	Role     string    `json:"role"`
	Accessor string    `json:"accessor"`
}
