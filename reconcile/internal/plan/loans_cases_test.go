package plan

import (
	"errors"
	"slices"
	"testing"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/intent"
	"regkeep/registry/rights"
	"regkeep/tokens/secret"
)

// addTeam gives the settings a second name, whose token is "team".
func (s *scene) addTeam() secret.Token {
	token := secret.New("team")
	s.Policy.Names = append(s.Policy.Names, scope.Name{Role: "team", Current: &token})
	s.Policy.Held[token.Fingerprint()] = intent.Holder{Role: "team"}
	return token
}

func TestAnOwnersWriteIsRepeatedOnlyUnderTheTokenOfItsName(t *testing.T) {
	for was, want := range map[string]string{"replaced": "current", "team": "team", "dead": ""} {
		s := newScene(t, 0, [4]string{was, was, was, was})
		s.addTeam()
		token, err := s.TokenToRepeat(s.seen.Local.Files[web], nil)
		if token.Reveal() != want || errors.Is(err, rights.ErrNotGranted) != (want == "") {
			t.Errorf("an entry on the %s token gets %q and %v", was, token.Reveal(), err)
		}
	}
}

func TestOnlyAnEvictionToANameHandsAProxyToThatName(t *testing.T) {
	team, other := secret.New("team").Fingerprint(), secret.New("other").Fingerprint()
	for eviction, want := range map[intent.Eviction]bool{
		{Token: team, To: registry.RegistrationRole}:  true,
		{Token: other, To: registry.RegistrationRole}: false,
		{Token: team}: false,
	} {
		s := newScene(t, 1, [4]string{"team", "team", "team", "team"})
		s.addTeam()
		s.Policy.Evictions = map[registry.Key]intent.Eviction{sidecar: eviction}
		err := s.lendForRegistration(stored(s.seen.Local.Files[sidecar], nil), registry.RegistrationRole)
		if (err == nil) != want {
			t.Errorf("%+v: got %v", eviction, err)
		}
	}
}

func TestAProxyIsMovedOrPutBackOnlyIfItGainsNoRead(t *testing.T) {
	const proxy = `{"Token":"dead","Service":{"ID":"web","Service":"web","Port":%d,"Kind":"connect-proxy",
		"Proxy":{"Upstreams":[{"DestinationName":"db"}]}}}`
	for _, changedLate := range []bool{false, true} {
		for read, want := range map[string]bool{"service/db/read": true, "service/other/read": false} {
			s := newScene(t, 0, [4]string{"dead", "current", "current", "current"}, "node/*/read", read)
			s.Policy.Adopt = scope.Globs{"web"}
			s.store(registry.KindService, proxy, 80)
			if changedLate {
				s.withdraw("dead", func() bool { return false })
				s.store(registry.KindService, proxy, 666)
			}
			s.ask()
			if d := s.plan(); slices.Contains(registered(d.Moves), web) != want {
				t.Errorf("changed late: %t; with %s, %v move: %+v", changedLate, read, registered(d.Moves), d.Entries)
			}
		}
	}
}

func TestACheckIsNotRestoredToAServiceThatAWithdrawnTokenWrote(t *testing.T) {
	for _, late := range []bool{false, true} {
		s := newScene(t, 0, [4]string{"replaced", "current", "current", "current"})
		s.withdraw("replaced", func() bool { return late })
		record, _ := s.Record(webCheck)
		record.LostAlone = true
		s.log.Entries.Put(webCheck, record)
		files := s.seen.Local.Files
		rest := &node.Local{
			Agent: registry.NewView([]*registry.Service{{ID: web.ID, Name: "web"}}, nil), Files: registry.Set{web: files[web]},
		}
		lost := registry.Set{webCheck: files[webCheck].WithToken(secret.Token{})}
		d := Node(s.now, &s.Facts, NodeInput{Seen: &node.Observation{Local: rest}, Lost: lost})
		if slices.Contains(registered(d.Steps), webCheck) == late {
			t.Errorf("written late: %t; got %+v", late, d)
		}
	}
}

func TestABlockThatExtendsAdoptsOnlyWhatIsExtended(t *testing.T) {
	for _, id := range []string{"web", "other"} {
		s := newScene(t, 0, [4]string{"dead", "dead", "dead", "dead"})
		s.Policy.Names[0].AdoptServices, s.Policy.Names[0].ExtendWorkloads = scope.Globs{"*"}, true
		s.Policy.Extended = map[secret.Fingerprint][]string{secret.New("dead").Fingerprint(): {id}}
		s.ask()
		if moved := registered(s.plan().Moves); slices.Contains(moved, web) != (id == "web") {
			t.Errorf("with %s extended, %v move", id, moved)
		}
	}
}
