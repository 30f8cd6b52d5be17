package tokens

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"regkeep/tokens/problem"
)

// startPool starts a pool, or restarts it from what is on disk. All its roles exist in the fake.
func (r *rig) startPool() *Pool {
	r.reopen()
	must(r.t, r.store.Bind("node"))
	v := r.newVault(r.store)
	pool := NewPool(Options{Role: "apps", Inspector: r.servers, Store: r.store, Vault: v}, credsPath+"-"+ServicePlaceholder)
	ctx, cancel := context.WithCancel(r.t.Context())
	var running sync.WaitGroup
	running.Go(func() { v.Run(ctx) })
	running.Go(func() { pool.Run(ctx) })
	r.stop = func() { cancel(); running.Wait() }
	return pool
}

func releasePool(pool *Pool) {
	for _, k := range pool.Keepers() {
		for _, old := range k.State().Retiring {
			k.SetInUse(old.Token.Fingerprint(), false)
		}
	}
}

func manyServices(n int) map[string]bool {
	services := map[string]bool{}
	for i := range n {
		services[fmt.Sprint("s", i)] = true
	}
	return services
}

func TestAPoolHoldsALeaseForAsLongAsItIsWanted(t *testing.T) {
	rigged(t, func(r *rig) {
		pool := r.startPool()
		pool.Want(map[string]bool{"a": true, "b": true, "../../sys/x": true})
		r.pass(time.Second)
		r.wantCount("mints", &r.servers.mints, 2, 2)
		if problems := pool.Keepers()[0].State().Problems; len(problems) != 1 || problems[0].Code != problem.Vault {
			r.t.Fatalf("the bad name has %v", problems)
		}

		pool = r.startPool()
		pool.Want(map[string]bool{"a": true})
		r.pass(time.Minute)
		a, b := pool.Keepers()[0].State().Current, pool.Keepers()[1].State().Retiring[0].Token
		r.wantAlive(b, true, "before it is released")
		releasePool(pool)
		r.pass(time.Second)
		r.wantAlive(a, true, "after a restart")
		r.wantAlive(b, false, "once it is released")
		r.wantCount("mints", &r.servers.mints, 2, 2)
		if files, _ := os.ReadDir(r.path("state/" + rolesName)); len(files) != 1 || len(pool.Keepers()) != 1 {
			r.t.Errorf("%v and %d keepers are left", files, len(pool.Keepers()))
		}

		r.stop()
		must(r.t, r.store.Bind("a clone"))
		if clone := peekStore(r.path("state")); len(clone.Tokens()) > 0 {
			r.t.Error("a clone has the leases")
		}
	})
}

func TestAPoolSpreadsItsRotationsAlsoAfterANewLogin(t *testing.T) {
	const services = 60
	for name, change := range map[string]func(*rig){
		"leases": func(*rig) {},
		"login":  func(r *rig) { r.leaseMax, r.loginTTL, r.loginMax = year, time.Hour, time.Hour },
	} {
		rigged(t, func(r *rig) {
			r.inMemory = true
			r.useAppRole()
			change(r)
			pool := r.startPool()
			pool.Want(manyServices(services))
			r.pass(time.Minute)
			most := 0
			for range 50 {
				before := r.count(&r.servers.mints)
				r.pass(time.Minute)
				releasePool(pool)
				most = max(most, r.count(&r.servers.mints)-before)
			}
			if mints := r.count(&r.servers.mints); mints < services*3/2 || most > services/3 {
				r.t.Errorf("%s: %d mints, and up to %d in a minute", name, mints, most)
			}
		})
	}
}

func TestARenewalOfTheLoginWritesNoServicesFile(t *testing.T) {
	rigged(t, func(r *rig) {
		r.useAppRole()
		r.loginTTL = time.Minute
		r.startPool().Want(manyServices(3))
		r.pass(time.Second)
		files, _ := filepath.Glob(r.path("state/" + rolesName + "/*"))
		defer untouched(r.t, files[2])()
		r.pass(10 * time.Minute)
	})
}
