package servers

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"regkeep/agent/setup"
	"regkeep/agent/setup/model"
	"regkeep/tokens/secret"
)

const ownPolicy = model.NamePrefix + "-web-0123abcd"

func roleWith(node string, ttl int64, policies ...string) *object {
	o := vaultRoleBody{Policies: policies, TTL: ttl}.object("consul/roles/web")
	o.node = node
	return o
}

func runWith(found, wanted *object, s Setup) *run {
	return &run{Setup: s, found: objects{found.ref: found}, wanted: objects{wanted.ref: wanted}}
}

func TestOnlySetupsOwnIsChanged(t *testing.T) {
	t.Parallel()
	wanted := roleWith("a", 60, ownPolicy, "extra")
	for name, c := range map[string]struct {
		found          *object
		force          bool
		update, remove setup.Action
	}{
		"the same in another order": {roleWith("a", 60, "extra", ownPolicy), false, "", setup.Delete},
		"setup's own":               {roleWith("a", 30, ownPolicy), false, setup.Update, setup.Delete},
		"made by hand":              {roleWith("", 60, "admin"), false, setup.Leave, setup.Leave},
		"made by hand, with -force": {roleWith("", 60, "admin"), true, setup.Update, setup.Leave},
		"another node's":            {roleWith("b", 60, ownPolicy), false, setup.Leave, ""},
		"another's, with -force":    {roleWith("b", 60, ownPolicy), true, setup.Update, ""},
	} {
		r := runWith(c.found, wanted, Setup{Force: c.force})
		var update, remove setup.Action
		if s := r.stepTowards(wanted); s != nil {
			update = s.Action
		}
		if leaving, left := r.leaving(); len(leaving) > 0 {
			remove = setup.Delete
		} else if len(left) > 0 {
			remove = left[0].Action
		}
		if update != c.update || remove != c.remove {
			t.Errorf("%s: got %q and %q, want %q and %q", name, update, remove, c.update, c.remove)
		}
	}
}

func TestATakenNameStopsEveryWrite(t *testing.T) {
	t.Parallel()
	wanted := roleWith("a", 60, ownPolicy)
	r := runWith(roleWith("", 60, "admin"), wanted, Setup{})
	other := &step{do: func(context.Context) error { return errors.New("it was written") }}
	shown, err := r.apply(t.Context(), []*step{other, r.stepTowards(wanted)})
	if err != nil || len(shown) != 1 || !strings.Contains(shown[0].Detail, "-force") {
		t.Errorf("got %d steps and %v", len(shown), err)
	}
}

func TestASharedLoginGoesOnlyOnRequest(t *testing.T) {
	t.Parallel()
	login := func() *object { return loginBody{Policies: []string{ownPolicy}}.object("auth/jwt/role/fleet") }
	for _, asked := range []bool{false, true} {
		leaving, _ := runWith(login(), login(), Setup{Force: true, RemoveShared: asked}).leaving()
		if leaves := len(leaving) == 1; leaves != asked {
			t.Errorf("with -shared=%t, %d objects leave", asked, len(leaving))
		}
	}
}

func TestADroppedRoleStaysInThePolicyWhileItHasLeases(t *testing.T) {
	t.Parallel()
	policyFor := func(paths ...string) *object {
		return vaultPolicyBody{model.VaultPolicyRules("a", paths)}.object(ownPolicy)
	}
	for alive, want := range []int{1, 2} {
		found, dropped := policyFor("consul/creds/kept", "consul/creds/web"), roleWith("a", 60, ownPolicy)
		dropped.alive = alive
		r := runWith(found, policyFor("consul/creds/kept"), Setup{})
		r.model = &model.Model{VaultPolicies: []model.VaultPolicy{{Node: "a", Name: ownPolicy}}}
		r.keepLeasedRoles(objects{dropped.ref: dropped})
		if uses := r.wanted[found.ref].uses; len(uses) != want {
			t.Errorf("with %d leases, the policy allows %v", alive, uses)
		}
	}
}

func TestAnyonesPolicyIsSeenToUseARole(t *testing.T) {
	t.Parallel()
	for _, rules := range []string{
		`path "team/consul/creds/web" { capabilities = ["read"] }`,
		`{"path": {"kv/*": {}, "team/consul/creds/web": {"capabilities": ["read"]}}}`,
	} {
		uses := vaultPolicyBody{rules}.object("x").uses
		if !slices.Equal(uses, refsTo(vaultRole, "team/consul/roles/web")) {
			t.Errorf("%s uses %v", rules, uses)
		}
	}
}

func TestNoSecretIsInAPlanOrAnError(t *testing.T) {
	t.Parallel()
	method := model.ConsulMethod{Name: "pods", Type: model.Kubernetes}
	differs := differences(wantedMethod(method, secret.New("old")), wantedMethod(method, secret.New("new")))
	if differs != "" {
		t.Errorf("the reviewer's JWT is compared: %s", differs)
	}
	vault := api{title: "Vault", token: secret.New("s3cret-token")}
	err := vault.explain(request{hide: secret.New("s3cret-id")}, 400, []byte("s3cret-token, s3cret-id"))
	if strings.Contains(err.Error(), "s3cret") {
		t.Errorf("got %v", err)
	}
}

func TestRequestsAreBoundedAndStopAtAnError(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		var begun atomic.Int64
		refused, answer, outcome := errors.New("refused"), make(chan struct{}), make(chan error)
		go func() {
			outcome <- each(t.Context(), &counter{}, make([]int, 10*Concurrency), func(int) error {
				begun.Add(1)
				<-answer
				return refused
			})
		}()
		synctest.Wait()
		close(answer)
		if err := <-outcome; !errors.Is(err, refused) || begun.Load() != Concurrency {
			t.Errorf("%d were begun, and the outcome is %v", begun.Load(), err)
		}
	})
}

func TestSecretsGoOnlyToAFolderOfSetupsOwn(t *testing.T) {
	t.Parallel()
	out := t.TempDir()
	err := errors.Join(
		os.Symlink(t.TempDir(), filepath.Join(out, "link")),
		os.Mkdir(filepath.Join(out, "notes"), 0o700), os.WriteFile(filepath.Join(out, "notes", "my.token"), nil, 0o600),
	)
	if err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]string{"link": "not a directory", "notes": "files that setup did not write"} {
		err := new(run).examine(t.Context(), &folder{path: filepath.Join(out, name)})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v", name, err)
		}
	}

	release, err := lockOut(out)
	if err != nil {
		t.Fatal(err)
	}
	defer release()
	if _, err := lockOut(out); err == nil {
		t.Error("two runs can write to one directory")
	}
}

func TestReadNodes(t *testing.T) {
	t.Parallel()
	for text, want := range map[string]string{
		"\ufeffa\r\n# all\r\n\r\n  b.example # two\r\n": "a b.example",
		"\xff\xfea\x00\r\x00\n\x00b\x00":                "a b",
		"a\nb c\n":                                      "nodes:2: ",
		"a\n../b\n":                                     "nodes:2: ",
		"# none\n":                                      "names no node",
	} {
		path := filepath.Join(t.TempDir(), "nodes")
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		nodes, err := ReadNodes(path)
		if strings.Join(nodes, " ") != want && (err == nil || !strings.Contains(err.Error(), want)) {
			t.Errorf("%q: got %q and %v, want %q", text, nodes, err, want)
		}
	}
}

func TestAPolicyStaysIfItsUseInVaultIsUnknown(t *testing.T) {
	t.Parallel()
	policy := &object{ref: ref{consulPolicy, ownPolicy}, node: "a", ours: true}
	r := &run{found: objects{policy.ref: policy}}
	r.Nodes = []string{"a"}
	if len(r.dropped(nil)) != 0 {
		t.Error("it goes although Vault was not asked")
	}
	r.vault = &api{}
	if len(r.dropped(nil)) != 1 {
		t.Error("it stays although Vault was asked")
	}
}
