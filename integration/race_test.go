package integration

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
	"regkeep/reconcile/guard"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/tokens/secret"
)

var races = flag.Int("races", 120, "races between an owner and a guarded write")

// raceRig runs writes of regkeep's against an owner who acts on the same IDs
// within a few milliseconds. It calls the guard directly, since only so can the
// two be started together thousands of times.
type raceRig struct {
	*node
	client         *consul.Client
	guard          *guard.Guard
	old, own, ours cluster.Token
	random         *rand.Rand
}

func newRaceRig(t *testing.T, agentConfig string) *raceRig {
	n := startNode(t, cluster.Options{Config: map[string]string{"client-1": agentConfig}}, cluster.NodeChecksPolicy)
	r := &raceRig{node: n, old: n.Mint(n.policy), own: n.Mint(n.policy), ours: n.token, random: rand.New(rand.NewPCG(1, 2))}
	address, err := url.Parse(n.Agent.URL)
	if err != nil {
		t.Fatal(err)
	}
	r.client, err = consul.New(consul.Options{URL: address, Transport: &http.Transport{}})
	if err != nil {
		t.Fatal(err)
	}
	mirror, err := datadir.Dir{Path: n.Agent.DataDir}.Follow(func() {})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(mirror.Close)
	self, err := r.client.Self(t.Context(), secret.New(r.ours.Secret))
	if err != nil {
		t.Fatal(err)
	}
	r.guard = &guard.Guard{
		Agent: r.client, Mirror: mirror, Token: secret.New(r.ours.Secret), MarksSidecars: self.MarksSidecars(), Echoes: self.CentralConfig,
		Status: func(context.Context, string) (string, error) { return registry.Critical, nil },
	}
	return r
}

// request is one call of the owner's.
type request struct {
	path string
	body object
}

// race is what is registered at first, what the owner then does, and what must
// be there in the end: for each stored file, its port or notes.
type race struct {
	name   string
	before *request
	owner  []request
	want   map[string]string
	// ownersFiles must end up on the token that the owner used.
	ownersFiles []string
}

func (r *raceRig) raceKinds(id string) []race {
	ttl := func(checkID, notes string) object { return object{"CheckID": checkID, "TTL": "1h", "Notes": notes} }
	service := func(port int, notes string, sidecar bool, checks ...string) request {
		body, list := object{"ID": id, "Name": "web", "Port": port}, []object{}
		for _, check := range checks {
			list = append(list, ttl(id+check, notes))
		}
		body["Checks"] = list
		if sidecar {
			body["Connect"] = object{"SidecarService": object{"Port": port + 100, "Checks": []object{ttl(id+"-p", notes)}}}
		}
		return request{"/v1/agent/service/register?replace-existing-checks=true", body}
	}
	check := func(checkID, serviceID, notes string) request {
		return request{"/v1/agent/check/register", object{"ID": checkID, "Name": "check", "ServiceID": serviceID, "TTL": "1h", "Notes": notes}}
	}
	deregister := request{path: "/v1/agent/service/deregister/" + id}
	removeCheck := func(checkID string) request { return request{path: "/v1/agent/check/deregister/" + checkID} }
	s, p, a, b, c := "service/"+id, "service/"+id+"-sidecar-proxy", "check/"+id+"-a", "check/"+id+"-b", "check/"+id+"-p"
	plain, meshed, lone := service(1, "v1", false, "-a", "-b"), service(1, "v1", true, "-a"), check(id+"-a", "", "v1")
	type files = map[string]string
	return []race{
		{"deregister", &plain, []request{deregister}, files{}, nil},
		{"update", &plain, []request{service(2, "v2", false, "-a", "-b")}, files{s: "2", a: "v2", b: "v2"}, []string{s, a, b}},
		{"update without a check", &plain, []request{service(2, "v1", false, "-a")}, files{s: "2", a: "v1"}, []string{s, a}},
		{"re-register", &plain, []request{deregister, plain}, files{s: "1", a: "v1", b: "v1"}, []string{s, a, b}},
		{"register again, then deregister", &plain, []request{plain, deregister}, files{}, nil},
		{"remove a check", &plain, []request{removeCheck(id + "-b")}, files{s: "1", a: "v1"}, nil},
		{"update a check", &plain, []request{check(id+"-b", id, "v2")}, files{s: "1", a: "v1", b: "v2"}, []string{b}},
		{"deregister with a sidecar", &meshed, []request{deregister}, files{}, nil},
		{"update with a sidecar", &meshed, []request{service(2, "v2", true, "-a")}, files{s: "2", a: "v2", p: "102", c: "v2"}, []string{s, p, c}},
		{"remove a node check", &lone, []request{removeCheck(id + "-a")}, files{}, nil},
		{"update a node check", &lone, []request{check(id+"-a", "", "v2")}, files{a: "v2"}, []string{a}},
		{"register over a tombstone", nil, []request{plain}, files{s: "1", a: "v1", b: "v1"}, []string{s, a, b}},
	}
}

// write is regkeep's side: a move, or the clearing of a tombstone.
func (r *raceRig) write(id string, unit *registry.Unit, guarded bool) (raced bool, err error) {
	ctx, token := r.t.Context(), r.guard.Token
	critical := func(*registry.Entry) string { return registry.Critical }
	switch tombstone := registry.Tombstone(id, []string{id + "-a"}); {
	case guarded && unit == nil:
		return r.guard.Flash(ctx, tombstone)
	case guarded:
		return r.guard.Replay(ctx, unit, unit)
	case unit == nil:
		return false, errors.Join(r.client.Register(ctx, token, registry.KindService, tombstone.ServiceBody(critical)), r.client.Deregister(ctx, token, tombstone.Head.Key))
	case unit.Head.Kind == registry.KindCheck:
		return false, r.client.Register(ctx, token, registry.KindCheck, unit.Head.CheckBody(registry.Critical))
	}
	return false, r.client.Register(ctx, token, registry.KindService, unit.ServiceBody(critical))
}

// run runs race number i, and returns an error if the owner's word did not stand.
func (r *raceRig) run(i int, guarded bool) (raced bool, wrong error) {
	id := fmt.Sprintf("web-%d", i)
	kinds := r.raceKinds(id)
	kind, token := kinds[i%len(kinds)], []cluster.Token{r.own, r.ours}[i/len(kinds)%2]
	var unit *registry.Unit
	if kind.before != nil {
		r.Agent.As(r.old.Secret).Put(kind.before.path, kind.before.body)
		files, err := r.guard.Mirror.Read()
		if err != nil {
			r.t.Fatal(err)
		}
		unit = files.Entries.Units(r.guard.MarksSidecars)[0]
	}

	lead := time.Duration(r.random.Int64N(int64(3*time.Millisecond))) - 1500*time.Microsecond
	ownerDone := make(chan error, 1)
	time.AfterFunc(max(lead, 0), func() {
		var err error
		for _, req := range kind.owner {
			err = errors.Join(err, r.Agent.As(token.Secret).Do(http.MethodPut, req.path, req.body, nil))
		}
		ownerDone <- err
	})
	<-time.After(max(-lead, 0))
	raced, writeErr := r.write(id, unit, guarded)
	if err := <-ownerDone; err != nil {
		return raced, fmt.Errorf("race %d (%s): the owner's request failed: %w", i, kind.name, err)
	}
	if err := r.compare(kind, token); err != nil {
		wrong = fmt.Errorf("race %d (%s, owner on our token: %t): %w", i, kind.name, token == r.ours, errors.Join(err, writeErr))
	}
	r.clear(id)
	return raced, wrong
}

func (r *raceRig) compare(kind race, token cluster.Token) error {
	stored, got := r.Agent.Stored(), map[string]string{}
	for name, file := range stored {
		if service, ok := file.Content["Service"].(object); ok {
			got[name] = fmt.Sprint(service["Port"])
		} else {
			got[name] = fmt.Sprint(file.Content["Check"].(object)["Notes"])
		}
	}
	if fmt.Sprint(got) != fmt.Sprint(kind.want) {
		return fmt.Errorf("the agent has %v, want %v", got, kind.want)
	}
	for _, name := range kind.ownersFiles {
		if stored[name].Token.Secret != token.Secret {
			return fmt.Errorf("%s is not on the owner's token", name)
		}
	}
	return nil
}

// clear also shows that a repaired sidecar still leaves with its parent.
func (r *raceRig) clear(id string) {
	names := []string{"service/" + id, "check/" + id + "-a"}
	if _, ok := r.Agent.Stored()[names[0]]; !ok {
		// The agent adds a sidecar after its parent, so a lost race can leave it alone.
		names = append(names, names[0]+"-sidecar-proxy")
	}
	for _, name := range names {
		if _, ok := r.Agent.Stored()[name]; ok {
			kind, entryID, _ := strings.Cut(name, "/")
			r.Agent.Put("/v1/agent/"+kind+"/deregister/"+entryID, nil)
		}
	}
	if left := r.Agent.Stored(); len(left) > 0 {
		r.t.Fatalf("after deregistering %s, the agent still has %v", id, left)
	}
}

func TestOwnerLosesWithoutTheGuard(t *testing.T) {
	t.Parallel()
	r := newRaceRig(t, "")
	wrong := 0
	for i := range *races {
		if _, err := r.run(i, false); err != nil {
			wrong++
		}
	}
	t.Logf("without the guard the owner lost %d of %d races", wrong, *races)
	if wrong == 0 {
		t.Error("the races cannot tell a guarded write from a plain one")
	}
}

// The owner acts while the daemon's replay is on its way to the agent.
func TestDaemonYieldsToAnOwner(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Agent.RegisterPassing(n.token, "gone", "changed", "bystander")
	d := n.startDaemon()
	owner := n.Mint(n.policy)
	acts := map[string]request{
		`"gone"`:    {path: "/v1/agent/service/deregister/gone"},
		`"changed"`: {"/v1/agent/service/register", object{"ID": "changed", "Name": "web", "Port": 4242}},
	}
	todo := make(chan map[string]request, 1)
	todo <- acts
	d.Consul.Before("/v1/agent/service/register", func(r cluster.Request) {
		left := <-todo
		defer func() { todo <- left }()
		for id, act := range left {
			if strings.Contains(r.Body, id) {
				delete(left, id)
				if err := n.Agent.As(owner.Secret).Do(http.MethodPut, act.path, act.body, nil); err != nil {
					t.Error(err)
				}
			}
		}
	})

	n.replaceToken()
	d.WaitEvent("yield", "gone")
	d.WaitEvent("yield", "changed")

	n.Agent.WaitServices("bystander", "changed")
	stored := n.Agent.Stored()
	if port := n.Agent.Catalog().Services["changed"]["Port"]; fmt.Sprint(port) != "4242" || stored["service/changed"].Token.Secret != owner.Secret {
		t.Errorf("the update did not stand: port %v", port)
	}
	// The history has a yield at once, while status lists the entries as of the last finished step.
	d.WaitStatus("it is healthy, and does not list the deregistered service", func(s cluster.Status) bool {
		listed := slices.ContainsFunc(s.Entries, func(e cluster.EntryStatus) bool { return e.ID == "gone" })
		return s.Ready && s.Code == 0 && !listed
	})
	n.Agent.WaitServices("bystander", "changed")
}
