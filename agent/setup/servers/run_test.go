package servers

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"regkeep/agent/setup"
	"regkeep/agent/setup/model"
)

func TestTTLsThatAreNotGivenStayAndSpread(t *testing.T) {
	t.Parallel()
	for _, settings := range []string{withSharedRole, withOwnRoles} {
		s := newSite(t, settings)
		want := func(run Setup, node string, ttl, maxTTL time.Duration) {
			t.Helper()
			m, err := s.of(run, node).Model(t.Context())
			if err != nil {
				t.Fatal(err)
			}
			for _, role := range m.VaultRoles {
				if role.TTL != ttl || role.MaxTTL != maxTTL || m.LoginRoles[0].Period < ttl {
					t.Errorf("%s has %s and %s, and its login %s; want %s and %s",
						role.Name, role.TTL, role.MaxTTL, m.LoginRoles[0].Period, ttl, maxTTL)
				}
			}
		}
		want(Setup{}, "a", model.DefaultTTL, model.DefaultMaxTTL)
		s.run(Setup{Apply: true, Options: model.Options{TTL: 8 * time.Hour, MaxTTL: 72 * time.Hour}}, "a")
		s.stored["consul/roles/cleanup-0"] = `{"consul_policies": ["by-hand"], "ttl": 60, "max_ttl": 60}`
		s.stored["consul/roles/another-fleet"] = `{"consul_policies": ["` + ownPolicy + `"], "ttl": 60, "max_ttl": 60}`
		want(Setup{}, "b", 8*time.Hour, 72*time.Hour)
		want(Setup{Options: model.Options{TTL: 2 * time.Hour}}, "a", 2*time.Hour, 72*time.Hour)
		want(Setup{Options: model.Options{MaxTTL: 9 * time.Hour}}, "a", 8*time.Hour, 9*time.Hour)

		s.run(Setup{Apply: true}, "b")
		s.stored["consul/roles/cleanup-b"] = strings.Replace(s.stored["consul/roles/cleanup-b"], "28800", "600", 1)
		if plan := s.run(Setup{}, "a", "b"); !plan.Settled() {
			t.Errorf("without the flags, it plans %+v", plan.Changes)
		}
		_, err := s.of(Setup{Options: model.Options{TTL: 73 * time.Hour}}, "a").Run(t.Context())
		if err == nil || !strings.Contains(err.Error(), "-max-ttl") {
			t.Errorf("with a -ttl above the roles' max_ttl: %v", err)
		}
	}
}

func TestAConsulLoginKeepsItsTTL(t *testing.T) {
	t.Parallel()
	s := newSite(t, `consul_login_method = "nodes"`+"\n"+`consul_bearer_token_file = "/run/jwt"`)
	s.stored["acl/auth-methods"] = `[{"Name": "nodes"}]`
	s.stored["acl/auth-method/nodes"] =
		`{"Name": "nodes", "Type": "jwt", "Description": "Made by regkeep setup.", "MaxTokenTTL": "8h0m0s"}`
	for given, want := range map[time.Duration]time.Duration{0: 8 * time.Hour, time.Hour: time.Hour} {
		m, err := s.of(Setup{Options: model.Options{TTL: given}}, "a").Model(t.Context())
		if err != nil || m.ConsulMethods[0].MaxTokenTTL != want {
			t.Errorf("with -ttl %s: got %+v and %v", given, m, err)
		}
	}
}

func TestAnEngineWhoseTokenIsGoneGetsAnother(t *testing.T) {
	t.Parallel()
	s := newSite(t, withSharedRole)
	s.run(Setup{Apply: true}, "a")
	delete(s.stored, "acl/token/"+s.under("acl/token")[0])
	wantPlan(t, s.run(Setup{}, "a"), "create consul-token vault/consul", "update vault-engine-config")

	s.refuses = "consul/config/access" // the run ends between the token and the configuration
	if _, err := s.of(Setup{Apply: true}, "a").Run(t.Context()); err == nil {
		t.Error("a refused write is no error")
	}
	s.refuses = ""
	s.run(Setup{Apply: true}, "a")
	writes := s.writes
	if plan := s.run(Setup{Apply: true}, "a"); len(plan.Changes) > 0 || s.writes != writes || s.leases != 0 {
		t.Errorf("all is well, but there are %d writes and %d leases: %+v", s.writes-writes, s.leases, plan.Changes)
	}
	if status, _ := s.mint(); status != 200 || len(s.under("acl/token")) != 1 {
		t.Errorf("the engine answers %d, and Consul has the tokens %q", status, s.under("acl/token"))
	}
}

func TestAnEngineKeepsTheTokenThatTerraformMade(t *testing.T) {
	t.Parallel()
	s := newSite(t, withSharedRole)
	s.run(Setup{Apply: true}, "a")
	m, err := s.of(Setup{}, "a").Model(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	s.put("acl/token/"+s.under("acl/token")[0], string(wantedToken(m.Engines[0].Token).body))
	if plan := s.run(Setup{}, "a"); !plan.Settled() {
		t.Errorf("it plans %+v", plan.Changes)
	}
}

func TestAnEngineFailsEachRunUntilItHasMadeAToken(t *testing.T) {
	t.Parallel()
	s := newSite(t, withSharedRole)
	const wrong, right = "http://wrong.test:8500", "http://consul.test:8500"
	for i, address := range []string{wrong, wrong, "", right, wrong, "", right} {
		_, err := s.of(Setup{Apply: true, Options: model.Options{EngineAddr: address}}, "a").Run(t.Context())
		text := fmt.Sprint(err)
		isExplained := strings.Contains(text, "connection refused") && strings.Contains(text, "-engine-consul-addr")
		if (address == right && err != nil) || (address != right && !isExplained) {
			t.Errorf("run %d, with %q: %v", i, address, err)
		}
	}
}

func TestAFolderWrittenWithoutItsSecretIDIsNotSettled(t *testing.T) {
	t.Parallel()
	s, run := newSite(t, withSharedRole), Setup{Apply: true, Out: t.TempDir()}
	s.run(run, "a")
	if err := os.RemoveAll(filepath.Join(run.Out, "a")); err != nil {
		t.Fatal(err)
	}
	wantPlan(t, s.run(run, "a"), "create folder", "leave secret-id a", "keeps", "-new-secret-id")
	if plan := s.run(run, "a"); !plan.Settled() {
		t.Errorf("a run that writes no folder plans %+v", plan.Changes)
	}
	s.settings += "\n# changed"
	wantPlan(t, s.run(run, "a"), "update folder", "leave secret-id a")
}

func TestAnUpdateShowsWhichRightsComeAndGo(t *testing.T) {
	t.Parallel()
	const team = "\ntoken %q {\nvault_creds = \"consul/creds/%[1]s\"\nservices = [%s]\npolicies = [%s]\n}"
	s := newSite(t, withSharedRole+fmt.Sprintf(team, "web", `"web", "old"`, `"kv"`))
	s.put("acl/policy", `{"Name": "kv"}`)
	s.put("acl/policy", `{"Name": "admin"}`)
	s.run(Setup{Apply: true}, "a")
	s.settings = withSharedRole + fmt.Sprintf(team, "web", `"web", "api"`, `"admin"`) +
		fmt.Sprintf(team, "db", `"db"`, "")
	wantPlan(t, s.run(Setup{}, "a"), `Rules gains service "api" write`, `loses service "old" write`,
		`consul_policies gains "admin" and loses "kv"`, `policy gains path "consul/creds/db" read`)
}

func TestRemovalSaysWhatItDoesNotTake(t *testing.T) {
	t.Parallel()
	s, out := newSite(t, withSharedRole), t.TempDir()
	s.run(Setup{Apply: true, Out: out}, "a")
	if err := os.WriteFile(filepath.Join(out, "a", "notes.txt"), nil, 0o600); err != nil {
		t.Fatal(err)
	}
	s.stored["consul/roles/cleanup-b"] = `{"consul_policies": ["by-hand"]}`
	plan := s.run(Setup{Apply: true, Force: true, Out: out, Options: model.Options{Removing: true}}, "a", "b")
	wantPlan(t, plan, "leave vault-role consul/roles/cleanup-b setup did not make it", "knows no node b:",
		"update folder", "stays for notes.txt")
	if s.stored["consul/roles/cleanup-b"] == "" {
		t.Error("someone else's role was deleted")
	}
}

func TestAnotherVaultAddressInTheSettingsIsNoted(t *testing.T) {
	t.Parallel()
	for address, want := range map[string]bool{"http://other.test:8200": true, "http://vault.test:8200/": false} {
		plan := newSite(t, fmt.Sprintf("vault_addr = %q", address)+withSharedRole).run(Setup{}, "a")
		if isNoted := strings.Contains(strings.Join(plan.Notes, " "), "VAULT_ADDR"); isNoted != want {
			t.Errorf("%s: the notes are %q", address, plan.Notes)
		}
	}
}

func TestOneMoreNoteIsShownAndNotCounted(t *testing.T) {
	t.Parallel()
	for sentences, last := range map[string]string{"a b c d e f": "f", "a b c d e f g": "2 more objects stay."} {
		r := new(run)
		r.noteSome(strings.Fields(sentences))
		wantPlan(t, setup.Plan{Notes: r.notes[5:]}, last)
	}
}

func TestAnEngineIsNotPointedByDefaultAtAnAgentThatNeedsIt(t *testing.T) {
	t.Parallel()
	const slot = "\ntoken \"agent\" {\nvault_creds = \"consul/creds/agent-{node}\"\nagent_slots = [\"agent\"]\n}"
	const client = `"NodeName": "a",`
	for name, c := range map[string]struct {
		agent, settings, flag string
		isRefused             bool
	}{
		"a node of this run": {client, slot, "", true},
		"by choice":          {client, slot, "http://consul.test:8500", false},
		"without a slot":     {client, "", "", false},
		"another client":     {`"NodeName": "b",`, slot, "", false},
		"a server":           {client + `"Server": true,`, slot, "", false},
	} {
		s := newSite(t, withSharedRole+c.settings)
		s.agent = c.agent
		_, err := s.of(Setup{Apply: true, Options: model.Options{EngineAddr: c.flag}}, "a").Run(t.Context())
		isRefused := strings.Contains(fmt.Sprint(err), "-engine-consul-addr") && s.writes == 0
		if isRefused != c.isRefused || (err != nil) != c.isRefused {
			t.Errorf("%s: got %v after %d writes", name, err, s.writes)
		}
		if err == nil {
			s.agent = client
			s.run(Setup{Apply: true}, "a") // the engine has its address by now
		}
	}
}
