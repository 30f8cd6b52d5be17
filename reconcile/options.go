package reconcile

import (
	"time"

	"github.com/hashicorp/go-hclog"

	"regkeep/reconcile/internal/intentlog"
	"regkeep/reconcile/orphan"
	"regkeep/reconcile/report"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/registry/intent"
	"regkeep/registry/nomad"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// Options are the parts of a Reconciler.
type Options struct {
	Consul *consul.Client
	Nomad  *nomad.Client // nil if Nomad is not consulted
	// DataDir has an empty Path if there is none to read. Without Mirror every
	// reading is of the whole node, and nothing can be moved.
	DataDir datadir.Dir
	Mirror  *datadir.Mirror
	// Configured, if set, tells an entry that has gone into Consul's configuration from one that has lost its file.
	Configured intentlog.Configured
	Log        *intent.Log
	Logger     hclog.Logger
	Rules      scope.Rules
	DryRun     bool // plan everything, apply nothing
	GC         bool
	// ProbeAll lifts the limit on token probes, for a run that is soon over.
	ProbeAll bool
	// Wake asks for another step. It must not block.
	Wake func()
}

// Input is what a step is given. A token is nil while there is no valid one; with
// ACLs off it is the zero token.
type Input struct {
	Cleanup *secret.Token
	// Names lists every token that entries can be on, the registration token too.
	Names []Name
	// UsedElsewhere lists the tokens that something other than a known entry needs, such as a slot of the agent.
	UsedElsewhere []secret.Fingerprint
	// SyncRequest asks for a full sync by being greater than in the last step.
	SyncRequest uint64
}

// Name is one named token. Those of the settings come first, in their order.
type Name struct {
	Role string
	// Former is set if the settings no longer have it. Its entries then stay where they are.
	Former  bool
	Current *secret.Token
	// Held are the tokens that regkeep has or had under this name. Ended are those of them
	// that are known to be dead, whose entries move first.
	Held, Ended []secret.Token
	// Declared is nil without a services directory. It is never changed, only replaced.
	Declared *registry.Declarations

	AdoptServices scope.Globs
	// Slots are the agent's slots that it is put in.
	Slots []string

	// PerService is set for a block that has no token itself. Each service that it adopts
	// has a Name of its own, from when Report.Wanted lists that.
	PerService bool
	// ExtendWorkloads has such a block adopt only from tokens that were alive until they expired.
	ExtendWorkloads bool
	// Failing says that a token which is missing will not come at once.
	Failing bool
}

// Report is how the node stands after a step, and what the step did.
type Report struct {
	Self consul.Self // zero until the agent has answered
	// Observed is set if the last full sync read the agent, and Complete if it read the catalog too.
	Observed, Complete bool
	// Synced is when the last complete full sync began, and SyncRequest is that of its Input.
	Synced      time.Time
	SyncRequest uint64
	// Entries is set by Pass only. After Step, call Reconciler.Entries.
	Entries []report.EntryStatus
	// Examples has the first entry that drifts, and the first that is stranded.
	Examples []report.EntryStatus
	// Orphans lists one that was orphan.Removed or Kept only in the report of the step that did so.
	Orphans  []*orphan.Orphan
	Problems []problem.Problem
	// Unchecked has the entries that may or may not be orphans, where that is no problem of the node's.
	Unchecked []orphan.Unchecked
	// uses is behind Use.
	uses uses
	// Wanted lists the roles of the services that need a token of their own.
	Wanted []string
	// Busy is set while moves or repairs are owed, and Unconfirmed until the
	// catalog has been read after the last of them.
	Busy, Unconfirmed bool
	// Err is why the agent was not read, if its data directory is the cause.
	Err error
	// Reader is the token that the agent was read with.
	Reader secret.Token
	// Dead lists those of the Input's tokens that Consul called dead.
	Dead []secret.Token
	// Next is when a step is due even if nothing happens.
	Next           time.Time
	Moves, Repairs int
}
