package slots

import (
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"regkeep/reconcile"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
)

func TestWhatTheTokensFileGets(t *testing.T) {
	for _, c := range []struct {
		name, before, version string
		want                  map[string]string // nil if it is to be refused
	}{
		{"a first start", "", "", map[string]string{"agent": "new"}},
		{"an agent with the slot", "", "1.17.0", map[string]string{"agent": "new", "dns": "new"}},
		{"a later start", `{"acl":{"tokens":{"dns":"old"}}}`, "", map[string]string{"agent": "new", "dns": "new"}},
		{"an agent that was downgraded", `{"acl":{"tokens":{"dns":"old"}}}`, "1.16.4", map[string]string{"agent": "new"}},
		{"the operator's slot", "\ufeff{\"ACL\":\r\n{\"Tokens\":{\"Agent\":\"static\",\"default\":\"static\"}}}", "", map[string]string{"agent": "new", "default": "static"}},
		{"a slot that left the settings", `{"acl":{"tokens":{"default":"old"}}}`, "", map[string]string{"agent": "new"}},
		{"a file that was cut off", `{"acl":{"tokens":{"agent":"ol` + "\x00\x00", "", map[string]string{"agent": "new"}},
		{"other settings", `{"acl":{"enabled":true,"tokens":{"agent":"SECRET"}}}`, "", nil},
		{"not JSON", `acl { tokens { agent = "SECRET" } }`, "", nil},
	} {
		t.Run(c.name, func(t *testing.T) {
			file, log := File{Path: filepath.Join(t.TempDir(), "tokens.json")}, intent.InMemory()
			if err := os.WriteFile(file.Path, []byte(c.before), 0o600); err != nil {
				t.Fatal(err)
			}
			log.Hold(secret.New("old").Fingerprint(), "node")
			s := New(Options{Settings: Settings{Names: map[string]string{"agent": "node", "dns": "node"}, File: file, FileOnly: true},
				Log:    log,
				IsDead: func(string, secret.Token) bool { return false }})
			s.Note(reconcile.Report{Observed: true, Self: consul.Self{Version: c.version}})

			err := s.Sink("node").Put(t.Context(), secret.New("new"))

			if after, _ := os.ReadFile(file.Path); c.want == nil {
				if err == nil || strings.Contains(err.Error(), "SECRET") || string(after) != c.before {
					t.Errorf("got %v, and the file has %s", err, after)
				}
				return
			}
			got, _ := file.Read()
			if err != nil || !maps.EqualFunc(got, c.want, func(token secret.Token, want string) bool { return token.Reveal() == want }) {
				t.Errorf("got %v, and %d slots", err, len(got))
			}
		})
	}
}

func TestALostTokensFileGetsTheSlotsThatTheAgentHasTaken(t *testing.T) {
	file, log := File{Path: filepath.Join(t.TempDir(), "tokens.json")}, intent.InMemory()
	log.Slots.Put(consul.SlotConfigFile, intent.Slot{Role: "web", Token: secret.New("old").Fingerprint()})
	s := New(Options{Settings: Settings{Names: map[string]string{consul.SlotConfigFile: "web"}, File: file, FileOnly: true},
		Log:    log,
		IsDead: func(string, secret.Token) bool { return false }})

	err := s.Sink("web").Put(t.Context(), secret.New("new"))

	if got, _ := file.Read(); err != nil || got[consul.SlotConfigFile].Reveal() != "new" {
		t.Errorf("got %v, and %d slots", err, len(got))
	}
}
