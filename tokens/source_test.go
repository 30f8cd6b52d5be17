package tokens

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

func TestBadFileNeverDisplacesTheToken(t *testing.T) {
	rigged(t, func(r *rig) {
		good := r.setFile("SECRET-a", true)
		r.start()
		for content, code := range map[string]problem.Code{"": problem.TokenFile, "SECRET two words": problem.TokenFile, "SECRET-unknown": problem.TokenInvalid} {
			r.setFile(content, false)
			r.pass(5 * time.Second)
			r.wantProblems(code)
			if changed, err := r.Rotate(r.t.Context(), false); changed || err == nil {
				r.t.Fatalf("Rotate = %v, %v", changed, err)
			}
			r.wantCurrent(good)
		}
		r.setFile("SECRET-a", true)
		r.wantProblems()
		if changed, err := r.Rotate(r.t.Context(), false); changed || err != nil {
			r.t.Fatalf("Rotate of an unchanged file = %v, %v", changed, err)
		}
	})
}

func TestFileTokenIsRetriedUntilKnown(t *testing.T) {
	rigged(t, func(r *rig) {
		token := r.setFile("SECRET-a", false)
		r.start()
		for range 2 {
			r.pass(10 * time.Minute)
			if r.State().Ready {
				r.t.Fatal("ready with an unknown token")
			}
			r.with(func() { r.known["SECRET-a"] = true })
			r.pass(31 * time.Second)
			r.wantCurrent(token)
			r.wantProblems()
			r.with(func() { r.known["SECRET-a"] = false })
			r.Suspect()
		}
		r.pass(time.Second)
		r.wantProblems(problem.TokenDead)
		r.wantCount("verifications", &r.verifications, 20, 140)
	})
}

func TestFileThatChangedWhileDownOrGoesBack(t *testing.T) {
	rigged(t, func(r *rig) {
		a := r.setFile("SECRET-a", true)
		r.start()
		r.stop()
		b := r.setFile("SECRET-b", true)
		r.start()
		r.wantCurrent(b)
		if s := r.State(); len(s.Retiring) != 1 || s.Retiring[0] != (Retiring{Token: a, Source: s.Source}) {
			r.t.Fatalf("retiring = %+v", s.Retiring)
		}
		r.releaseAll()
		r.setFile("SECRET-a", true)
		if s := r.State(); len(s.Retiring) != 1 || s.Retiring[0] != (Retiring{Token: b, Source: s.Source}) {
			r.t.Fatalf("retiring after going back = %+v", s.Retiring)
		}
		r.releaseAll()
		r.pass(time.Minute)
		if len(r.State().Retiring) != 0 {
			r.t.Fatal("the old token was not dropped")
		}
		check := untouched(r.t, r.path("state/leases.json"))
		r.pass(24 * time.Hour)
		check()
	})
}

func TestSourceChanges(t *testing.T) {
	rigged(t, func(r *rig) {
		fromFile := r.setFile("SECRET-a", true)
		r.start()
		r.opts.Source = nil
		r.start()
		if s := r.State(); !r.alive(s.Current) || s.Retiring[0].Token != fromFile || !strings.HasPrefix(s.Retiring[0].Source, "file ") {
			r.t.Fatalf("from a file to Vault: %+v", s)
		}
		r.opts.Source = Static("none", secret.Token{})
		r.with(func() { r.verifications = 0 })
		r.start()
		r.Suspect()
		r.releaseAll()
		r.pass(time.Minute)
		r.wantCurrent(secret.Token{})
		r.wantCount("verifications without a token", &r.verifications, 0, 0)
		if left := r.store.Tokens(); len(left) != 0 {
			r.t.Fatalf("%d tokens left", len(left))
		}
	})
}

func TestBorrowFromAFile(t *testing.T) {
	rigged(t, func(r *rig) {
		want := r.setFile("SECRET-a", true)
		if got, _, err := Borrow(r.t.Context(), r.file, r.Verify); got != want || err != nil {
			r.t.Fatalf("Borrow: %v", err)
		}
		r.consulDown = true
		if _, _, err := Borrow(r.t.Context(), r.file, r.Verify); err == nil || errors.Is(err, secret.ErrDead) {
			r.t.Fatalf("Borrow without an answer: %v", err)
		}
		if got, _, err := Borrow(r.t.Context(), Static("none", secret.Token{}), nil); !got.IsZero() || err != nil {
			r.t.Fatalf("Borrow of no token: %v", err)
		}
	})
}

func TestWatchFile(t *testing.T) { synctest.Test(t, testWatchFile) }

func testWatchFile(t *testing.T) {
	dir := t.TempDir()
	at := func(name string) string { return filepath.Join(dir, name) }
	link := func(target, name string) {
		must(t, os.Symlink(at(target), at("new")))
		must(t, os.Rename(at("new"), at(name)))
	}
	for _, name := range []string{"v1", "v2", "elsewhere"} {
		must(t, os.Mkdir(at(name), 0o700))
		write(t, at(name+"/token"), name)
	}

	ctx, cancel := context.WithCancel(t.Context())
	changes := wait.NewSignal()
	var running sync.WaitGroup
	running.Go(func() { watchFile(ctx, at("live/token"), changes.Notify) })
	defer running.Wait()
	defer cancel()
	for _, step := range []struct {
		name string
		do   func()
	}{
		{"start", func() {}},
		{"directory appears", func() { link("v1", "live") }},
		{"rename", func() { write(t, at("tmp"), "renamed"); must(t, os.Rename(at("tmp"), at("v1/token"))) }},
		{"removal", func() { must(t, os.Remove(at("v1/token"))) }},
		{"directory link swapped", func() { link("v2", "live") }},
		{"file becomes a link", func() { link("elsewhere/token", "v2/token") }},
		{"target written in place", func() { write(t, at("elsewhere/token"), "in-place") }},
	} {
		step.do()
		select {
		case <-changes:
		case <-time.After(2 * filePoll):
			t.Fatalf("%s: not noticed", step.name)
		}
	}
}
