package leak

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"regkeep/registry/consul"
	"regkeep/registry/nomad"
)

// world is a cluster whose history is known, and what regkeep would read of it.
type world struct {
	*rand.Rand
	facts Facts
	inUse map[string]bool // by accessor
}

func pick[T any](w *world, from ...T) T { return from[w.IntN(len(from))] }

func (w *world) within(d time.Duration) time.Duration { return time.Duration(w.Int64N(int64(d))) }

func (w *world) add(token consul.Token, inUse bool) {
	token.Accessor = fmt.Sprint("token-", len(w.facts.Tokens))
	w.facts.Tokens, w.inUse[token.Accessor] = append(w.facts.Tokens, token), inUse
}

func newWorld(seed uint64) *world {
	w := &world{Rand: rand.New(rand.NewPCG(seed, 1)), facts: factsOf(), inUse: map[string]bool{}}
	w.facts.MinAge, w.facts.Leases.Roles = 0, map[string][]Role{}
	for range w.IntN(10) {
		w.runAllocation()
	}
	for _, role := range []string{"a", "b"} {
		w.runRole(role, "consul")
		if w.IntN(2) == 0 {
			w.runRole(role, "other")
		}
	}
	return w
}

// runAllocation logs in for a service and a task. Nomad's clock may be ahead by as much as Consul accepts.
func (w *world) runAllocation() {
	id := fmt.Sprintf("%08d-2222-3333-4444-555555555555", len(w.facts.Tokens))
	service, task := pick(w, "web", "web-a", "db", "api"), pick(w, "app", "side", "init")
	loggedIn := ago(pick(w, w.within(10*time.Minute), w.within(3*day)))
	created := loggedIn.Add(time.Minute - pick(w, w.within(2*time.Minute), w.within(day)))
	group := &nomad.Group{Tasks: []string{task}, Services: []nomad.Service{{Pattern: pick(w, service, service[:1]+"*")}}}
	if w.IntN(4) == 0 { // renamed in place
		group.Former, group.Services = []string{service}, []nomad.Service{{Pattern: "renamed"}}
	}
	status := pick(w, "pending", "running", "unknown", "lost", "complete", "failed", "collected", "forgotten", "foreign")
	runs := !slices.Contains([]string{"complete", "failed", "collected"}, status)
	logins := w.facts.Logins
	switch status {
	case "forgotten": // its client is cut off from Nomad, and not from Consul
		silent("up")(&w.facts)
	case "collected", "foreign":
	default:
		logins.Census.Allocations[id] = &nomad.Allocation{ID: id, ClientStatus: status, CreateTime: created.UnixNano(), Group: group}
	}
	if status == "forgotten" || status == "foreign" || runs && w.IntN(2) == 0 {
		logins.Instances = append(logins.Instances, consul.Instance{ServiceID: "_nomad-task-" + id + "-x", ServiceName: service})
	}
	for _, requestedBy := range []string{"nomad_service_" + service, "nomad_task_" + task} {
		token := loginToken(requestedBy, loggedIn)
		if status == "foreign" && w.IntN(2) == 0 {
			token.AuthMethod = "theirs"
		}
		w.add(token, runs)
	}
}

// runRole mints under a maximum TTL that may since have been shortened, and loses some leases.
func (w *world) runRole(name, mount string) {
	role := Role{Mount: mount, Gives: &Rights{Policies: []string{"web"}}, MaxTTL: time.Minute + w.within(day)}
	for range w.IntN(4) {
		minted, hasLease := ago(w.within(3*day)), w.IntN(2) == 0
		if hasLease {
			role.Issued = append(role.Issued, minted.Add(w.within(90*time.Second)))
		}
		w.add(vaultToken(name, minted), hasLease)
	}
	w.facts.Leases.Roles[name] = append(w.facts.Leases.Roles[name], role)
}

func leakedIn(f Facts) (accessors []string) {
	for _, v := range Judge(f) {
		if v.Finding == Leaked {
			accessors = append(accessors, v.Token.Accessor)
		}
	}
	return accessors
}

const seeds = 3000

func TestNoTokenInUseIsEverLeaked(t *testing.T) {
	found := 0
	for seed := range uint64(seeds) {
		w := newWorld(seed)
		for _, accessor := range leakedIn(w.facts) {
			found++
			if w.inUse[accessor] {
				t.Fatalf("seed %d: %s is in use", seed, accessor)
			}
		}
	}
	if found < seeds {
		t.Errorf("only %d leaks were found, so the judge may refuse everything", found)
	}
}

func TestLessKnowledgeAndMoreHoldersNeverAddALeak(t *testing.T) {
	for seed := range uint64(seeds / 5) {
		before := leakedIn(newWorld(seed).facts)
		for name, change := range map[string]func(*world){
			"no Nomad":      func(w *world) { w.facts.Logins = nil },
			"no Vault":      func(w *world) { w.facts.Leases = nil },
			"no methods":    func(w *world) { clear(w.facts.Logins.Methods) },
			"no role":       func(w *world) { delete(w.facts.Leases.Roles, "a") },
			"a slow clock":  func(w *world) { w.facts.Now = ago(w.within(day)) },
			"a longer wait": func(w *world) { w.facts.MinAge = w.within(day) },
			"a stranger":    func(w *world) { row("web")(&w.facts) },
			"an allocation": func(w *world) { allocation("running", ago(w.within(3*day)), withService("*"))(&w.facts) },
			"all unknown": func(w *world) {
				for a := range maps.Values(w.facts.Logins.Census.Allocations) {
					a.ClientStatus = "unknown"
				}
			},
		} {
			w := newWorld(seed)
			change(w)
			for _, accessor := range leakedIn(w.facts) {
				if !slices.Contains(before, accessor) && (name != "a slow clock" || w.inUse[accessor]) {
					t.Fatalf("seed %d: with %s, %s is leaked too", seed, name, accessor)
				}
			}
		}
	}
}

// FuzzDescription checks that no description makes a token ours without the marks that only its maker can give.
func FuzzDescription(f *testing.F) {
	f.Add(loginToken("nomad_service_web", now).Description, "nomad")
	f.Add(vaultToken("web", ago(day)).Description, "")
	f.Fuzz(func(t *testing.T, description, method string) {
		token := vaultToken("web", ago(day))
		token.Description, token.AuthMethod = description, method
		v := Judge(factsOf(token))[0]
		ofNomad, ofVault := v.Kind == LeakedLogin && method == "nomad", v.Kind == Leaseless && method == "" && v.Name == "web"
		if v.Finding == Leaked && !ofNomad && !ofVault {
			t.Errorf("it is leaked as %s %q", v.Kind, v.Name)
		}
	})
}
