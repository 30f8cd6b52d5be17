package tokens

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"
)

func TestDamagedFileIsSetAside(t *testing.T) {
	for _, content := range []string{"", `{"format":1,"ro`, "{}", `{"format":1,"roles":{"a":{"retiring":[null]}}}`} {
		dir := t.TempDir()
		write(t, filepath.Join(dir, storeName), content)
		write(t, filepath.Join(dir, "."+storeName+".new-1234567890123"), "left by a crash")
		store, err := OpenStore(dir, nil)
		must(t, err)
		files, err := os.ReadDir(dir)
		must(t, err)
		if len(store.Tokens()) != 0 || len(files) != 1 || files[0].Name() == storeName || read(t, filepath.Join(dir, files[0].Name())) != content {
			t.Errorf("%q: files = %v", content, files)
		}
	}
}

func TestOnlyTheDaemonRemovesAHalfWrittenFileOfAService(t *testing.T) {
	dir := t.TempDir()
	must(t, os.MkdirAll(filepath.Join(dir, rolesName, "stray"), 0o700))
	half := filepath.Join(dir, rolesName, ".0123456789abcdef.json1234567890123")
	write(t, half, "a token in clear")
	write(t, filepath.Join(dir, storeName), `{"format":1,"roles":{}}`)

	peekStore(dir)
	_, err := os.Stat(half)
	must(t, err)

	_, err = OpenStore(dir, nil)
	must(t, err)
	if _, err := os.Stat(half); err == nil {
		t.Error("it is still there")
	}
}

func TestNewerOrUnreadableFileIsLeftAlone(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, storeName)
	write(t, path, `{"format":2,"roles":"of another shape"}`)
	check := untouched(t, path)
	if _, err := OpenStore(dir, nil); !errors.Is(err, ErrNewerFormat) {
		t.Fatalf("newer format: %v", err)
	}
	check()

	must(t, os.Remove(path))
	must(t, os.Mkdir(path, 0o700))
	check = untouched(t, path)
	if _, err := OpenStore(dir, nil); err == nil {
		t.Fatal("a failed read passed for damage")
	}
	check()
}

func TestAnotherNodesLeasesAreNeitherUsedNorRevoked(t *testing.T) {
	for name, forget := range map[string]func(*Store) error{"Bind": func(s *Store) error { return s.Bind("clone") }, "Discard": (*Store).Discard} {
		t.Run(name, func(t *testing.T) {
			rigged(t, func(r *rig) {
				r.useAppRole()
				r.start()
				must(r.t, r.store.Bind("original"))
				old := r.rotate(true)
				theirs := r.State().Current
				r.stop()

				store, err := OpenStore(r.path("state"), nil)
				must(r.t, err)
				if list := store.Tokens(); store.Node() != "original" || len(list) != 2 || list[0] != theirs {
					r.t.Fatalf("node %q with %d tokens", store.Node(), len(list))
				}
				check := untouched(r.t, r.path("state/leases.json"))
				must(r.t, store.Bind("original"))
				check()
				must(r.t, forget(store))

				r.start()
				r.releaseAll()
				r.pass(5 * time.Minute)
				r.wantAlive(old, true, "the other node's retiring token")
				r.wantAlive(theirs, true, "the other node's current token")
				r.wantCount("logins", &r.appRoleLogins, 2, 2)
				r.wantCount("mints", &r.servers.mints, 3, 3)
			})
		})
	}
}

func TestLateBindKeepsOurLeasesButNotTheirLogin(t *testing.T) {
	rigged(t, func(r *rig) {
		r.useAppRole()
		r.denied = credsPath
		r.start()
		must(r.t, r.store.Bind("original"))
		r.stop()
		r.denied = ""
		r.start()
		ours := r.State().Current
		r.wantCount("logins", &r.appRoleLogins, 2, 2)
		must(r.t, r.store.Bind("clone"))
		if list := r.store.Tokens(); len(list) != 1 || list[0] != ours {
			r.t.Fatalf("%d tokens after Bind", len(list))
		}
		if info, err := os.Stat(r.path("state/leases.json")); err != nil || info.Mode().Perm() != 0o600 {
			r.t.Fatalf("leases file: %v, %v", info, err)
		}
	})
}
