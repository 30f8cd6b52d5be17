package agent

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"regkeep/agent/control"
	"regkeep/integration/cluster"
	"regkeep/registry/consul"
	"regkeep/tokens"
	"regkeep/tokens/problem"
)

// twoNames has the settings of two blocks, with more keys for the second.
func twoNames(keysOfB string) string {
	return fmt.Sprintf("token \"a\" {\n%s}\ntoken \"b\" {\n%[1]s%s\n}\n", fromVault, keysOfB)
}

func TestAReloadRestartsOnlyWhatHasChanged(t *testing.T) {
	withRig(t, twoNames(""), func(r *rig) {
		type identity struct {
			a, b   *tokens.Keeper
			consul *consul.Client
			vault  *tokens.Vault
		}
		look := func() identity {
			keepers, p := r.daemon.keepers.Now(), r.daemon.inForce.Load()
			return identity{keepers.Get("a"), keepers.Get("b"), p.consul, p.issuers.Vault}
		}
		const overlap = `overlap = "5s"`
		for _, c := range []struct{ name, settings, want string }{
			{"nothing", twoNames(""), ""},
			{"a rule", twoNames("") + `exclude = "x"`, ""},
			{"one name", twoNames(overlap), "b"},
			{"Vault", twoNames(overlap) + `vault_namespace = "n"`, "a b vault"},
			{"Consul", twoNames(overlap) + "vault_namespace = \"n\"\nconsul_addr = \"127.0.0.1:1\"", "a b consul"},
		} {
			before := look()
			r.reload(c.settings)
			after, restarted := look(), []string{}
			for name, differs := range map[string]bool{
				"a": before.a != after.a, "b": before.b != after.b,
				"consul": before.consul != after.consul, "vault": before.vault != after.vault,
			} {
				if differs {
					restarted = append(restarted, name)
				}
			}
			slices.Sort(restarted)
			if strings.Join(restarted, " ") != c.want {
				t.Errorf("a change of %s restarted %q, want %q", c.name, restarted, c.want)
			}
			if before.consul != after.consul { // the node is read from the start
				time.Sleep(time.Second)
			}
			if status := r.daemon.Status(); status.Troubled() {
				t.Errorf("after a change of %s the status is %+v", c.name, status)
			}
			time.Sleep(time.Second)
		}
		if r.vault.Mints() != 2 {
			t.Errorf("%d tokens were minted for two names", r.vault.Mints())
		}
	})
}

func TestARotationOutlivesTheRestartOfItsKeeper(t *testing.T) {
	for _, delay := range []int{0, 5, 20, 50, 90, 200} {
		withRig(t, fromVault, func(r *rig) {
			for i := range 10 {
				r.register("lease-1", fmt.Sprint("web-", i))
			}
			var reloading sync.WaitGroup
			reloading.Go(func() {
				time.Sleep(time.Duration(delay) * time.Millisecond)
				r.writeSettings(fromVault + `overlap = "2m"`)
				r.hangups <- syscall.SIGHUP
			})
			defer reloading.Wait()
			rotation := r.rotate(control.RotateOptions{RevokeNow: true})
			if left, revoked := r.vault.Revocation("lease-1"); !revoked || len(left) > 0 || rotation.Entries != 10 {
				t.Errorf("with a reload after %d ms: %+v; revoked: %t, under %v", delay, rotation, revoked, left)
			}
		})
	}
}

func TestABadReloadKeepsTheOldSettingsUntilAGoodOne(t *testing.T) {
	withRig(t, fromVault, func(r *rig) {
		r.strand("web")
		for _, bad := range []string{"nonsense = 1", "log_json = true"} {
			r.reload(adoptAll + "\n" + bad)
			time.Sleep(5 * time.Second)
			r.wantProblem(problem.Config)
			r.wantOn("web", "dead")
		}
		r.reload(adoptAll)
		time.Sleep(5 * time.Second)
		r.wantWell()
		r.wantOn("web", "lease-1")
	})
}

func TestAReloadStartsAndEndsADryRun(t *testing.T) {
	const settings = adoptAll + "\ntoken_sink = \"DIR/sink\"\n"
	withRig(t, settings, func(r *rig) {
		r.reload(settings + "dry_run = true")
		r.strand("web")
		r.writeFile("sink", "changed")
		time.Sleep(10 * time.Second)
		r.wantOn("web", "dead")
		_, err := r.daemon.Rotate(r.within(time.Second), control.RotateOptions{})
		r.wantError(err, "-dry-run")
		if got := r.readFile("sink"); got != "changed" {
			t.Errorf("the dry run wrote %q to the sink", got)
		}

		r.reload(settings)
		time.Sleep(10 * time.Second)
		r.wantOn("web", "lease-1")
		r.wantWell()
		if got := r.readFile("sink"); got != "lease-1" {
			t.Errorf("the sink has %q", got)
		}
	})
}

func TestAfterAReloadToAnotherAgentTheOldReadingDoesNotCount(t *testing.T) {
	withRig(t, fromVault, func(r *rig) {
		r.reload(fromVault + `consul_addr = "hangs.test:8500"`)
		time.Sleep(4 * time.Second) // the reload first asks that agent its name
		if status := r.daemon.Status(); status.Ready {
			t.Errorf("the status is %+v", status)
		}
		r.reload(fromVault)
		time.Sleep(2 * time.Second)
		r.wantWell()
	})
}

func TestAReloadToAnotherNodesAgentIsRefused(t *testing.T) {
	withRig(t, fromVault, func(r *rig) {
		r.reload(fromVault + `consul_addr = "other.test:8500"`)
		time.Sleep(2 * time.Second)
		r.wantProblem(problem.Config)
		if status := r.daemon.Status(); status.Node != cluster.StandInNode || !status.Ready {
			t.Errorf("the status is %+v", status)
		}
	})
}

func TestAnotherNodesAgentThatAnswersOnlyAfterTheReloadGetsNoStep(t *testing.T) {
	withRig(t, fromVault, func(r *rig) {
		r.register(r.current(), "web")
		r.agentDown.Store(true)
		r.reload(fromVault + `consul_addr = "other.test:8500"`)
		time.Sleep(5 * time.Second)
		r.agentDown.Store(false)
		time.Sleep(time.Minute)
		r.wantProblem(problem.Config)
		if owner := r.daemon.store.Node(); !strings.HasPrefix(owner, cluster.StandInNode+"@") {
			t.Errorf("the leases are now those of %q", owner)
		}

		r.reload(fromVault)
		time.Sleep(5 * time.Second)
		r.wantWell()
		r.wantOn("web", "lease-1")
		r.wantRevoked("lease-1", false)
	})
}

func TestANameChangesItsKindAndBack(t *testing.T) {
	block := func(role string) string {
		return fmt.Sprintf("token \"cleanup\" {\n%s}\ntoken \"a\" {\nvault_creds = %q\nadopt_services = [\"web\"]\n}",
			fromVault, "consul/creds/"+role)
	}
	withRig(t, block("a"), func(r *rig) {
		r.strand("web")
		time.Sleep(5 * time.Second)
		for i, role := range []string{"svc-{service}", "a"} {
			old := r.Entries()["service/web"].Token
			r.reload(block(role))
			time.Sleep(2 * time.Minute)
			r.wantOn("web", old) // as with a name that has been removed
			r.wantRevoked(old, false)
			r.wantProblem(problem.TokenRetiring)

			r.mustEvict(old, "a", control.Topics()...)
			r.wantOn("web", fmt.Sprint("lease-", i+3))
			r.wantRevoked(old, true)
			r.wantWell()
		}
	})
}

func TestALeaseLivesUntilItsSlotHasAnotherToken(t *testing.T) {
	const slot, cleanup = `agent_slots = ["agent"]`, "overlap = \"0s\"\ntoken \"cleanup\" {\n" + fromVault + "}\n"
	withRig(t, cleanup+twoNames(slot), func(r *rig) {
		first := r.Slot("agent")
		r.reload(cleanup + "token \"a\" {\n" + fromVault + "}")
		time.Sleep(2 * time.Minute)
		r.wantRevoked(first, false)
		r.wantProblem(problem.AgentSlot)

		r.reload(cleanup + "token \"a\" {\n" + fromVault + slot + "\n}")
		time.Sleep(10 * time.Second)
		r.wantRevoked(first, true)
		r.wantWell()
		if want := r.daemon.keepers.Now().StateOf("a").Current.Reveal(); r.Slot("agent") != want || first == want {
			t.Errorf("the slot had %q and has %q, want %q", first, r.Slot("agent"), want)
		}
	})
}

func TestAReloadAddsASinkThatIsThenKept(t *testing.T) {
	withRig(t, fromVault, func(r *rig) {
		r.reload(fromVault + `token_sink = "DIR/sink"`)
		time.Sleep(5 * time.Second)
		r.writeFile("sink", "changed by someone")
		time.Sleep(5 * time.Second)
		if got := r.readFile("sink"); got != "lease-1" {
			t.Errorf("the sink has %q", got)
		}
	})
}
