package main

import (
	"cmp"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"regkeep/integration/cluster"
)

func TestBadSettingGivesOneMessage(t *testing.T) {
	n := newStandInNode(t)
	file := n.WriteFile("a-file", "text")
	othersDir := filepath.Dir(n.WriteFile("other-agent/node-id", cluster.UUID()))
	for _, tc := range []struct {
		name, flag, value string
		mention           string // the flag, if empty
	}{
		{name: "unknown flag", flag: "-token-fil", value: "x"},
		{name: "bad duration", flag: "-overlap", value: "soon"},
		{name: "bad log level", flag: "-log-level", value: "loud"},
		{name: "two token sources", flag: "-vault-creds", value: "consul/creds/web"},
		{name: "missing config", flag: "-config", value: n.Path("absent.hcl"), mention: "absent.hcl"},
		{name: "unknown HCL key", flag: "-config", value: n.WriteFile("typo.hcl", `token_fil = "x"`), mention: "token_fil"},
		{name: "unknown JSON key", flag: "-config", value: n.WriteFile("a.json", `{"token_fil": "x"}`), mention: "token_fil"},
		{name: "malformed Consul address", flag: "-consul-addr", value: "http://[::1"},
		{name: "unknown scheme", flag: "-consul-addr", value: strings.Replace(n.consulURL, "http:", "ftp:", 1)},
		{name: "data directory is a file", flag: "-consul-data-dir", value: file},
		{name: "another agent's data directory", flag: "-consul-data-dir", value: othersDir},
		{name: "state directory below a file", flag: "-state-dir", value: file + "/state"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			s := newTerminal(t)
			s.Secret("the registration token", n.token.Secret)
			flags := map[string]string{
				"-state-dir": s.Path("state"), "-token-file": n.tokenFile,
				"-consul-addr": n.consulURL, "-consul-data-dir": n.consul.DataDir,
			}
			flags[tc.flag] = tc.value
			args := []string{"agent"}
			for _, flag := range slices.Sorted(maps.Keys(flags)) {
				args = append(args, flag, flags[flag])
			}
			// Should the setting be accepted, a Vault is looked for only at this test's own address.
			t.Setenv("VAULT_ADDR", "http://"+s.ClaimHost()+":1")

			s.regkeep(args...).WantOneMessage(t, 2, cmp.Or(tc.mention, tc.flag))
		})
	}
}

func TestCommandsThatNeedNoServer(t *testing.T) {
	s := newTerminal(t)

	s.regkeep("stattus").WantOneMessage(t, 2, "stattus")
	for _, command := range []string{"status", "rotate"} {
		s.regkeep(command, "-state-dir", s.Dir).WantOneMessage(t, 1, s.Dir)
	}
	if result := s.regkeep("version"); result.Code != 0 || !strings.Contains(result.Stdout, "regkeep") {
		t.Errorf("regkeep version: %s", result)
	}
	for _, command := range []string{"agent", "status", "log", "rotate"} {
		result := s.regkeep(command, "-h")
		help := result.Stdout + result.Stderr
		if result.Code != 0 || !strings.Contains(help, "regkeep "+command) || !strings.Contains(help, "-state-dir") {
			t.Errorf("regkeep %s -h: %s", command, result)
		}
	}
}

func TestADirectoryOfOtherThingsIsNotTakenForState(t *testing.T) {
	s := newTerminal(t)
	dir := filepath.Dir(s.WriteFile("lib/other-program", "its data"))
	if err := os.Chmod(dir, 0o755); err != nil {
		t.Fatal(err)
	}

	result := s.regkeep("agent", "-state-dir", dir, "-consul-addr", s.ClaimHost()+":1")

	info, err := os.Stat(dir)
	if entries, _ := os.ReadDir(dir); err != nil || info.Mode().Perm() != 0o755 || len(entries) != 1 {
		t.Fatalf("the directory has mode %v and holds %v (%v)", info.Mode(), entries, err)
	}
	result.WantOneMessage(t, 2, "other-program")
}

func TestAPipeOrDeviceInPlaceOfAFileIsRefused(t *testing.T) {
	for kind, put := range map[string]func(path string) error{
		"pipe":   func(path string) error { return syscall.Mkfifo(path, 0o600) },
		"device": func(path string) error { return os.Symlink("/dev/zero", path) },
	} {
		for _, c := range []struct {
			file  string
			flags string // FILE stands for the file
			code  int
		}{
			{"lock", "", 2},
			{"intent.db", "", 1},
			{"odd", "-config FILE", 2},
			{"odd", "-token-file FILE", 2},
			{"odd", "-token-sink FILE", 2},
			{"odd", "-gateway-key-file FILE", 2},
			{"odd", "-services-dir FILE", 2},
			{"odd", "-consul-ca-file FILE", 2},
			{"odd", "-consul-ca-path FILE", 2},
			{"odd", "-consul-cert-file FILE -consul-key-file FILE", 2},
		} {
			t.Run(kind+" "+c.file+" "+c.flags, func(t *testing.T) {
				s := newTerminal(t)
				state := s.Path("state")
				path := filepath.Join(state, c.file)
				if err := errors.Join(os.Mkdir(state, 0o700), put(path)); err != nil {
					t.Fatal(err)
				}
				args := []string{"agent", "-state-dir", state, "-consul-addr", s.ClaimHost() + ":1"}
				for word := range strings.FieldsSeq(c.flags) {
					args = append(args, strings.ReplaceAll(word, "FILE", path))
				}
				s.regkeep(args...).WantOneMessage(t, c.code, path)
				if c.file == "intent.db" {
					s.regkeep("log", "-state-dir", state).WantOneMessage(t, 1, path)
				}
			})
		}
	}
}
