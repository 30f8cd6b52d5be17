package tokens

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"regkeep/tokens/textfile"
)

// startNames starts a keeper for each of some names, or restarts them from what is on disk.
func (r *rig) startNames(names int) (keepers []*Keeper) {
	r.reopen()
	v := r.newVault(r.store)
	ctx, cancel := context.WithCancel(r.t.Context())
	var running sync.WaitGroup
	running.Go(func() { v.Run(ctx) })
	for i := range names {
		k := NewKeeper(Options{Role: fmt.Sprint("team-", i), Source: v.Creds(credsPath), Inspector: r.servers, Store: r.store})
		keepers = append(keepers, k)
		running.Go(func() { k.Run(ctx) })
	}
	r.stop = func() { cancel(); running.Wait() }
	r.pass(time.Second)
	return keepers
}

// rotateNames replaces and revokes the token of each keeper.
func (r *rig) rotateNames(keepers []*Keeper) {
	for _, k := range keepers {
		old := k.State().Current
		_, err := k.Rotate(r.t.Context(), true)
		must(r.t, err)
		k.SetInUse(old.Fingerprint(), false)
	}
	r.pass(time.Second)
}

func TestARenewalOfTheLoginIsOneWrite(t *testing.T) {
	for _, names := range []int{3, 20} {
		rigged(t, func(r *rig) {
			r.useAppRole()
			r.loginTTL = time.Minute
			r.startNames(names)
			var writes atomic.Int32
			r.store.WriteOnlyIf(func() error { writes.Add(1); return nil })
			r.pass(35 * time.Second)
			if writes.Load() != 1 {
				r.t.Errorf("with %d names it took %d writes", names, writes.Load())
			}
		})
	}
}

func TestARotationOfManyNamesDoesNotWriteThemAllForEach(t *testing.T) {
	rigged(t, func(r *rig) {
		const rounds = 4
		keepers := r.startNames(12)
		var writesOfAll atomic.Int32
		last := textfile.Stat(r.path("state/" + storeName))
		r.store.WriteOnlyIf(func() error {
			if last.Outdated() {
				writesOfAll.Add(1)
			}
			last = textfile.Stat(r.path("state/" + storeName))
			return nil
		})
		for range rounds {
			r.rotateNames(keepers)
		}
		r.wantCount("revocations", &r.revocations, rounds*len(keepers), rounds*len(keepers))
		if writesOfAll.Load() > rounds {
			t.Errorf("the leases file was written %d times", writesOfAll.Load())
		}
	})
}

func TestTheLeasesOfManyNamesOutlastACrashAndAreInOneFileAfterAStop(t *testing.T) {
	rigged(t, func(r *rig) {
		r.startNames(12)
		keepers := r.startNames(12)
		r.rotateNames(keepers)
		want := r.store.Tokens()
		wantWhole := func(s *Store, when string) {
			t.Helper()
			if ended, _ := s.ended(); !slices.Equal(s.Tokens(), want) || len(want) != 12 || len(ended) != 12 {
				t.Errorf("after %s there are other tokens, or %d ended ones", when, len(ended))
			}
			if rewritten, err := s.Mend(); len(rewritten) > 0 || err != nil {
				t.Errorf("after %s %v seem damaged (%v)", when, rewritten, err)
			}
		}
		must(t, os.CopyFS(r.path("crashed"), os.DirFS(r.path("state"))))
		crashed, err := OpenStore(r.path("crashed"), nil)
		must(t, err)
		wantWhole(crashed, "a crash")

		r.reopen()
		wantWhole(r.store, "a stop")
		if files, _ := filepath.Glob(r.path("state/leases.d/*")); len(files) > 0 {
			t.Errorf("an earlier release would read %v, and never write them", files)
		}
	})
}
