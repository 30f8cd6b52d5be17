// Package plan decides what to write, and says how each entry stands. It is pure.
//
// Unit plans the moves and repairs of one unit. Node plans what can be seen only on
// the whole node: declared services, restores, and files that belong to no unit.
// Totals adds up what the plans say.
package plan

import (
	"slices"
	"time"

	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/internal/tokenhealth"
	"regkeep/reconcile/report"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
)

// Facts are what all plans of a node have in common. A plan only reads them.
type Facts struct {
	Self   consul.Self
	Policy scope.Policy
	// HasFiles is set if the data directory is read. Unguarded is set if it is not
	// followed, without which nothing is replayed.
	HasFiles, Unguarded bool
	GC, DryRun          bool
	// Trouble says why the catalog serves nothing that this agent writes, or is "".
	Trouble string
	// Declared is from the last plan of the node.
	Declared Declared

	// Cleanup is the token that deletes. It is nil while there is no valid one.
	Cleanup *secret.Token
	Status  func(secret.Token) tokenhealth.Status
	// Ended are replaced tokens of regkeep's that are known to be dead.
	Ended  []secret.Token
	Rights tokenhealth.Rights
	// Had returns what someone else's token was seen to be allowed, and Unasked why that could not be asked.
	Had        func(secret.Fingerprint) ([]consul.Right, bool)
	Unasked    func(secret.Fingerprint) error
	Withdrawal func(secret.Fingerprint) (intent.Withdrawal, bool)

	Record func(registry.Key) (intent.Record, bool)
	Untied func(registry.Key) (intent.Untied, bool)
	// Unrecorded is ttl.Watchdog.Unrecorded. It is nil if nothing is moved.
	Unrecorded func(check *registry.Entry) bool
	Retries    task.Retries
	Writes     task.Writes
}

// Step is a planned task with its reason.
type Step struct {
	task.Task
	Reason string
	Token  secret.Token // to write under
	Role   string       // that token's name
	// Fought is set if no token or outage explains the need for it.
	Fought bool

	Put    *registry.Unit // to move or restore
	Stored *registry.Unit // the files that a move was planned from
	Unties *intent.Untied // set if the move takes a nested sidecar from its parent
	Keys   []registry.Key // to repair
	// Reverts is set for a move whose Put is the service from before a withdrawn token changed it.
	Reverts bool
	// Row, if set, is a check's row that a repair writes in place of the agent's view.
	Row *registry.Check

	Declaration *registry.Declaration // to register
	Applied     *intent.Applied       // what was last sent under the declared ID, if anything
}

// Use counts the entries that need one token. Maintenance checks do not.
type Use struct {
	Token   secret.Fingerprint
	Entries int
	// Waiting counts those of them that move by themselves after their next probe.
	Waiting int
}

// part is how one stored entry stands.
type part struct {
	inScope bool
	role    string
	state   report.State
	detail  string
	moving  bool // its move is planned, and may mend its drift
}

// planner has what the planning of a unit and of the node share.
type planner struct {
	*Facts
	task.Clock
	agent *registry.View
	parts map[registry.Key]part

	summary Summary
	needed  []task.Task
}

// attempt notes that a task is needed, and reports whether it may be tried now.
func (p *planner) attempt(t task.Task) bool {
	p.needed = append(p.needed, t)
	return p.Reached(p.Retries.Of(t).Until)
}

func (p *planner) setBusy() { p.summary.Busy = p.summary.Busy || !p.DryRun }

// want asks for a role's token, if that is obtained on demand.
func (p *planner) want(role string) {
	if p.Policy.OnDemand(role) && !slices.Contains(p.summary.wants, role) {
		p.summary.wants = append(p.summary.wants, role)
	}
}

func (p *planner) count(token secret.Fingerprint, entries, waiting int) {
	for i := range p.summary.Uses {
		if use := &p.summary.Uses[i]; use.Token == token {
			use.Entries, use.Waiting = use.Entries+entries, use.Waiting+waiting
			return
		}
	}
	p.summary.Uses = append(p.summary.Uses, Use{token, entries, waiting})
}

func (f *Facts) isHeld(token secret.Token) bool { return f.Policy.Holds(token.Fingerprint()) }

// noToken says why there is no token of a name to do something with.
func (f *Facts) noToken(role, toDo string) string {
	if role == registry.RegistrationRole || f.Policy.Has(role) {
		return "there is no valid " + role + " token to " + toDo
	}
	return "the name " + role + " has left the settings; put it back, or have the entry's owner register it under another token"
}

func (f *Facts) lastMoved(key registry.Key) time.Time {
	record, _ := f.Record(key)
	return record.Moved
}
