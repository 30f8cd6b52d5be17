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
	"regkeep/registry/consul"
	"regkeep/tokens"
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
	for delay := range 40 {
		withRig(t, fromVault, func(r *rig) {
			for i := range 10 {
				r.register("lease-1", fmt.Sprint("web-", i))
			}
			var reloading sync.WaitGroup
			reloading.Go(func() {
				time.Sleep(time.Duration(delay) * 5 * time.Millisecond)
				r.writeSettings(fromVault + `overlap = "2m"`)
				r.hangups <- syscall.SIGHUP
			})
			defer reloading.Wait()
			rotation := r.rotate(control.RotateOptions{RevokeNow: true})
			if left, revoked := r.vault.Revocation("lease-1"); !revoked || len(left) > 0 || rotation.Entries != 10 {
				t.Errorf("with a reload after %d ms: %+v; revoked: %t, under %v", delay*5, rotation, revoked, left)
			}
		})
	}
}
