package plan

import (
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"testing"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/internal/tokenhealth"
	"regkeep/reconcile/report"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
)

// authorizer answers the question about rights. The current token has all of them, and
// any other those that are listed, as "resource/segment/access" with "*" for every name.
type authorizer struct {
	others  []string
	blocked bool
}

func (a *authorizer) RoundTrip(r *http.Request) (*http.Response, error) {
	w := httptest.NewRecorder()
	if a.blocked {
		http.Error(w, "Endpoint is blocked by agent configuration", http.StatusForbidden)
		return w.Result(), nil
	}
	var asked []struct {
		consul.Right
		Allow bool
	}
	body, err := io.ReadAll(r.Body)
	if err != nil || json.Unmarshal(body, &asked) != nil {
		return nil, fmt.Errorf("unexpected request %s", r.URL)
	}
	for i, right := range asked {
		asked[i].Allow = r.Header.Get("X-Consul-Token") == "current" ||
			a.allows(right.Resource+"/"+right.Segment+"/"+right.Access)
	}
	err = json.NewEncoder(w).Encode(asked)
	return w.Result(), err
}

func (a *authorizer) allows(right string) bool {
	parts := strings.Split(right, "/")
	covering := []string{right, parts[0] + "/*/" + parts[2], parts[0] + "/*/write"}
	return slices.ContainsFunc(a.others, func(has string) bool { return slices.Contains(covering, has) })
}

// shapes are what the sidecar of web may be, with all that each would get from a strong token.
var shapes = []struct {
	kind, proxy, check string
	gets               []string
}{
	{"connect-proxy", ``, ``, nil},
	{"connect-proxy", `,"Upstreams":[{"DestinationName":"db"}]`, ``, []string{"node/*/read", "service/db/read"}},
	{"connect-proxy", `,"Mode":"transparent"`, ``, []string{"node/*/read", "service/*/read"}},
	{"connect-proxy", `,"Upstreams":[{"DestinationType":"prepared_query"}]`, ``, []string{"node/*/read", "service/*/read"}},
	{"ingress-gateway", ``, ``, []string{"node/*/read", "service/*/read"}},
	{"terminating-gateway", ``, ``, []string{"node/*/read", "service/*/read", "service/*/write"}},
	{"connect-proxy", ``, `,"AliasNode":"far","AliasService":"db"`, nil},
}

// scene is a service and its sidecar, each with a check, on random tokens, and what is true of them.
type scene struct {
	*frozen
	authorizer
	t *testing.T
	// barred has the entries that none of regkeep's tokens may register, and late those that it may not write at all.
	barred, late map[registry.Key]bool
	story        []string
}

var sidecar, sidecarCheck = registry.ServiceKey("web-sidecar-proxy"), registry.CheckKey("listening")

func (s *scene) store(kind registry.Kind, format string, args ...any) {
	e, err := registry.ParseEntry(kind, fmt.Appendf(nil, format, args...))
	if err != nil {
		s.t.Fatal(err)
	}
	e.File, s.seen.Local.Files[e.Key] = e.ID, e
	s.log.Entries.Put(e.Key, intent.Record{Definition: e.Definition, Token: e.Token.Fingerprint()})
	s.story = append(s.story, fmt.Sprintf(format, args...))
}

// newScene takes the tokens of the service, its check, the sidecar and that one's check.
func newScene(t *testing.T, shape int, tokens [4]string, others ...string) *scene {
	s := &scene{frozen: newFrozen(t, "current"), t: t, barred: map[registry.Key]bool{}, late: map[registry.Key]bool{}}
	s.others, s.Self.Node = others, "n"
	s.store(registry.KindService, `{"Token":%q,"Service":{"ID":"web","Service":"web"}}`, tokens[0])
	s.store(registry.KindCheck, `{"Token":%q,"Check":{"CheckID":"ttl","ServiceID":"web","ServiceName":"web"},
		"ChkType":{"TCP":"a"}}`, tokens[1])
	s.store(registry.KindService, `{"Token":%q,"LocallyRegisteredAsSidecar":true,"Service":{"ID":"web-sidecar-proxy",
		"Service":"proxy","Kind":%q,"Proxy":{"DestinationServiceID":"web"%s}}}`, tokens[2], shapes[shape].kind, shapes[shape].proxy)
	s.store(registry.KindCheck, `{"Token":%q,"Check":{"CheckID":"listening","ServiceID":"web-sidecar-proxy"},
		"ChkType":{"TCP":"a"%s}}`, tokens[3], shapes[shape].check)
	failing := json.RawMessage(`{"Output":"refused"}`)
	s.seen.Local.Agent = registry.NewView(
		[]*registry.Service{{ID: web.ID, Name: "web", Port: 1}, {ID: sidecar.ID, Name: "proxy", Port: 1}},
		[]*registry.Check{
			{ID: webCheck.ID, ServiceID: web.ID, Status: registry.Critical, Raw: failing},
			{ID: sidecarCheck.ID, ServiceID: sidecar.ID, Status: registry.Critical, Raw: failing},
		})
	lacks := func(right string) bool { return !s.allows(right) }
	s.barred[sidecar] = !s.isHeld(secret.New(tokens[2])) && slices.ContainsFunc(shapes[shape].gets, lacks)
	s.barred[sidecarCheck] = shapes[shape].check != "" && !s.isHeld(secret.New(tokens[3])) &&
		(lacks("node/far/read") || lacks("service/*/read"))
	return s
}

// withdraw has the late entries written under a token after its withdrawal.
func (s *scene) withdraw(token string, late func() bool) {
	before, records := registry.Set{}, s.log.Entries.All()
	for _, key := range []registry.Key{web, webCheck, sidecar, sidecarCheck} {
		e := s.seen.Local.Files[key]
		s.late[key] = e.Token.Reveal() == token && late()
		if !s.late[key] {
			before[key] = e
		} else {
			s.log.Entries.Delete(key)
		}
	}
	if err := s.log.Withdraw(before, secret.New(token).Fingerprint()); err != nil {
		s.t.Fatal(err)
	}
	for key, record := range records {
		s.log.Entries.Put(key, record)
	}
}

// ask does what the controller does before a plan.
func (s *scene) ask() {
	client, err := consul.New(consul.Options{URL: &url.URL{Scheme: "http", Host: "agent"}, Transport: &s.authorizer})
	if err != nil {
		s.t.Fatal(err)
	}
	cache, questions, needs := node.NewCache(), Questions{}, Needs{}
	cache.Update(s.seen)
	questions.AddUnit(s.now, &s.Facts, cache.Unit(web))
	needs.AddEntries(&s.Facts, cache.Unit(web).Files)
	witness := tokenhealth.NewWitness(client, s.log)
	s.Unasked = witness.Failure
	_ = witness.Ask(s.t.Context(), questions) // the plan quotes a failure
	for role, wanted := range needs {
		_, _ = s.Rights.Ask(s.t.Context(), client, role, secret.New("current"), wanted)
	}
}

// restores plans as if the agent had lost everything.
func (s *scene) restores() []Step {
	lost := registry.Set{}
	for key, e := range s.seen.Local.Files {
		lost[key] = e.WithToken(secret.Token{})
	}
	empty := &node.Observation{Local: &node.Local{Agent: registry.NewView(nil, nil), Files: registry.Set{}}}
	return Node(s.now, &s.Facts, NodeInput{Seen: empty, Lost: lost}).Steps
}

func registered(steps []Step) (keys []registry.Key) {
	for _, step := range steps {
		for _, e := range step.Put.Entries() {
			keys = append(keys, e.Key)
		}
	}
	return keys
}

func randomScene(t *testing.T, random *rand.Rand) *scene {
	pick := func(all ...string) string { return all[random.IntN(len(all))] }
	var tokens [4]string
	usual := pick("replaced", "dead", "expiring")
	for i := range tokens {
		tokens[i] = pick(usual, usual, usual, "current", "replaced", "dead", "living")
	}
	all := []string{"node/*/read", "node/*/read", "service/db/read", "service/*/read", "service/*/write"}
	others := slices.DeleteFunc(all, func(string) bool { return random.IntN(2) == 0 })
	s := newScene(t, random.IntN(len(shapes)), tokens, others...)
	s.Policy.Adopt = scope.Globs{pick("*", "*", "web", "other")}
	s.Policy.Names[0].AdoptServices = scope.Globs{pick("*", "other", "other")}
	if token := pick("living", "none", "none"); token != "none" {
		s.Policy.Evictions = map[registry.Key]intent.Eviction{}
		for key := range s.seen.Local.Files {
			s.Policy.Evictions[key] = intent.Eviction{Token: secret.New(token).Fingerprint(), To: registry.RegistrationRole}
		}
	}
	s.withdraw(pick(usual, "living", "none"), func() bool { return random.IntN(3) == 0 })
	s.ask()
	return s
}

func TestNoPlanGivesAnEntryARightThatItsTokenLacked(t *testing.T) {
	done := map[task.Action]int{}
	for seed := range uint64(1500) {
		s := randomScene(t, rand.New(rand.NewPCG(seed, 21)))
		d, files := s.plan(), s.seen.Local.Files
		forbid := func(what string, key registry.Key, forbidden bool) {
			if forbidden {
				t.Fatalf("seed %d: %s of %s; others may %v, late are %v\n%s",
					seed, what, key, s.others, s.late, strings.Join(s.story, "\n"))
			}
		}
		for _, step := range slices.Concat(d.Moves, d.Repairs, s.restores()) {
			done[step.Action]++
			keys := step.Keys
			if step.Put != nil {
				keys = registered([]Step{step})
			}
			for _, key := range keys {
				late := s.late[key] || s.late[registry.ServiceKey(files[key].ServiceID)]
				forbid(string(step.Action), key, late || step.Put != nil && s.barred[key])
			}
			forbid("a frozen row", step.Key, step.Row != nil && s.late[step.Key])
		}
		living := files[sidecar].Token.Reveal() == "living" && s.Policy.Evictions == nil
		forbid("a move off a living token", sidecar, living && slices.Contains(registered(d.Moves), sidecar))
		for key, e := range files {
			_, err := s.TokenToRepeat(e, files[registry.ServiceKey(e.ServiceID)])
			forbid("a repeat", key, err == nil && (s.late[key] || s.barred[key]))
		}
	}
	if done[task.Move] < 300 || done[task.Repair] < 300 || done[task.Restore] < 300 {
		t.Errorf("too little was planned to show anything: %v", done)
	}
}

func TestWhichSidecarsMove(t *testing.T) {
	const withUpstream = 1
	ofNomad := []string{"node/*/read", "service/*/read"}
	adopt := func(glob string) func(*scene) { return func(s *scene) { s.Policy.Adopt = scope.Globs{glob} } }
	for _, tc := range []struct {
		name, parent, sidecar string
		others                []string
		change                func(*scene)
		moves                 bool
		detail                string
	}{
		{"an ordinary one", "dead", "dead", ofNomad, adopt("web"), true, ""},
		{"one that could read just its upstream", "dead", "dead", []string{"node/*/read", "service/db/read"}, adopt("web"), true, ""},
		{"one that could not", "dead", "dead", []string{"node/*/read"}, adopt("web"), false, `would gain service "db"`},
		{"one that central configuration makes transparent", "dead", "dead", []string{"node/*/read", "service/db/read"}, func(s *scene) {
			s.Policy.Adopt, s.seen.Local.Agent.Service(sidecar.ID).Proxy.Mode = scope.Globs{"web"}, registry.TransparentMode
		}, false, "would gain service_prefix"},
		{"one whose rights cannot be asked", "dead", "dead", ofNomad, func(s *scene) {
			s.Policy.Adopt, s.blocked = scope.Globs{"web"}, true
		}, false, "block"},
		{"ours, when rights cannot be asked", "replaced", "replaced", nil, func(s *scene) { s.blocked = true }, false, "block"},
		{"ours", "replaced", "replaced", nil, adopt("other"), true, ""},
		{"on a living token of its own", "replaced", "living", ofNomad, adopt("*"), false, ""},
		{"on a dead token of its own", "replaced", "dead", ofNomad, adopt("other"), false, "out of scope"},
		{"one that no rule could rescue", "replaced", "dead", nil, adopt("other"), false, "no rule would move it"},
		{"on a dead token of its own, adopted", "replaced", "dead", ofNomad, adopt("web"), true, ""},
		{"another team's proxy with a sidecar's ID", "replaced", "dead", ofNomad, func(s *scene) {
			s.Policy.Adopt, s.seen.Local.Files[sidecar].Nested, s.Self.Version = scope.Globs{"web"}, false, "1.7.3"
		}, false, "out of scope"},
	} {
		s := newScene(t, withUpstream, [4]string{tc.parent, tc.parent, tc.sidecar, tc.sidecar}, tc.others...)
		tc.change(s)
		s.ask()
		d := s.plan()
		moved := registered(d.Moves)
		if !slices.Contains(moved, web) || slices.Contains(moved, sidecar) != tc.moves ||
			!strings.Contains(d.Entries[1].Detail, tc.detail) {
			t.Errorf("%s: %v move, and it is %+v", tc.name, moved, d.Entries[1])
		}
		if restored := registered(s.restores()); tc.detail == "out of scope" && slices.Contains(restored, sidecar) {
			t.Errorf("%s: it is restored", tc.name)
		}
	}
}

func TestACheckDoesNotFollowItsServiceToAnotherName(t *testing.T) {
	s := newScene(t, 0, [4]string{"replaced", "dead", "replaced", "replaced"})
	s.seen.Local.Files[webCheck].ServiceName = "former"
	s.ask()
	d := s.plan()
	repaired := slices.ContainsFunc(d.Repairs, func(step Step) bool { return slices.Contains(step.Keys, webCheck) })
	if repaired || slices.Contains(registered(d.Moves), webCheck) {
		t.Errorf("got %v and %+v", registered(d.Moves), d.Repairs)
	}
}

func TestAnOwnersWriteOutOfScopeIsNotRepeated(t *testing.T) {
	s := newScene(t, 0, [4]string{"dead", "dead", "dead", "dead"})
	if _, err := s.TokenToRepeat(s.seen.Local.Files[web], nil); err == nil {
		t.Error("it is repeated")
	}
	s.Policy.Adopt = scope.Globs{"web"}
	if _, err := s.TokenToRepeat(s.seen.Local.Files[web], nil); err != nil {
		t.Errorf("once it is adopted: %v", err)
	}
}

func TestOnlyWhatIsInScopeIsCalledAdopted(t *testing.T) {
	for glob, want := range map[string]string{"web": report.OriginAdopted, "other": report.OriginAPI} {
		f := newFrozen(t, "dead")
		f.Policy.Adopt = scope.Globs{glob}
		got, blind := f.plan().Entries[0], WithoutToken(&f.Facts, f.seen.Local.Files, nil)[0]
		if got.Origin != want || blind.Origin != want {
			t.Errorf("with -adopt %s it is %+v, and without a token %+v", glob, got, blind)
		}
	}
}
