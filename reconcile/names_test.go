package reconcile_test

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/reconcile"
	"regkeep/reconcile/report"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/definitions"
	"regkeep/tokens/secret"
)

// changeName changes a name, and adds it first if need be.
func (r *rig) changeName(role string, change func(*reconcile.Name)) {
	r.change(func() {
		r.in.Names = slices.Clone(r.in.Names)
		i := slices.IndexFunc(r.in.Names, func(name reconcile.Name) bool { return name.Role == role })
		if i < 0 {
			i, r.in.Names = len(r.in.Names), append(r.in.Names, reconcile.Name{Role: role})
		}
		change(&r.in.Names[i])
	})
}

// rotateName gives the name ROLE the token ROLE-N.
func (r *rig) rotateName(token string) {
	r.Mint(token)
	role, _, _ := strings.Cut(token, "-")
	r.changeName(role, func(name *reconcile.Name) {
		name.Current = new(secret.New(token))
		name.Held = append([]secret.Token{*name.Current}, name.Held...)
	})
}

func (r *rig) declareFor(role string, port int, ids ...string) {
	dir := r.t.TempDir()
	writeFile(r.t, dir, "none.hcl", "services = []") // an empty directory counts as missing
	for _, id := range ids {
		writeFile(r.t, dir, id+".hcl", fmt.Sprintf("service { name = %q, port = %d }", id, port))
	}
	r.changeName(role, func(name *reconcile.Name) { name.Declared = definitions.Load(dir) })
}

func (r *rig) isOn(key, token string) func() bool {
	return func() bool { return r.Entries()[key].Token == token }
}

func TestInAnyOrderOfEventsNoEntryPassesToAnotherName(t *testing.T) {
	t.Parallel()
	roles := []string{"red", "blue", registry.RegistrationRole}
	for seed := range uint64(5) {
		withRig(t, "1.16.4", func(r *rig) {
			random, serial := rand.New(rand.NewPCG(seed, 12)), map[string]int{}
			current := func(role string) string { return fmt.Sprint(role, "-", serial[role]) }
			r.options.Rules.Adopt = scope.Globs{"*"}
			for _, role := range roles {
				r.rotateName(current(role))
				r.changeName(role, func(name *reconcile.Name) { name.AdoptServices = scope.Globs{"*"} })
				r.register(current(role), role+"-api")
				r.put(current(role), "/v1/agent/check/register", fmt.Sprintf(`{"ID":"%s-probe","Name":"probe","ServiceID":"red-api","TTL":"24h"}`, role))
			}
			r.start()
			for range 60 {
				role := roles[random.IntN(len(roles))]
				switch random.IntN(5) {
				case 0:
					r.Revoke(current(role))
					r.changeName(role, func(name *reconcile.Name) { name.Current = nil })
				case 1:
					r.start()
				case 2:
					r.Do("owner", http.MethodPut, "/v1/agent/check/"+[]string{"pass", "fail"}[random.IntN(2)]+"/service:"+role+"-api", "")
				default:
					serial[role]++
					r.rotateName(current(role))
				}
				time.Sleep(time.Duration(random.IntN(1500)) * time.Millisecond)
			}
			for _, role := range roles {
				serial[role]++
				r.rotateName(current(role))
			}
			time.Sleep(10 * time.Second)

			for _, request := range r.sent(time.Time{}, "/v1/agent/") {
				for _, role := range roles {
					if strings.Contains(request.Body, `ID":"`+role+"-probe") && !strings.HasPrefix(request.Token, role) {
						t.Fatalf("seed %d: %s was sent under %s", seed, request.Body, request.Token)
					}
				}
			}
			for key, e := range r.Entries() {
				role, _, _ := strings.Cut(key[strings.LastIndexAny(key, "/:")+1:], "-")
				if e.Token != current(role) || e.AtAgent != e.InCatalog {
					t.Errorf("seed %d: %s is %+v", seed, key, e)
				}
			}
		})
	}
}

func TestATokenThatIsDeadUnnoticedHoldsUpNoOtherName(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		for _, role := range []string{"blue", "red"} {
			r.rotateName(role + "-0")
			r.register(role+"-0", numbered(role, 60)...)
		}
		r.start()
		r.changeName("blue", func(name *reconcile.Name) {
			name.Current = new(secret.New("never-minted"))
			name.Held = append(name.Held, *name.Current)
		})
		r.rotateName("red-1")
		r.within(time.Second, "red has moved", func() bool { return len(r.wrong("red-1")) == 120 })
	})
}

func TestTheEntriesOfAFormerNameAreNotAdopted(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.options.Rules.Adopt = scope.Globs{"*"}
		r.rotateName("registration-0")
		r.rotateName("red-0")
		r.register("red-0", "api")
		r.start()

		r.Revoke("red-0")
		r.change(func() { r.in.Names = r.in.Names[:1] })
		r.start()
		r.put("owner", "/v1/agent/check/fail/service:api", "")
		time.Sleep(5 * time.Minute)

		if entry := r.last().Entries[0]; entry.State != report.StateStranded || entry.Role != "red" || len(r.wrong("red-0")) != 0 {
			t.Errorf("got %+v and %v", entry, r.Entries())
		}
	})
}

func TestOneNamesDirectoryCannotTakeOrRemoveAnothersService(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.rotateName("blue-0")
		r.rotateName("red-0")
		r.declareFor("red", 1, "api")
		r.declareFor("blue", 2, "db")
		r.start()

		r.declareFor("blue", 2, "api", "db")
		r.within(time.Second, "that is reported", r.hasProblem("services-dir"))
		r.rotateName("red-1")
		r.within(time.Second, "it moves with its own name", r.isOn("service/api", "red-1"))
		r.declareFor("blue", 2)
		r.within(10*time.Second, "blue's own service goes", r.gone("service/db"))
		if e := r.Entries()["service/api"]; e.AtAgent != "1" || e.Token != "red-1" {
			t.Errorf("got %+v", e)
		}

		r.declareFor("red", 1)
		r.declareFor("blue", 1, "api")
		r.within(time.Second, "a file that changes directories changes names", r.isOn("service/api", "blue-0"))
		r.changeName("blue", func(name *reconcile.Name) { name.Declared = nil })
		time.Sleep(time.Minute)
		if r.gone("service/api")() {
			t.Error("it was deregistered when its name lost the setting")
		}
	})
}

func TestAConfiguredServiceIsMendedWithTheTokenOfItsSlot(t *testing.T) {
	t.Parallel()
	for version, want := range map[string]string{"1.7.3": "old-0", "1.16.4": "new-0"} {
		withRig(t, version, func(r *rig) {
			for role, slot := range map[string]string{"old": "default", "new": "config_file_service_registration"} {
				r.rotateName(role + "-0")
				r.changeName(role, func(name *reconcile.Name) { name.Slots = []string{slot} })
			}
			r.Mint("static")
			r.Configure("web", "static")
			r.start()
			r.Revoke("static")
			for _, change := range []string{"fail", "pass", "fail", "pass", "fail"} {
				r.put("owner", "/v1/agent/check/"+change+"/service:web", "")
				r.within(3*time.Second, "the catalog follows", r.allOn("static"))
			}
			if repairs := r.sent(time.Time{}, "/v1/catalog/register"); len(repairs) != 5 || repairs[0].Token != want || r.last().Problems != nil {
				t.Errorf("%s: got %+v and %v", version, repairs, r.last().Problems)
			}
		})
	}
}
