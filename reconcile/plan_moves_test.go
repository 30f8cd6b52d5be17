package reconcile

import (
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens/secret"
)

// frozenNode is a service on the given token whose check has been critical at the
// agent and passing in the catalog for a minute.
func frozenNode(t *testing.T, token string) *snapshot {
	t.Helper()
	now, current := time.Now(), secret.New("current")
	view := func(status string) *registry.View {
		return registry.NewView([]*registry.Service{{ID: "web", Name: "web"}},
			[]*registry.Check{{ID: "ttl", ServiceID: "web", Status: status, Raw: json.RawMessage("{}")}})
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
	rows := view(registry.Passing)
	rows = registry.NewView(rows.Services, append(rows.Checks, &registry.Check{ID: registry.SerfCheckID, Status: registry.Passing}))
	s := &snapshot{
		scene: scene{now: now, node: "n", catalog: &registry.Catalog{Node: &registry.Node{}, View: rows},
			local: &localScene{agent: view(registry.Critical), files: files}},
		current: &current, units: files.Units(true), ledger: &ledger{}, fingerprints: map[secret.Token]secret.Fingerprint{},
		held: map[secret.Fingerprint]time.Time{current.Fingerprint(): now, secret.New("replaced").Fingerprint(): now},
		standing: map[secret.Token]standing{
			secret.New("dead"): {dead: true}, secret.New("living"): {expires: now.Add(time.Hour)}, secret.New("expiring"): {expires: now.Add(time.Second)},
		},
	}
	s.drift = findDrift(&s.scene, sinceMap{{actRepair, registry.CheckKey("ttl")}: now.Add(-time.Minute)}, sinceMap{})
	return s
}

func TestAServiceIsNotWrittenBackWithoutItsLapsedCheck(t *testing.T) {
	s := frozenNode(t, "dead")
	s.rules.Adopt, s.heartbeats = Globs{"web"}, map[registry.Key]time.Time{registry.CheckKey("ttl"): s.now}
	s.local.agent.Check("ttl").Raw = json.RawMessage(`{"Output":"TTL expired"}`)
	s.local.files[registry.CheckKey("ttl")].Probe.ReapAfter = time.Hour
	s.catalog.View = registry.NewView(nil, []*registry.Check{s.catalog.Check(registry.SerfCheckID)})
	long := s.now.Add(-time.Minute)
	s.drift = findDrift(&s.scene, sinceMap{{actRepair, registry.ServiceKey("web")}: long, {actRepair, registry.CheckKey("ttl")}: long}, sinceMap{})

	if pl := makePlan(s); len(pl.repairs) != 1 || len(pl.repairs[0].keys) != 2 {
		t.Errorf("got the repairs %+v", pl.repairs)
	}
}

func TestWhatAFrozenEntryCallsFor(t *testing.T) {
	adopt := func(s *snapshot) { s.rules.Adopt = Globs{"W*"} }
	for _, tc := range []struct {
		name, token    string
		change         func(*snapshot)
		moves, repairs int
		state          State
	}{
		{"replaced token", "replaced", nil, 1, 0, StateMoving},
		{"current token", "current", nil, 0, 1, StateDrift},
		{"dead token, out of scope", "dead", nil, 0, 0, StateStranded},
		{"dead token, adopted", "dead", adopt, 1, 0, StateMoving},
		{"expiring token, adopted", "expiring", adopt, 1, 0, StateMoving},
		{"living token, adopted", "living", adopt, 0, 1, StateDrift},
		{"living token, out of scope", "living", nil, 0, 0, StateDrift},
		{"token without a verdict, adopted", "unknown", adopt, 0, 1, StateDrift},
		{"its check is excluded", "replaced", func(s *snapshot) { s.rules.Exclude = Globs{"ttl"} }, 0, 0, StateDrift},
		{"no valid token", "replaced", func(s *snapshot) { s.current = nil }, 0, 0, StateStranded},
		{"its owner is in the midst of a write", "replaced", func(s *snapshot) { s.units[0].Head.Written = s.now }, 0, 0, StateMoving},
		{"a script check that would be refused", "replaced", func(s *snapshot) { s.units[0].Checks[0].Script = true }, 0, 1, StateStranded},
		{"the servers see the node as failed", "current", func(s *snapshot) { s.catalog.Check(registry.SerfCheckID).Status = registry.Critical }, 0, 0, StateDrift},
		{"another agent has the node's name", "current", func(s *snapshot) { s.catalog.Node.ID = "other" }, 0, 0, StateDrift},
		{"a difference that has only just begun", "current", func(s *snapshot) { s.drift = findDrift(&s.scene, nil, sinceMap{}) }, 0, 0, StateOK},
		{"a move that was denied a moment ago", "replaced", func(s *snapshot) {
			s.setbacks = setbacks{}
			s.setbacks.note(task{actMove, registry.ServiceKey("web")}, *s.current, consul.ErrDenied)
		}, 0, 1, StateStranded},
	} {
		s := frozenNode(t, tc.token)
		if tc.change != nil {
			tc.change(s)
		}
		pl := makePlan(s)
		if len(pl.moves) != tc.moves || len(pl.repairs) != tc.repairs || len(pl.deletes) > 0 || pl.entries[0].State != tc.state {
			t.Errorf("%s: got %d moves, %d repairs and %+v", tc.name, len(pl.moves), len(pl.repairs), pl.entries)
		}
		if pl.onToken[secret.New(tc.token).Fingerprint()] != 2 {
			t.Errorf("%s: the token does not count as in use: %v", tc.name, pl.onToken)
		}
	}
}
