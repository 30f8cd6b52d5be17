package reconcile

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens/secret"
)

// OrphanKind says what the evidence against an orphan is.
type OrphanKind string

// The kinds of orphan.
const (
	CatalogOnly       OrphanKind = "catalog-only"
	DeadAlloc         OrphanKind = "dead-alloc"
	ParentlessSidecar OrphanKind = "parentless-sidecar"
	DeadNode          OrphanKind = "dead-node"
	Forced            OrphanKind = "forced" // named by an operator, without evidence
)

// Result is what became of an orphan.
type Result string

// The results.
const (
	Waiting  Result = "waiting"   // its evidence has not yet held for the grace
	Planned  Result = "planned"   // due for removal, which was not asked for or not reached
	Capped   Result = "capped"    // left because of -max-deletes
	Removed  Result = "removed"   // and read back as gone
	Kept     Result = "kept"      // no orphan after all: its owner came back
	CameBack Result = "came-back" // something registers it again
	Failed   Result = "failed"
)

// Orphan is an entry, or a node, that should not be in the catalog.
type Orphan struct {
	Kind      OrphanKind `json:"kind"`
	Node      string     `json:"node"`
	ServiceID string     `json:"service_id"`
	CheckID   string     `json:"check_id"`
	Name      string     `json:"name"`
	Evidence  string     `json:"evidence"`
	Result    Result     `json:"result"`
	Detail    string     `json:"detail,omitempty"`
	// Row is the orphan as it was, and Services and Checks are the rows that go
	// with it, so that all can be put back.
	Row      json.RawMessage   `json:"row"`
	Services []json.RawMessage `json:"services,omitempty"`
	Checks   []json.RawMessage `json:"checks,omitempty"`

	key       registry.Key // zero for a node
	err       error        // why it Failed
	checkIDs  []string
	atAgent   bool // the local agent holds it
	onAbsence bool // nothing speaks against it but that something was not found
}

func (o *Orphan) fail(err error) { o.Result, o.Detail, o.err = Failed, err.Error(), err }

// Unchecked is a number of entries on which there is no verdict, for one reason.
type Unchecked struct {
	Reason string `json:"reason"`
	Count  int    `json:"count"`
	// Examples names the first few, as node/ID.
	Examples []string `json:"examples"`
	// Failure is set if a server that was needed gave no usable answer.
	Failure bool `json:"failure"`
}

// gaps gathers Unchecked by reason.
type gaps []Unchecked

func (g *gaps) add(more ...Unchecked) {
	const maxExamples = 3
	for _, u := range more {
		i := slices.IndexFunc(*g, func(have Unchecked) bool { return have.Reason == u.Reason })
		if i < 0 {
			i, *g = len(*g), append(*g, Unchecked{Reason: u.Reason, Failure: u.Failure, Examples: []string{}})
		}
		have := &(*g)[i]
		have.Count += u.Count
		have.Examples = append(have.Examples, u.Examples[:min(len(u.Examples), maxExamples-len(have.Examples))]...)
	}
}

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
	OriginAdopted  = "adopted"
	OriginDeclared = "declared"
	OriginConfig   = "config"  // Consul's own configuration files
	OriginUnknown  = "unknown" // the data directory is not being read
)

// EntryStatus describes a service with its checks, or a node-level check.
type EntryStatus struct {
	registry.Key
	Name    string             `json:"name"`
	Origin  string             `json:"origin"`
	State   State              `json:"state"`
	Drift   bool               `json:"drift"` // the catalog differs, whatever the state
	InScope bool               `json:"in_scope"`
	Token   secret.Fingerprint `json:"token"`
	Detail  string             `json:"detail,omitempty"`
}

// Problem is something wrong that regkeep cannot mend by itself. Codes are stable.
type Problem struct {
	Code    string `json:"code"`
	Message string `json:"message"`
}

// Problem codes.
const (
	codeAgent      = "consul-agent"
	codeServers    = "consul-servers"
	codeDataDir    = "data-dir"
	codePermission = "permission"
	codeNomad      = "nomad"
	codeDeclared   = "services-dir"
	codeRestore    = "restore"
	codeRace       = "race"
	codeState      = "state"
	codeOrphan     = "orphan"
	codeNode       = "node"
	codeScope      = "scope"
	codeHeartbeat  = "heartbeat"
	codeFight      = "fight"
	codeAgentToken = "agent-token"
	// CodeCapped is the code of the problem that -max-deletes held deletes back.
	CodeCapped = "max-deletes"
)

// AgentDown is the problem that the local agent gave no usable answer.
func AgentDown(err error) Problem {
	if errors.Is(err, consul.ErrTooMany) {
		return Problem{codeAgent, err.Error() + "; the agent is up but past a limit: find what holds connections to it, or raise limits.http_max_conns_per_client or limits.rpc_rate"}
	}
	return Problem{codeAgent, err.Error() + "; is the agent running at -consul-addr?"}
}

// needs adds the missing rule to a refusal.
func needs(err error, role, rule string) error {
	if errors.Is(err, consul.ErrDenied) {
		return fmt.Errorf("%w; the %s token needs %s", err, role, rule)
	}
	return err
}

// rule spells one rule of an ACL policy.
func rule(resource, name, policy string) string {
	return consul.Right{Resource: resource, Segment: name, Access: policy}.Rule()
}

// writeRule is the rule needed to register a service, or a node-level check.
func writeRule(serviceName, node string) string {
	if serviceName == "" {
		return rule("node", node, "write")
	}
	return rule("service", serviceName, "write")
}
