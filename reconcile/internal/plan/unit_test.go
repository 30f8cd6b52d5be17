package plan

import (
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/queue"
	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/internal/tokenhealth"
	"regkeep/reconcile/report"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
)

var web, webCheck = registry.ServiceKey("web"), registry.CheckKey("ttl")

// frozen is a service whose check has been critical at the agent and passing in the catalog.
type frozen struct {
	Facts
	now        time.Time
	lasted     time.Duration
	seen       *node.Observation
	heartbeats Heartbeats
	log        *intent.Log
}

func newFrozen(t *testing.T, token string) *frozen {
	t.Helper()
	now, current := time.Now(), secret.New("current")
	view := func(status string, more ...*registry.Check) *registry.View {
		return registry.NewView([]*registry.Service{{ID: "web", Name: "web"}},
			append(more, &registry.Check{ID: "ttl", ServiceID: "web", Status: status, Raw: json.RawMessage("{}")}))
	}
	files := registry.Set{}
	for kind, content := range map[registry.Kind]string{
		registry.KindService: `{"Token":%q,"Service":{"ID":"web","Service":"web"}}`,
		registry.KindCheck:   `{"Token":%q,"Check":{"CheckID":"ttl","ServiceID":"web"},"ChkType":{"TTL":1}}`,
	} {
		e, err := registry.ParseEntry(kind, fmt.Appendf(nil, content, token))
		if err != nil {
			t.Fatal(err)
		}
		files[e.Key] = e
	}
	status := map[secret.Token]tokenhealth.Status{
		secret.New("dead"): {Dead: true}, secret.New("living"): {Expires: now.Add(time.Hour)}, secret.New("expiring"): {Expires: now.Add(time.Second)},
	}
	held := map[secret.Fingerprint]intent.Holder{
		current.Fingerprint():                {Role: registry.RegistrationRole, Since: now},
		secret.New("replaced").Fingerprint(): {Role: registry.RegistrationRole, Since: now.Add(-time.Hour)},
	}
	log := intent.InMemory()
	return &frozen{
		log: log, now: now, lasted: time.Minute,
		seen: &node.Observation{
			Node: "n", Local: &node.Local{Agent: view(registry.Critical), Files: files},
			Catalog: &registry.Catalog{Node: &registry.Node{}, View: view(registry.Passing, &registry.Check{ID: registry.SerfCheckID, Status: registry.Passing})},
		},
		Facts: Facts{
			HasFiles: true, Policy: scope.Policy{Names: []scope.Name{{Role: registry.RegistrationRole, Current: &current}}, Held: held},
			Rights: tokenhealth.Rights{}, Record: log.Entries.Get,
			Had: log.Rights.Get, Withdrawal: log.Withdrawn.Get, Unasked: func(secret.Fingerprint) error { return nil },
			Status: func(token secret.Token) tokenhealth.Status { return status[token] }, Retries: task.Retries{},
		},
	}
}

func (f *frozen) plan() Decision {
	cache := node.NewCache()
	for _, f.seen.Now = range []time.Time{f.now.Add(-f.lasted), f.now} {
		cache.Update(f.seen)
	}
	f.Trouble = cache.Membership().Trouble("")
	return Unit(f.now, &f.Facts, cache.Unit(web), f.heartbeats)
}

func TestAServiceIsNotWrittenBackWithoutItsLapsedCheck(t *testing.T) {
	f := newFrozen(t, "dead")
	f.Policy.Adopt, f.heartbeats = scope.Globs{"web"}, Heartbeats{webCheck: {At: f.now}}
	f.seen.Local.Agent.Check("ttl").Raw = json.RawMessage(`{"Output":"TTL expired"}`)
	f.seen.Local.Files[webCheck].Probe.ReapAfter = time.Hour
	f.seen.Catalog.View = registry.NewView(nil, []*registry.Check{f.seen.Catalog.Check(registry.SerfCheckID)})

	if d := f.plan(); len(d.Repairs) != 1 || len(d.Repairs[0].Keys) != 2 {
		t.Errorf("got the repairs %+v", d.Repairs)
	}
}

func TestWhatAFrozenEntryCallsFor(t *testing.T) {
	adopt := func(f *frozen) { f.Policy.Adopt = scope.Globs{"W*"} }
	for _, tc := range []struct {
		name, token    string
		change         func(*frozen)
		moves, repairs int
		state          report.State
	}{
		{"replaced token", "replaced", nil, 1, 0, report.StateMoving},
		{"current token", "current", nil, 0, 1, report.StateDrift},
		{"dead token, out of scope", "dead", nil, 0, 0, report.StateStranded},
		{"dead token, adopted", "dead", adopt, 1, 0, report.StateMoving},
		{"expiring token, adopted", "expiring", adopt, 1, 0, report.StateMoving},
		{"living token, adopted", "living", adopt, 0, 1, report.StateDrift},
		{"living token, out of scope", "living", nil, 0, 0, report.StateDrift},
		{"token that was not probed, adopted", "unknown", adopt, 0, 1, report.StateDrift},
		{"its check is excluded", "replaced", func(f *frozen) { f.Policy.Exclude = scope.Globs{"ttl"} }, 0, 0, report.StateDrift},
		{"no valid token", "replaced", func(f *frozen) { f.Policy.Names[0].Current = nil }, 0, 0, report.StateStranded},
		{"its owner is in the midst of a write", "replaced", func(f *frozen) { f.seen.Local.Files[web].Written = f.now }, 0, 0, report.StateMoving},
		{"a script check that would be refused", "replaced", func(f *frozen) { f.seen.Local.Files[webCheck].Script = true }, 0, 1, report.StateStranded},
		{"the servers see the node as failed", "current", func(f *frozen) { f.seen.Catalog.Check(registry.SerfCheckID).Status = registry.Critical }, 0, 0, report.StateDrift},
		{"another agent has the node's name", "current", func(f *frozen) { f.seen.Catalog.Node.ID = "other" }, 0, 0, report.StateDrift},
		{"a difference that has only just begun", "current", func(f *frozen) { f.lasted = 0 }, 0, 0, report.StateOK},
		{"a move that was denied a moment ago", "replaced", func(f *frozen) {
			f.Retries.Note(task.Task{Action: task.Move, Key: web, Unit: web}, *f.Policy.Names[0].Current, consul.ErrDenied)
		}, 0, 1, report.StateStranded},
	} {
		f := newFrozen(t, tc.token)
		if tc.change != nil {
			tc.change(f)
		}
		d := f.plan()
		if len(d.Moves) != tc.moves || len(d.Repairs) != tc.repairs || d.Entries[0].State != tc.state {
			t.Errorf("%s: got %d moves, %d repairs and %+v", tc.name, len(d.Moves), len(d.Repairs), d.Entries)
		}
		if len(d.Uses) != 1 || d.Uses[0] != (Use{Token: secret.New(tc.token).Fingerprint(), Entries: 2}) {
			t.Errorf("%s: the token does not count as in use: %v", tc.name, d.Uses)
		}
	}
}

func TestDriftGoesBeforeDeadTokensAndThoseBeforeOldOnes(t *testing.T) {
	priority := func(token string, drifts, ended bool) queue.Priority {
		f := newFrozen(t, token)
		f.Policy.Adopt = scope.Globs{"web"}
		if !drifts {
			f.seen.Catalog.Check("ttl").Status = registry.Critical
		}
		if ended {
			f.Ended = []secret.Token{secret.New(token)}
		}
		return f.plan().Priority
	}
	drift, old := priority("replaced", true, false), priority("replaced", false, false)
	for name, dead := range map[string]queue.Priority{"someone else's": priority("dead", false, false), "our own": priority("replaced", false, true)} {
		if drift.Compare(dead) >= 0 || dead.Compare(old) >= 0 {
			t.Errorf("%s dead token has %+v, between %+v and %+v", name, dead, drift, old)
		}
	}
}
