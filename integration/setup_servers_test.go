package integration

import (
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

var bothNodes = []string{"-node", "client-1", "-node", "client-2", "-out", "creds"}

func andBothNodes(flags ...string) []string { return slices.Concat(bothNodes, flags) }

func TestSetupServersFromNothingAndBack(t *testing.T) {
	t.Parallel()
	s := newServersSite(t)
	s.refusesBeforeWriting()
	empty := s.inventory()

	var planned serversPlan
	s.writesNothing(func() { planned = s.run(3, bothNodes...) })
	if _, err := os.Stat(s.Path("creds")); err == nil || planned.Changed {
		t.Errorf("a plan has changed something: %s", planned.Result)
	}
	nodes := s.WriteFile("nodes.txt", "\ufeff# the fleet\r\nclient-1  # rack 1\r\n\r\n client-2\r\nclient-1")
	if applied := s.run(0, "-nodes-from", nodes, "-out", "creds", "-apply"); !applied.Changed ||
		!slices.Equal(applied.Changes, planned.Changes) {
		t.Errorf("planned %+v, and applied %+v", planned.Changes, applied.Changes)
	}
	whole := s.inventory()
	own := slices.DeleteFunc(slices.Clone(whole), func(line string) bool {
		return !strings.Contains(line, "client-2") || strings.HasPrefix(line, "a secret ID")
	})
	if s.Version.AtLeast("1.8.1") && len(own) != 5 {
		t.Errorf("a node has %d objects of its own, want 5: %q", len(own), own)
	}
	want := []string{". 700", "node-name 600", "regkeep.hcl 600", "role-id 600", "secret-id 600"}
	if got := s.filesIn("creds/client-1"); !slices.Equal(got, want) {
		t.Errorf("the folder has %q, want %q", got, want)
	}

	s.secondRunChangesNothing()
	s.mendsItsEngine()
	s.makesNoSecondSecretID()
	d := s.startNode()
	s.changesOnlyWhatDiffers()
	s.removesOneNodeAlone(d)

	d.Stop()
	s.vault.Put("/v1/sys/leases/revoke-prefix/consul/creds/registration", nil)
	s.run(0, andBothNodes("-remove", "-force", "-apply")...)
	s.wantInventory(empty)
	s.run(0, andBothNodes("-remove")...).want(t)
	if left := s.filesIn("creds"); len(left) != 1 {
		t.Errorf("-out still has %q", left)
	}
	s.showsProgress()
}

func (s *serversSite) showsProgress() {
	s.t.Helper()
	s.configure(`token_file = "/etc/regkeep/token"`)
	s.toConsul.Delay("/v1/acl/tokens", 600*time.Millisecond) // a short run shows none
	shown := s.RegkeepOnTerminal("setup", "servers", "-config", s.config, "-node", "client-1", "-apply",
		"-consul-addr", s.toConsul.URL, "-token-file", s.WriteFile("root", s.Root))
	_, afterBar, _ := strings.Cut(shown.Stdout, "Reading [")
	if shown.Code != 0 || !strings.Contains(afterBar, "Made 2 changes.") {
		s.t.Errorf("got %q", shown)
	}
}

func (s *serversSite) refusesBeforeWriting() {
	s.t.Helper()
	refused := func(code int, mention string) {
		s.t.Helper()
		s.writesNothing(func() { s.start(andBothNodes("-apply")...).Result().WantOneMessage(s.t, code, mention) })
	}
	s.consulToken = s.Mint(`acl = "read"` + "\n" + `agent_prefix "" { policy = "read" }`).Secret
	refused(1, `acl = "write"`)
	s.consulToken = s.Secret("an unknown token", cluster.UUID())
	refused(1, "Consul does not know the token in CONSUL_HTTP_TOKEN")
	s.consulToken = ""
	refused(2, "CONSUL_HTTP_TOKEN is not set")
	s.consulToken = s.Root

	root := s.vaultToken
	s.vault.Put("/v1/sys/policies/acl/almost", object{"policy": `
path "*" { capabilities = ["create", "read", "update", "list", "sudo"] }
path "auth/approle/role/regkeep-client-2/secret-id" { capabilities = ["list"] }`})
	s.vaultToken = s.vaultTokenWith("almost")
	refused(1, `"update" on auth/approle/role/regkeep-client-2/secret-id`)
	s.vault.Must(http.MethodDelete, "/v1/sys/policies/acl/almost", nil, nil)
	refused(1, "may not read sys/mounts")
	s.vaultToken = root

	s.configure(s.appRole() + ownTokens + `token "team" {
  vault_creds = "consul/creds/team"
  policies    = ["no-such-policy"]
}`)
	refused(2, `no policy "no-such-policy"`)
	s.configure(s.appRole() + ownTokens)

	s.vault.Seal()
	refused(1, "vault operator unseal")
	s.vault.Unseal()
	cluster.Eventually(s.t, "Vault serves again", func() error {
		return s.vault.Do(http.MethodGet, "/v1/sys/mounts", nil, nil)
	})
}

func (s *serversSite) secondRunChangesNothing() {
	s.t.Helper()
	aclIndex := func() (highest uint64) {
		for _, kind := range []string{"policies", "tokens"} {
			var list []struct{ ModifyIndex uint64 }
			s.Server().Get("/v1/acl/"+kind, &list)
			for _, o := range list {
				highest = max(highest, o.ModifyIndex)
			}
		}
		return highest
	}
	index := aclIndex()
	s.writesNothing(func() {
		again := s.run(0, andBothNodes("-apply")...)
		again.want(s.t)
		// The run reaches Vault through a proxy, and the nodes do not.
		if again.Changed || len(again.Notes) != 1 || !strings.Contains(again.Notes[0], "vault_addr") {
			s.t.Fatalf("the second run says %s", again.Result)
		}
		text := s.start(bothNodes...).Result()
		if text.Code != 0 || unwrapped(text.Stdout) != "Nothing to change. "+again.Notes[0] {
			s.t.Errorf("as text: %s", text)
		}
	})
	if after := aclIndex(); after != index {
		s.t.Errorf("Consul's ACLs went from the index %d to %d", index, after)
	}
}

func (s *serversSite) mendsItsEngine() {
	s.t.Helper()
	var tokens []struct{ AccessorID, Description string }
	s.Server().Get("/v1/acl/tokens", &tokens)
	for _, token := range tokens {
		if strings.Contains(token.Description, "Vault's engine") {
			s.Server().Must(http.MethodDelete, "/v1/acl/token/"+token.AccessorID, nil, nil)
		}
	}
	apply := andBothNodes("-apply")
	// The address is Vault's own, where no Consul answers.
	wrong := slices.Concat([]string{"setup", "servers", "-config", s.config, "-engine-consul-addr", s.vault.URL}, apply)
	failed := s.StartRegkeep(s.env(s.toConsul.URL, s.toVault.URL), wrong...).Result()
	if failed.Code != 1 || !strings.Contains(failed.Stderr, "cannot make a token") {
		s.t.Errorf("with a wrong address: %s", failed)
	}
	s.run(0, apply...).want(s.t, "update vault-engine-config consul/config/access", "try vault-engine consul")
}

func (s *serversSite) makesNoSecondSecretID() {
	s.t.Helper()
	const secretIDs = "auth/approle/role/regkeep-client-2/secret-id"
	elsewhere := []string{"-node", "client-2", "-out", "elsewhere", "-apply"}
	s.writesNothing(func() {
		s.run(3, append(elsewhere, "-force")...).
			want(s.t, "create folder elsewhere/client-2", "leave secret-id client-2")
	})
	s.run(0, append(elsewhere, "-new-secret-id")...).want(s.t, "create secret-id client-2")
	s.run(0, append(elsewhere, "-new-secret-id")...).want(s.t)
	if count := len(s.listVault(secretIDs)); count != 2 {
		s.t.Errorf("the role has %d secret IDs, want 2", count)
	}
	s.vault.Put("/v1/"+secretIDs+"/destroy", object{"secret_id": s.ReadFile(s.Path("elsewhere/client-2/secret-id"))})
	s.writesNothing(func() { s.run(3, elsewhere...).want(s.t, "leave secret-id client-2") })
}

func (s *serversSite) changesOnlyWhatDiffers() {
	s.t.Helper()
	one := []string{"-node", "client-2"}
	s.run(3, append(one, "-max-ttl", "7d")...).want(s.t, "update vault-role consul/roles/agent-client-2",
		"update vault-role consul/roles/cleanup-client-2", "update vault-role consul/roles/registration")

	settings, apply := s.ReadFile(s.config), append(one, "-apply")
	team := func(services string) {
		s.WriteFile("teams/web.hcl", fmt.Sprintf(`token "web" {
  vault_creds = "consul/creds/web-{node}"
  services    = %s
}`, services))
	}
	team(`["web"]`)
	s.configure(settings + `config_dir = "teams"`)

	s.t.Log("the role's name is taken")
	s.vault.Put("/v1/consul/roles/web-client-2", object{"consul_policies": "global-management"})
	s.writesNothing(func() { s.run(3, apply...).want(s.t, "leave vault-role consul/roles/web-client-2") })
	s.run(0, append(apply, "-force", "-out", "creds")...).want(s.t, "create consul-policy regkeep-setup-web-client-2-*",
		"update vault-role consul/roles/web-client-2", "update vault-policy *", "update folder creds/client-2")
	if s.ReadFile(s.Path("creds/client-2/config.d/web.hcl")) != s.ReadFile(s.Path("teams/web.hcl")) {
		s.t.Error("the team's file was not copied")
	}
	team(`["web", "api"]`)
	s.run(0, apply...).want(s.t, "update consul-policy regkeep-setup-web-client-2-*")

	s.t.Log("the block goes while the node still has its token")
	login := s.logIn("client-2")
	_, lease := s.lease(login, "web-client-2")
	s.configure(settings)
	s.writesNothing(func() { s.run(0, apply...).want(s.t) })
	login.Put("/v1/sys/leases/revoke/"+lease, object{"sync": true})
	s.run(0, append(apply, "-out", "creds")...).want(s.t, "delete consul-policy regkeep-setup-web-client-2-*",
		"delete vault-role consul/roles/web-client-2", "update vault-policy *", "update folder creds/client-2")
}

func (s *serversSite) removesOneNodeAlone(running *cluster.Daemon) {
	s.t.Helper()
	s.writesNothing(func() {
		if plan := s.run(3, "-node", "client-1", "-out", "creds", "-remove", "-apply"); plan.Changed {
			s.t.Errorf("a node with living leases: %s", plan.Result)
		}
	})
	remove := []string{"-node", "client-2", "-out", "creds", "-remove", "-apply"}
	isOfNode := func(line string) bool { return strings.Contains(line, "client-2") }
	others := slices.DeleteFunc(s.inventory(), isOfNode)

	s.t.Log("another program may read one of the node's roles")
	s.vault.Put("/v1/sys/policies/acl/backup",
		object{"policy": `path "consul/creds/cleanup-client-2" { capabilities = ["read"] }`})
	s.run(3, append(remove, "-force")...)
	s.run(3, remove...).want(s.t, "leave vault-role consul/roles/cleanup-client-2",
		"leave consul-policy regkeep-setup-cleanup-client-2-*")
	s.vault.Must(http.MethodDelete, "/v1/sys/policies/acl/backup", nil, nil)

	s.t.Log("-force revokes the node's leases, and not those of a role with a longer name")
	s.vault.Put("/v1/consul/roles/cleanup-client-20", object{"service_identities": "web"})
	own, _ := s.vault.Creds("cleanup-client-2")
	neighbour, lease := s.vault.Creds("cleanup-client-20")
	s.run(0, append(remove, "-force")...)
	if s.Alive(own) || !s.Alive(neighbour) {
		s.t.Errorf("the node's token lives: %t, and the other: %t", s.Alive(own), s.Alive(neighbour))
	}
	s.vault.RevokeLease(lease)
	s.vault.Must(http.MethodDelete, "/v1/consul/roles/cleanup-client-20", nil, nil)
	s.wantInventory(others)
	running.Rotate()
	running.WaitHealthy()
}

func TestSetupServersIsFinishedAfterAKill(t *testing.T) {
	t.Parallel()
	s := newServersSite(t)
	s.configure(s.withTokenFile())
	// The last write makes the secret ID. The eleventh before it makes a token.
	s.survivesKills(func(fromLast int) bool { return fromLast == 0 || fromLast == 11 })

	t.Log("a wrapped secret ID, of a role that nodes share")
	s.configure(s.appRole() + `
vault_secret_id_wrapped = true
vault_auth_role         = "fleet"
vault_creds             = "consul/creds/registration"
cleanup_vault_creds     = "consul/creds/cleanup"`)
	s.run(0, "-node", "client-2", "-out", "creds", "-apply")
	if write, _ := s.killAfterWrite(1, andBothNodes("-apply")...); !strings.HasSuffix(write.Path, "/secret-id") {
		t.Fatalf("killed after %s %s", write.Method, write.Path)
	}
	s.run(0, andBothNodes("-apply")...).want(t, "create secret-id client-1")
	if count := len(s.listVault("auth/approle/role/fleet/secret-id")); count != 2 {
		t.Errorf("two nodes have %d secret IDs", count)
	}
	d := s.startNode()
	s.run(0, bothNodes...).want(t)
	s.run(0, "-node", "client-2", "-out", "creds", "-remove", "-force", "-apply").
		want(t, "delete secret-id client-2", "delete folder creds/client-2")
	s.writesNothing(func() { s.run(0, "-node", "client-2", "-remove", "-shared", "-force", "-apply").want(t) })
	d.Rotate()
}
