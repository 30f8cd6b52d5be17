package node

import (
	"context"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"regkeep/agent/setup"
)

func (r *rig) wantFiles(want map[string]string) {
	r.t.Helper()
	if diff := cmp.Diff(want, r.snapshot()); diff != "" {
		r.t.Errorf("the files differ (-want +got):\n%s", diff)
	}
}

// wantChanges compares each change's action and name.
func (r *rig) wantChanges(plan setup.Plan, want ...string) {
	r.t.Helper()
	var got []string
	for _, change := range plan.Changes {
		got = append(got, fmt.Sprint(change.Action, " ", change.Name))
	}
	if diff := cmp.Diff(want, got); diff != "" {
		r.t.Errorf("the changes differ (-want +got):\n%s", diff)
	}
}

func (r *rig) wantShown(plan setup.Plan, texts ...string) {
	r.t.Helper()
	for _, text := range texts {
		if !strings.Contains(fmt.Sprint(plan), text) {
			r.t.Errorf("%q is not in %v", text, plan)
		}
	}
}

func (r *rig) wantAccess(name string, want access) {
	r.t.Helper()
	info, err := os.Stat(r.path(name))
	r.must(err)
	if got := accessOf(info); got != want {
		r.t.Errorf("%s has %v, want %v", name, got, want)
	}
}

func TestTheWayThereAndBack(t *testing.T) {
	r := newRig(t)
	before := r.snapshot()
	planned := r.run("from force restart")
	r.wantFiles(before)
	if planned.Changed() || planned.Settled() || len(r.calls) > 0 {
		t.Errorf("without -apply: %v, and systemctl got %q", planned, r.calls)
	}

	made := r.run(everything)
	if !made.Settled() || len(made.Changes) != len(planned.Changes) {
		t.Errorf("planned %v, and made %v", planned, made)
	}
	wantCalls := []string{
		"daemon-reload", "start regkeep.socket", "restart regkeep.service",
		"daemon-reload", "restart consul.service", "restart nomad.service",
	}
	if !slices.Equal(r.calls, wantCalls) {
		t.Errorf("systemctl got %q", r.calls)
	}
	r.wantShown(made, "consul acl token delete -id accessor-")
	if running := r.running[consulUnit] + r.running[nomadUnit]; strings.Contains(running, "SECRET") {
		t.Errorf("a static token is left in:\n%s", running)
	}
	key := strings.TrimSpace(r.read(keyFile))
	if got := r.read(nomadsPart); got != fmt.Sprintf(fragment, "unix:///run/regkeep-gateway.sock", key,
		"10.0.0.1:8502") {
		t.Errorf("Nomad got:\n%s", got)
	}
	uid, gid := consulsIDs()
	for _, name := range []string{keyFile, "/etc/regkeep/role-id", "/etc/regkeep/secret-id"} {
		r.wantAccess(name, access{uid, gid, 0o600})
	}
	r.wantAccess(nomadsPart, rootsOwn(0o600))
	r.wantAccess(recordFile, rootsOwn(0o600))

	after, record := r.snapshot(), r.read(recordFile)
	r.wantChanges(r.run(everything))
	r.wantChanges(r.run("apply"))
	r.wantFiles(after)
	if len(r.calls) != len(wantCalls) || r.read(recordFile) != record {
		t.Errorf("a second run did something: %q", r.calls)
	}

	r.run("remove restart")
	r.wantFiles(after)
	if back := r.run("remove apply restart"); !back.Settled() || r.units[serviceUnit].runs() ||
		r.units[socketUnit].runs() {
		t.Errorf("the way back is not finished: %v", back)
	}
	r.wantFiles(before)
	r.wantInService()
	r.wantChanges(r.run("remove apply restart"))
}

// killedAfter is a context that ends once it has been asked so many times, which is before each operation.
type killedAfter struct {
	context.Context
	left *int
}

func (k killedAfter) Err() error {
	*k.left--
	if *k.left < 0 {
		return context.Canceled
	}
	return nil
}

func TestARunThatIsKilledIsFinishedByTheNext(t *testing.T) {
	const back = "remove apply restart"
	for name, c := range map[string]struct {
		first, killed, next string
		isImage             bool
		every               int // it is killed at every so many operations
	}{
		"there":                  {"", everything, everything, false, 1},
		"back":                   {everything, back, back, false, 1},
		"there, and then back":   {"", everything, back, false, 5},
		"back, and then there":   {everything, back, everything, false, 5},
		"there, in an image":     {"", everything, everything, true, 5},
		"back, out of the image": {everything, back, back, true, 5},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			prepare := func() *rig {
				r := newRigIn(t)
				r.isImage = c.isImage
				if c.first != "" {
					r.run(c.first)
				}
				return r
			}
			whole := prepare()
			whole.run(c.killed)
			whole.run(c.next)
			files := whole.snapshot()
			for n, killed := 0, true; killed && !t.Failed(); n += c.every {
				r := prepare()
				_, err := r.try(killedAfter{t.Context(), new(n)}, c.killed)
				killed = err != nil
				if !c.isImage {
					r.wantInService()
				}
				if plan := r.run(c.next); !plan.Settled() {
					t.Errorf("after operation %d, the next run left %v", n, plan)
				}
				r.wantFiles(files)
				r.wantChanges(r.run(c.next))
				if !c.isImage && !maps.Equal(r.loaded, r.dropIns()) {
					t.Errorf("after operation %d, systemd has loaded %v", n, r.loaded)
				}
				for _, unit := range []string{consulUnit, nomadUnit, serviceUnit} {
					isOn := func(r *rig) string {
						return fmt.Sprint(r.units[unit].Active, strings.Contains(r.running[unit], "SECRET"),
							strings.Contains(r.running[unit], "lease-"), strings.Contains(r.running[unit], "regkeep"))
					}
					if isOn(r) != isOn(whole) {
						t.Errorf("after operation %d, %s runs on:\n%s", n, unit, r.running[unit])
					}
				}
			}
		})
	}
}

func TestAChangedSettingGivesOnlyItsOwnChanges(t *testing.T) {
	r := newRig(t)
	r.run(everything)
	restart := []string{"restart regkeep.service", "wait regkeep.service"}

	r.give(fromSettings, fleetSettings+`overlap = "2m"`)
	r.wantChanges(r.run("from apply"), append([]string{"update " + settingsFile}, restart...)...)

	r.give(fromSettings, fleetSettings+`config_dir = "config.d"`)
	r.give("config.d/payments.hcl", teamBlock)
	r.wantChanges(r.run("from apply"), append([]string{
		"update " + settingsFile, "create /etc/regkeep/config.d", "create /etc/regkeep/config.d/payments.hcl",
		"create payments", "create /srv", "create /srv/tokens", "update " + sinksDropIn, "reload systemd",
	}, restart...)...)
	uid, gid := consulsIDs()
	r.wantAccess("/srv/tokens", access{uid, gid, 0o755})

	r.must(os.Remove(r.from + "/config.d/payments.hcl"))
	r.wantChanges(r.run("from apply"), append([]string{
		"delete /etc/regkeep/config.d/payments.hcl", "update " + sinksDropIn, "reload systemd",
	}, restart...)...)

	r.give("secret-id", "SECRET-next")
	r.wantChanges(r.run("from apply"), "update /etc/regkeep/secret-id", "wait regkeep.service")

	r.write(keyFile, r.read(keyFile)+"the-next-key-of-the-gateway\n")
	r.wantChanges(r.run("apply restart"), "update "+nomadsPart, "restart nomad.service")

	r.write(settingsFile, strings.Replace(r.read(settingsFile), "regkeep-gateway.sock", "other.sock", 1))
	r.wantRefused("apply", "give -restart")
	r.wantChanges(r.run("apply restart"), "update /etc/systemd/system/regkeep.socket", "reload systemd",
		"restart regkeep.socket", restart[0], restart[1], "update "+nomadsPart, "restart nomad.service")
}

func TestWhatSetupDidNotMakeIsLeftUnlessForced(t *testing.T) {
	r := newRig(t)
	own := fleetSettings + "# The node's own.\n"
	r.write(settingsFile, own)
	r.write(consulDropIn, "[Service]\n")
	before := r.snapshot()

	plan := r.run("from apply restart")
	r.wantShown(plan, "leave settings "+settingsFile, "leave unit-file "+consulDropIn,
		"leave static-token "+consulFile+" (acl.tokens.agent)", "leave static-token "+nomadFile+" (consul.token)")
	for _, name := range []string{settingsFile, consulDropIn, consulFile, nomadFile} {
		if r.snapshot()[name] != before[name] {
			t.Errorf("%s was changed", name)
		}
	}
	if again := r.run("from apply restart"); again.Changed() || again.Settled() {
		t.Errorf("a second run: %v", again)
	}

	if forced := r.run(everything); !forced.Settled() || r.read(settingsFile) != fleetSettings {
		t.Errorf("with -force: %v", forced)
	}
	r.run("remove apply restart")
	r.wantFiles(before)
}

func TestConsulAndNomadAreLeftAloneUntilRegkeepHasLivingTokens(t *testing.T) {
	for message, fault := range map[string]func(*rig) *bool{
		"Vault is sealed":          func(r *rig) *bool { return &r.vaultIsSealed },
		"not confirmed by Consul":  func(r *rig) *bool { return &r.unconfirmed },
		"gateway does not serve N": func(r *rig) *bool { return &r.gatewayFails },
	} {
		t.Run(message, func(t *testing.T) {
			r := newRig(t)
			wantUntouched := func(switches string) {
				t.Helper()
				*fault(r) = true
				before, calls := r.read(consulFile)+r.read(nomadFile)+r.read(nomadsPart), len(r.calls)
				if _, err := r.try(t.Context(), switches); err == nil || !strings.Contains(err.Error(), message) {
					t.Errorf("got %v", err)
				}
				restarted := slices.Contains(r.calls[calls:], "restart "+consulUnit) ||
					slices.Contains(r.calls[calls:], "restart "+nomadUnit)
				if r.read(consulFile)+r.read(nomadFile)+r.read(nomadsPart) != before || restarted {
					t.Errorf("Consul or Nomad was changed, with %q", r.calls[calls:])
				}
				*fault(r) = false
			}
			wantUntouched(everything)
			wantUntouched(everything)
			r.run("from apply")
			wantUntouched(everything)
			r.run("from apply force")
			wantUntouched(everything)
		})
	}
}

func TestWithoutRestartTheOrderIsShownAndAnyRestartCounts(t *testing.T) {
	r := newRig(t)
	before := r.snapshot()
	restartByHand := func(switches string) {
		t.Helper()
		plan := r.run(switches)
		r.wantShown(plan, "systemctl restart consul.service; systemctl restart nomad.service")
		if plan.Settled() || slices.Contains(r.calls, "restart "+consulUnit) || !r.units[serviceUnit].isUp() {
			t.Errorf("%v, with %q", plan, r.calls)
		}
		r.wantInService()
		r.must(r.Systemctl(t.Context(), "try-restart", consulUnit))
		r.wantChanges(r.run(switches), "restart nomad.service")
		r.must(r.Systemctl(t.Context(), "try-restart", nomadUnit))
	}
	restartByHand("from apply force")
	r.wantChanges(r.run("from apply force"))
	restartByHand("remove apply")
	r.run("remove apply")
	r.wantFiles(before)
	r.wantInService()
}

func TestAnImageGetsEverythingAndALeadBack(t *testing.T) {
	r := newRig(t)
	r.isImage = true
	r.write("/etc/consul.d/name.json", `{"node_name": "client-1"}`)
	r.give(fromSettings, fleetSettings+strings.Replace(teamBlock, "/srv/", "/run/", 1))
	before := r.snapshot()
	r.run("from apply force")
	for name, want := range map[string]string{
		settingsFile: `node_name = "client-1"`, groupFile: "payments:x:998:\n", tmpfiles: `d "/run/tokens" 0755`,
		consulDropIn: "systemd-consul", nomadsPart: "regkeep-gateway",
	} {
		if !strings.Contains(r.read(name), want) {
			t.Errorf("%s lacks %q", name, want)
		}
	}
	if link, _ := os.Readlink(r.path(wantsLink(serviceUnit))); link != "/usr/lib/systemd/system/regkeep.service" {
		t.Errorf("regkeep is enabled by a link to %q", link)
	}
	r.wantChanges(r.run("from apply force"))
	r.run("remove apply")
	before[groupFile] += "payments:x:998:\n"
	r.wantFiles(before)
}

func TestASecondRunIsKeptOutWhileOneIsAtWork(t *testing.T) {
	r := newRig(t)
	first := &planner{tree: newTree(r.root), record: &record{}}
	unlock, err := first.lock()
	r.must(err)
	defer unlock()
	r.wantRefused(everything, "another regkeep setup node")
}
