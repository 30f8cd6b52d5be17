package cluster

import (
	"errors"
	"net/http"
	"os"
	"testing"
	"time"
)

func TestMain(m *testing.M) {
	defer RemoveBuilds()
	m.Run()
}

func TestLargeClusterOutlivesAServerAndAWipe(t *testing.T) {
	t.Parallel()
	c := Start(t, Options{Servers: 3, Clients: 2, Config: map[string]string{"client-2": `service { name = "from-config" }`}})
	var local map[string]JSON
	c.Clients[1].Get("/v1/agent/services", &local)
	if local["from-config"] == nil {
		t.Errorf("client-2 has services %v, want the one in its extra config", local)
	}
	c.Agent.RegisterPassing(c.Mint(RegistrationPolicy(c.Agent.Node)), "web-1")

	c.Servers[0].Stop()
	c.WaitForLeader()
	c.Agent.Wipe()
	c.Agent.Start()
	c.Agent.WaitSynced()
	if stored := c.Agent.Stored(); len(stored) != 0 {
		t.Errorf("a wiped agent has stored %v", stored)
	}
}

func TestVaultTokenMayRevokeOnlyItsOwnRole(t *testing.T) {
	t.Parallel()
	c := Start(t, Options{})
	v := c.StartVault()
	v.AddRole("mine", RegistrationPolicy(c.Agent.Node), time.Hour, time.Hour)
	v.AddRole("theirs", RegistrationPolicy(c.Agent.Node), time.Hour, time.Hour)
	mine, myLease := v.Creds("mine")
	theirs, theirLease := v.Creds("theirs")
	v.Seal()
	v.Unseal()

	roleID, secretID := v.NewAppRole(time.Hour, time.Hour, "mine")
	v.As("").Put("/v1/auth/approle/login", JSON{"role_id": roleID, "secret_id": secretID})
	limited := v.As(v.NewToken(time.Hour, "mine"))
	limited.Put("/v1/sys/leases/revoke/"+myLease, nil)
	err := limited.Do(http.MethodPut, "/v1/sys/leases/revoke/"+theirLease, nil, nil)
	if err == nil || c.Alive(mine) || !c.Alive(theirs) || len(v.Leases("mine")) != 0 || len(v.Leases("theirs")) != 1 {
		t.Errorf("leases are %v and %v; revoking another role's gave %v", v.Leases("mine"), v.Leases("theirs"), err)
	}
}

func TestNomadTasksEndWithTheTest(t *testing.T) {
	t.Parallel()
	outer := NewSandbox(t)
	var task string
	t.Run("with a job running", func(t *testing.T) {
		c := Start(t, Options{NoACLs: true})
		n := c.StartNomad(NomadOptions{ACLs: true})
		n.RunJob(`job "idle" {
  group "g" {
    task "t" {
      driver = "raw_exec"
      config {
        command = "/bin/sh"
        args    = ["-c", "printf /proc/$$ > ` + outer.Path("pid") + `; exec sleep 3600"]
      }
    }
  }
}`)
		n.As(n.Mint(NomadPolicy())).Get("/v1/node/"+n.NodeID+"/allocations", nil)
		n.Stop()
		Eventually(t, "the task has outlived Nomad", func() error {
			task = outer.ReadFile(outer.Path("pid"))
			_, err := os.Stat(task)
			return err
		})
	})
	if _, err := os.Stat(task); !os.IsNotExist(err) {
		t.Errorf("%s is still there (%v)", task, err)
	}
}

func TestProxyFaults(t *testing.T) {
	t.Parallel()
	s := NewSandbox(t)
	server := s.StartProxy("http://" + s.ClaimHost() + ":1")
	server.Answer("", http.StatusOK, "{}")
	p := s.StartProxy(server.URL)
	client := s.newClient(p.URL, "", "")

	p.Answer("/refused", http.StatusForbidden, "no")
	hooked := make(chan Request, 1)
	p.Before("/hooked", func(r Request) { hooked <- r })
	p.Delay("/hooked", time.Millisecond)
	client.Put("/hooked", 1)
	if r := <-hooked; r.Body != "1\n" || len(server.Writes()) != 1 {
		t.Errorf("the hook saw %v and the server %v", r, server.Writes())
	}
	if status, ok := errors.AsType[*StatusError](client.Do(http.MethodGet, "/refused", nil, nil)); !ok || status.Code != http.StatusForbidden {
		t.Errorf("got %v, want a 403", status)
	}
	p.Cut()
	if err := client.Do(http.MethodGet, "/", nil, nil); err == nil {
		t.Error("a request went through a cut proxy")
	}
	p.Heal()
	client.Get("/refused", nil)
}
