package plan

import (
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"regkeep/reconcile/internal/tokenhealth"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/tokens/secret"
)

func TestWhatIsPublishedOfAFrozenCheck(t *testing.T) {
	type change = func(*frozen)
	atAgent := func(kind, status, output string) change {
		return func(f *frozen) {
			check := f.seen.Local.Agent.Check("ttl")
			check.Type, check.Status, check.Raw = kind, status, fmt.Appendf(json.RawMessage{}, `{"Output":%q}`, output)
			if kind != "ttl" {
				f.seen.Local.Files[webCheck].TTL = 0
			}
		}
	}
	failing, recovered := atAgent("http", "critical", "refused"), atAgent("http", "passing", "OK")
	lapse := atAgent("ttl", "critical", "TTL expired")
	published := func(f *frozen) {
		row := f.seen.Catalog.Check("ttl")
		*row = *row.NoBetterThanFrozen(registry.Critical)
	}
	inCatalog := func(status string) change { return func(f *frozen) { f.seen.Catalog.Check("ttl").Status = status } }
	lastBeat := func(status string) change {
		return func(f *frozen) { f.heartbeats = Heartbeats{webCheck: {At: f.now.Add(-time.Minute), Status: status}} }
	}
	agentWith := func(refused, accepted time.Duration) change {
		return func(f *frozen) {
			f.Status = func(secret.Token) tokenhealth.Status {
				return tokenhealth.Status{Dead: true, Refused: f.now.Add(-refused), Accepted: f.now.Add(-accepted)}
			}
		}
	}
	excluded := func(f *frozen) { f.Policy.Exclude = scope.Globs{"web"} }
	briefly := func(f *frozen) { f.lasted = 2 * time.Second }
	removedName := func(f *frozen) { f.Policy.Names[0].Role = "other" }
	for _, tc := range []struct {
		name, token string
		changes     []change
		want        string // the status that is written, if any
	}{
		{"a failing probe", "dead", []change{failing, briefly}, "critical"},
		{"a warning", "dead", []change{atAgent("http", "warning", "slow")}, "warning"},
		{"at rest", "dead", []change{failing, published}, ""},
		{"a recovery", "dead", []change{recovered, published}, "passing"},
		{"a recovery of what froze as critical", "dead", []change{recovered, inCatalog("critical")}, ""},
		{"a recovery of what froze as warning", "dead", []change{recovered, inCatalog("warning"), published}, "warning"},
		{"someone else has written the row since", "dead", []change{recovered, published, inCatalog("warning")}, ""},
		{"excluded", "dead", []change{failing, excluded}, ""},
		{"a recovery after it was excluded", "dead", []change{recovered, published, excluded}, "passing"},
		{"a token that lives, for a moment", "living", []change{failing, briefly}, ""},
		{"a token that lives and cannot write", "living", []change{failing}, "critical"},
		{"a name that has left the settings", "replaced", []change{failing, removedName}, "critical"},
		{"a lapse under such a name", "replaced", []change{lapse, lastBeat("passing"), removedName}, ""},
		{"not probed since the agent started", "dead", []change{atAgent("http", "critical", "")}, ""},
		{"an agent that keeps no output", "dead",
			[]change{atAgent("http", "critical", ""), func(f *frozen) { f.Self.DiscardsCheckOutput = true }}, "critical"},
		{"a script that fails without a word", "dead", []change{atAgent("script", "critical", "")}, "critical"},
		{"a heartbeat that says critical", "dead", []change{lastBeat("critical")}, "critical"},
		{"a TTL check since the agent started", "dead", nil, ""},
		{"a lapse without a recorded heartbeat", "dead", []change{lapse}, ""},
		{"a lapse of a locked-out owner", "dead",
			[]change{lapse, lastBeat("passing"), agentWith(time.Second, time.Hour)}, ""},
		{"a lapse of an owner with another token", "dead",
			[]change{lapse, lastBeat("passing"), agentWith(time.Hour, time.Hour)}, "critical"},
		{"such a lapse after a restart", "dead", []change{lapse, lastBeat("passing"), published}, ""},
		{"an owner that was locked out after it said critical", "dead",
			[]change{lapse, lastBeat("critical"), published, agentWith(0, time.Second)}, "passing"},
		{"an alias of a failing probe", "dead",
			[]change{atAgent("alias", "critical", `Aliased check "a" failing: refused`)}, "critical"},
		{"an alias of a lapse", "dead", []change{atAgent("alias", "critical", `Aliased check "a" failing: TTL expired`)}, ""},
		{"an alias that cannot read", "dead",
			[]change{atAgent("alias", "critical", "Failure checking aliased node or service")}, ""},
	} {
		f := newFrozen(t, tc.token)
		for _, change := range tc.changes {
			change(f)
		}
		d, got := f.plan(), ""
		for _, repair := range d.Repairs {
			got += repair.Row.Status
		}
		if got != tc.want || len(d.Moves) > 0 {
			t.Errorf("%s: %q is written, want %q; got %d moves and %+v", tc.name, got, tc.want, len(d.Moves), d.Entries)
		}
	}
}
