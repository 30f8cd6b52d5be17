package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestSetupNodeWritesWhatInitPrintsIntoAnImage(t *testing.T) {
	root, from := t.TempDir(), t.TempDir()
	printed := func(args ...string) string {
		text, err := initDocuments{}.Print(args...)
		if err != nil {
			t.Fatal(err)
		}
		return string(text)
	}
	for name, text := range map[string]string{
		root + "/etc/passwd": fmt.Sprintf("consul:x:%d:%d::/:\n", os.Geteuid(),
			os.Getegid()),
		root + "/etc/regkeep/regkeep.hcl":                printed("config", "-token-file", "/etc/regkeep/consul-token"),
		root + "/etc/nomad.d/nomad.hcl":                  "",
		root + "/usr/lib/systemd/system/regkeep.service": printed("systemd", "-bin", "/opt/regkeep"),
		root + "/usr/lib/systemd/system/regkeep.socket":  printed("systemd-socket"),
		from + "/regkeep.hcl":                            printed("config"),
		from + "/node-name":                              "client-1",
		from + "/role-id":                                "role",
		from + "/secret-id":                              "secret",
	} {
		if err := errors.Join(os.MkdirAll(filepath.Dir(name), 0o755),
			os.WriteFile(name, []byte(text), 0o644)); err != nil {
			t.Fatal(err)
		}
	}
	if err := errors.Join(os.Chmod(root, 0o755), os.Chmod(from, 0o700)); err != nil {
		t.Fatal(err)
	}
	setUp := func(wantCode int, wantChanged bool, flags ...string) {
		t.Helper()
		var out, problem bytes.Buffer
		args := append([]string{"setup", "node", "-root", root, "-from", from, "-json"}, flags...)
		code := run(t.Context(), args, console{&out, &problem})
		var result planOutput
		if err := json.Unmarshal(out.Bytes(), &result); err != nil || code != wantCode ||
			result.Changed != wantChanged {
			t.Fatalf("%v: exit code %d\n%s%s", flags, code, &out, &problem)
		}
	}
	setUp(exitProblems, false)
	setUp(exitOK, true, "-apply")
	setUp(exitOK, false, "-apply")

	read := func(name string) string {
		text, _ := os.ReadFile(root + "/etc/systemd/system/" + name) // one that is missing is empty
		return string(text)
	}
	if got := read("consul.service.d/regkeep.conf"); got != printed("systemd-consul", "-bin", "/opt/regkeep") {
		t.Errorf("Consul's drop-in is:\n%s", got)
	}
	if got := read("regkeep.service.d/tokens.conf"); !strings.Contains(got, "ReadWritePaths=-/etc/consul.d\n") {
		t.Errorf("regkeep's drop-in is:\n%s", got)
	}
	if got := read("regkeep.service") + read("regkeep.socket"); got != "" {
		t.Errorf("an installed unit that will do is overridden:\n%s", got)
	}
	setUp(exitOK, true, "-apply", "-remove")
	setUp(exitOK, false, "-remove")
}
