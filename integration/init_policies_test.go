package integration

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// loginWith returns a client of a new Vault token that has the policies, by name, and the default one.
func loginWith(c *cluster.Cluster, vault *cluster.Vault, policies ...string) cluster.Client {
	var answer struct {
		Auth struct {
			Token string `json:"client_token"`
		}
	}
	vault.Must(http.MethodPost, "/v1/auth/token/create", object{"policies": policies, "ttl": "1h"}, &answer)
	return vault.As(c.Secret("a Vault token", answer.Auth.Token))
}

func mintLease(login cluster.Client, role string) (string, error) {
	var answer struct {
		LeaseID string `json:"lease_id"`
	}
	err := login.Do(http.MethodGet, "/v1/consul/creds/"+role, nil, &answer)
	return answer.LeaseID, err
}

func TestPrintedVaultRulesTakeNothingFromTheirNeighbours(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{})
	vault := c.StartVault()
	rules := cluster.RegistrationPolicy(c.Agent.Node)
	for _, role := range []string{"regkeep", "app", "svc-wide"} {
		vault.AddRole(role, rules, time.Hour, 24*time.Hour)
	}
	vault.Put("/v1/sys/policies/acl/regkeep", object{"policy": cluster.VaultPolicy("regkeep")})
	vault.Put("/v1/sys/policies/acl/app", object{"policy": `
		path "consul/creds/app" { capabilities = ["read"] }
		path "sys/leases/revoke" { capabilities = ["update"] }`})
	config := c.WriteFile("regkeep.hcl", printedForConfig)
	addRoles := func(services ...string) cluster.Result {
		return runVaultScript(c, vault, c.Init("vault-roles", append(serviceFlags(services...), "-config", config)...))
	}

	t.Run("a program that shares the login renews and revokes as it did", func(t *testing.T) {
		shared := loginWith(c, vault, "regkeep", "app")
		lease, err := mintLease(shared, "app")
		if err != nil {
			t.Fatal(err)
		}
		// Vault Agent, like every user of the Go client, sends an increment.
		renewal := object{"lease_id": lease, "increment": 0}
		if err := shared.Do(http.MethodPut, "/v1/sys/leases/renew", renewal, nil); err != nil {
			t.Error(err)
		}
		revocation := object{"lease_id": lease, "sync": true}
		if err := shared.Do(http.MethodPut, "/v1/sys/leases/revoke", revocation, nil); err != nil {
			t.Error(err)
		}
	})

	t.Run("regkeep's login alone revokes no other role's lease", func(t *testing.T) {
		login := loginWith(c, vault, "regkeep")
		foreign, lease := vault.Creds("app")
		const own = "/v1/sys/leases/revoke/consul/creds/regkeep/x"
		for _, attempt := range []struct {
			path string
			body object
		}{
			{"/v1/sys/leases/revoke", object{"lease_id": lease}}, {"/v1/sys/leases/revoke/" + lease, nil},
			{own, object{"lease_id": lease}}, {own, object{"url_lease_id": lease}},
		} {
			if err := login.Do(http.MethodPut, attempt.path, attempt.body, nil); err == nil || !c.Alive(foreign) {
				t.Errorf("%s with %v gave %v", attempt.path, attempt.body, err)
			}
		}
	})

	t.Run("a second run of vault-roles keeps what the first made", func(t *testing.T) {
		for _, service := range []string{"web", "db"} {
			if result := addRoles(service); result.Code != 0 {
				t.Fatal(result)
			}
		}
		login := loginWith(c, vault, "regkeep-services")
		for _, role := range []string{"svc-web", "svc-db"} {
			if lease, err := mintLease(login, role); err != nil {
				t.Error(err)
			} else if err := login.Do(http.MethodPut, "/v1/sys/leases/revoke/"+lease, nil, nil); err != nil {
				t.Error(err)
			}
		}
	})

	t.Run("a changed role stays, and someone else's is neither replaced nor lent", func(t *testing.T) {
		vault.Put("/v1/consul/roles/svc-web", object{"service_identities": "web", "ttl": "7m"})
		result := addRoles("web", "wide")
		if result.Code == 0 || !strings.Contains(result.Stderr, "consul/roles/svc-wide") {
			t.Error(result)
		}
		var role struct{ Data struct{ TTL int } }
		vault.Get("/v1/consul/roles/svc-web", &role)
		if role.Data.TTL != 7*60 {
			t.Errorf("the role's ttl is %d s", role.Data.TTL)
		}
		if _, err := mintLease(loginWith(c, vault, "regkeep-services"), "svc-wide"); err == nil {
			t.Error("regkeep's login may read the role")
		}
	})

	t.Run("the daemon renews and revokes beside a policy of an earlier release", func(t *testing.T) {
		old := readRecordFile(t, releasesDir, "62f562b", "printed", "policy-vault.hcl")
		vault.Put("/v1/sys/policies/acl/old", object{"policy": old})
		creds := vault.AddRole("regkeep", cluster.NodeChecksPolicy(c.Agent.Node), 6*time.Second, time.Hour)
		login := c.WriteFile("login", loginWith(c, vault, "regkeep", "old").Credential())
		d := c.Agent.StartDaemon("-vault-addr", vault.URL, "-vault-token-file", login, "-vault-creds", creds,
			"-token-sink", c.Path("sink"))
		waitRenewed(t, vault, "regkeep")
		first := c.ReadToken(c.Path("sink"))
		d.Rotate("-revoke-now")
		c.WaitRevoked(first)
	})
}
