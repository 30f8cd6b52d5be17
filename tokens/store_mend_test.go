package tokens

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"regkeep/tokens/internal/privatefile"
	"regkeep/tokens/rolename"
	"regkeep/tokens/secret"
)

func TestLeasesThatAreChangedOnDiskAreWrittenAnew(t *testing.T) {
	service := rolename.OfService("apps", "web")
	for name, damage := range map[string]func(path string) error{
		"deleted":     os.Remove,
		"emptied":     func(path string) error { return os.Truncate(path, 0) },
		"overwritten": func(path string) error { return os.WriteFile(path, []byte(`{"format":1}`), 0o600) },
		"a folder":    func(path string) error { return errors.Join(os.Remove(path), os.Mkdir(path, 0o700)) },
	} {
		dir := t.TempDir()
		s, err := OpenStore(dir, nil)
		if err != nil {
			t.Fatal(err)
		}
		wantMended := func(want ...string) {
			t.Helper()
			if got, err := s.Mend(); err != nil || !slices.Equal(got, want) {
				t.Errorf("%s: wrote %v, %v; want %v", name, got, err, want)
			}
		}
		wantMended()
		for _, role := range []string{"registration", service} {
			current := &tokenRecord{Token: privatefile.Token{Token: secret.New("token of " + role)}}
			if err := s.saveRole(role, &roleTokens{Current: current}); err != nil {
				t.Fatal(err)
			}
		}
		wantMended()
		for _, path := range []string{filepath.Join(dir, storeName), rolePath(dir, service)} {
			if err := damage(path); err != nil {
				t.Fatal(err)
			}
			wantMended(path)
			if err := os.Chmod(path, 0o644); err != nil {
				t.Fatal(err)
			}
			wantMended()
			if info, err := os.Stat(path); err != nil || info.Mode().Perm() != 0o600 {
				t.Errorf("%s: %s is not private: %v", name, path, err)
			}
		}
		if got := peekStore(dir).Tokens(); !slices.Equal(got, s.Tokens()) || len(got) != 2 {
			t.Errorf("%s: a restart would find %v", name, got)
		}
	}
}

func TestNoLeaseIsWrittenToAnotherDaemonsDirectory(t *testing.T) {
	dir := t.TempDir()
	s, err := OpenStore(dir, nil)
	if err != nil {
		t.Fatal(err)
	}
	taken := errors.New("taken")
	s.WriteOnlyIf(func() error { return taken })
	for _, role := range []string{"registration", rolename.OfService("apps", "web")} {
		current := &tokenRecord{Token: privatefile.Token{Token: secret.New("token of " + role)}}
		if err := s.saveRole(role, &roleTokens{Current: current}); !errors.Is(err, taken) {
			t.Errorf("%s: %v", role, err)
		}
	}
	if files, _ := os.ReadDir(dir); len(files) > 0 || len(s.Tokens()) != 2 {
		t.Errorf("the directory holds %v, and the store %v", files, s.Tokens())
	}
}

func TestNoLeaseIsRemovedFromAnotherDaemonsDirectory(t *testing.T) {
	role, taken := rolename.OfService("apps", "web"), errors.New("taken")
	for name, remove := range map[string]func(*Store) error{
		"one role": func(s *Store) error { return s.saveRole(role, &roleTokens{}) },
		"all":      (*Store).Discard,
	} {
		dir := t.TempDir()
		s, err := OpenStore(dir, nil)
		if err != nil {
			t.Fatal(err)
		}
		current := &tokenRecord{Token: privatefile.Token{Token: secret.New("token")}}
		if err := errors.Join(s.saveRole(role, &roleTokens{Current: current}), s.write()); err != nil {
			t.Fatal(err)
		}
		s.WriteOnlyIf(func() error { return taken })
		err = remove(s)
		if _, statErr := os.Stat(rolePath(dir, role)); statErr != nil || !errors.Is(err, taken) {
			t.Errorf("%s: got %v, and of the file %v", name, err, statErr)
		}
	}
}
