package integration

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// mintTwins gives two mounts a role of the same name and rights, and returns a living token of the second.
func (r *leakRig) mintTwins(role string) cluster.Token {
	r.t.Helper()
	var stored struct{ Data object }
	r.vault.AddRole(role, `key "a" { policy = "read" }`, time.Second, time.Second)
	r.vault.Get("/v1/consul/roles/"+role, &stored)
	r.vault.Put("/v1/twin/roles/"+role, object{"consul_policies": stored.Data["consul_policies"], "ttl": "1h", "max_ttl": "1h"})
	var minted struct {
		Data struct{ Token, Accessor string }
	}
	r.vault.Get("/v1/twin/creds/"+role, &minted)
	return cluster.Token{Accessor: minted.Data.Accessor, Secret: r.Secret("the twin's token", minted.Data.Token)}
}

// layVaultTokens returns a token that has lost its lease, and some in use that look like it, each with the reason why it is kept.
func (r *leakRig) layVaultTokens() (leaseless cluster.Token, inUse map[cluster.Token]string) {
	r.t.Helper()
	r.vault.Put("/v1/sys/mounts/twin", object{"type": "consul"})
	r.vault.Put("/v1/twin/config/access", object{"address": r.Server().Host + ":18500", "token": r.Root})
	r.vault.AddRole("short", `key "a" { policy = "read" }`, time.Hour, time.Hour)
	shortened, _ := r.vault.Creds("short")
	inUse = map[cluster.Token]string{shortened: "old enough", r.mintTwins("same"): "maximum TTL", r.mintTwins("same-short"): "old enough"}
	r.shorten("consul", "short")
	r.shorten("twin", "same-short")
	return r.loseLease("lost"), inUse
}

func TestCleanupDeletesOnlyLeakedTokensAndUndoMakesThemAgain(t *testing.T) {
	t.Parallel()
	r := newLeakRig(t, cluster.Options{})
	r.startNomad(cluster.NomadOptions{})
	r.nomad.Put("/v1/namespace/team", object{"Name": "team"})
	r.nomad.RunJob(cluster.ServiceJob("web"))
	r.nomad.Submit(strings.Replace(cluster.ServiceJob("db"), "datacenters", "namespace = \"team\"\ndatacenters", 1))
	cluster.Eventually(t, "both jobs have a service", func() error { return wantCount("services", len(r.Agent.Catalog().Services), 2) })
	logIn := r.trustKubernetes("workloads")
	leaked := []cluster.Token{logIn("nomad_service_gone"), logIn("nomad_task_gone")}
	leaseless, inUse := r.layVaultTokens()
	for _, requestedBy := range []string{"nomad_service_web", "nomad_service_db", "nomad_task_app"} {
		inUse[logIn(requestedBy)] = "an older allocation"
	}
	others := []cluster.Token{logIn("someone else"), r.Mint(`key "a" { policy = "read" }`)}

	r.collect(1).wantUnseen("give -auth-method").wantTokens("planned", leaseless)
	r.flags = append(r.flags, "-auth-method", "worklods")
	r.collect(1).wantUnseen(`give -auth-method "workloads"; it was given only for \["worklods"\]`)
	r.flags = append(r.flags, "-auth-method", "workloads")
	leaked = append(leaked, leaseless)
	report := r.collect(3).wantTokens("planned", leaked...)
	for token, reason := range inUse {
		report.wantKept(token, reason)
	}
	byDefault := r.run("cleanup", "-tokens", "-vault-mount", "consul", "-auth-method", "workloads")
	wantNarrow(t, byDefault.Stdout)
	if byDefault.Code != 0 || !strings.Contains(byDefault.Stdout, "younger than -min-age 1h") {
		t.Errorf("with the default age: %s", byDefault)
	}
	r.run("cleanup", append(r.flags, "-tokens", "-apply")...).WantOneMessage(t, 1, `acl = "write"`)

	r.mayDelete()
	whole := r.nomadToken
	for _, rule := range []string{`namespace "team" { policy = "deny" }`, `namespace "t*" { capabilities = ["list-jobs"] }`} {
		r.nomadToken = r.nomad.Mint(cluster.NomadPolicy() + rule)
		r.collect(1, "-apply", "-kind", "leaked-login").wantUnseen("allocations may be hidden").wantTokens("removed")
	}
	r.nomadToken = whole
	deleter := r.consulToken
	r.consulToken = r.Mint(strings.Replace(r.rights, `acl = "read"`, `acl = "write"`, 1) + `service "db" { policy = "deny" }`).Secret
	r.collect(1, "-apply", "-kind", "leaked-login").wantUnseen("services may be hidden").wantTokens("removed")
	r.consulToken = deleter
	r.collect(1, "-apply", "-max-deletes", "2").wantTokens("capped", leaked...)
	r.collect(3, "-exclude", "gone").wantTokens("planned", leaseless)
	if err := none(r.consul.Writes()); err != nil {
		t.Fatal(err)
	}

	// One token changes between the readings, and one just before its delete.
	var lists atomic.Int32
	touch := func(token cluster.Token) {
		var stored object
		path := "/v1/acl/token/" + token.Accessor
		if err := errors.Join(r.Server().Do(http.MethodGet, path, nil, &stored), r.Server().Do(http.MethodPut, path, stored, nil)); err != nil {
			t.Error(err)
		}
	}
	r.consul.Before("/v1/acl/token", func(request cluster.Request) {
		if request.Path == "/v1/acl/tokens" && lists.Add(1) == 2 {
			touch(leaked[0])
		} else if strings.HasSuffix(request.Path, leaked[1].Accessor) {
			touch(leaked[1])
		}
	})
	r.collect(0, "-apply", "-kind", "leaked-login").wantKept(leaked[0], "did not hold").wantTokens("kept", leaked[1])
	r.consul.Heal()

	report = r.collect(0, "-apply").wantTokens("removed", leaked...)
	for _, token := range slices.Concat(leaked, others, slices.Collect(maps.Keys(inUse))) {
		if r.Alive(token) == slices.Contains(leaked, token) {
			t.Errorf("%s is alive: %t", token.Accessor, r.Alive(token))
		}
	}
	if info, err := os.Stat(report.UndoFile); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the undo file is %v: %v", info, err)
	}
	for _, want := range []string{"recreated", "exists"} {
		if result := r.run("undo", "-from", report.UndoFile); result.Code != 0 || strings.Count(result.Stdout, want) != len(leaked) {
			t.Fatalf("undo: %s", result)
		}
	}
	r.Server().Register(leaked[0], object{"Name": "gone"}) // with the rights that it had
	r.collect(0, "-apply").wantTokens("removed")
}

func wantCount(what string, got, want int) error {
	if got != want {
		return fmt.Errorf("there are %d %s, want %d", got, what, want)
	}
	return nil
}
