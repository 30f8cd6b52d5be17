package consulconf

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestTokensAreFoundWhereverTheCommandLinePoints(t *testing.T) {
	const inCommand = "0b1c2d3e-0000-4000-8000-000000000000"
	dir := t.TempDir()
	for name, text := range map[string]string{
		"conf/a.hcl": `acl { tokens { agent = "slot" } }
			# acl_token = "comment"
			connect { ca_config { token = "vault" } }
			encrypt = "gossip"
			watches = [{ token = "watch", args = ["run", "-token=` + inCommand + `"] }]`,
		"conf/b.json":     `{"services": [{"ID": "web-1", "checks": [{"name": "up"}], "token": "service", "meta": {"token": "meta"}, "connect": {"sidecar_service": {"token": "sidecar"}}}]}`,
		"conf/c.hcl.bak":  `acl_token = "backup"`,
		"conf/d.hcl":      `acl { tokens { default = "cut-off`,
		"conf/deep/e.hcl": `acl_token = "deep"`,
		"one.hcl":         `check { header { X-Consul-Token = ["header"] } }`,
	} {
		path := filepath.Join(dir, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	p := Process{Root: dir, Dir: dir, Started: time.Now().Add(time.Minute), Args: []string{
		"consul", "agent", "-config-dir=/conf", "--config-file", "one.hcl", "-config-file", "gone.hcl", "-hcl", `acl_token = "flag"`,
	}}
	reading := p.Read()
	var found []string
	for _, value := range reading.Values {
		found = append(found, fmt.Sprint(value.Token.Reveal(), " ", value.IsToken))
	}
	slices.Sort(found)
	want := []string{inCommand + " false", "flag true", "header true", "service true", "sidecar true", "slot true", "watch true"}
	if !slices.Equal(found, want) {
		t.Errorf("found %q", found)
	}
	if all := strings.Join(reading.Unreadable, "\n"); len(reading.Unreadable) != 2 || strings.Contains(all, "cut-off") {
		t.Errorf("unreadable: %s", all)
	}
	if len(reading.Changed) > 0 {
		t.Errorf("changed before the start: %v", reading.Changed)
	}
	p.Started = time.Now().Add(-time.Minute)
	if changed := p.Read().Changed; !slices.Contains(changed, "/conf") || !slices.Contains(changed, "one.hcl") {
		t.Errorf("changed after the start: %v", changed)
	}
}

func TestOnlyWhatGivesAnEntryItsIDCountsAsOne(t *testing.T) {
	for text, want := range map[string]string{
		`service { name = "web" }`: "[service web]",
		`service { name = "web" ID = "web-2" meta { name = "a" id = "b" } }`:                   "[service web-2]",
		`{"services": [{"name": "web", "id": "web-2"}, {"name": "db"}]}`:                       "[service web-2 service db]",
		`{"service": {"name": "web", "checks": [{"name": "up"}, {"id": "ok"}]}}`:               "[service web check ok]",
		`check { name = "disk" } check { name = "memory" check_id = "ram" }`:                   "[check disk check ram]",
		`service { name = "a" connect { sidecar_service { name = "c" check { id = "d" } } } }`: "[service a check d]",
		`watches = [{ name = "web" }] node_meta { id = "web" }`:                                "[]",
	} {
		var reading Reading
		reading.parse("file", text)
		if got := fmt.Sprint(reading.Entries); got != want || len(reading.Unreadable) > 0 {
			t.Errorf("%s has %s, want %s; unreadable: %v", text, got, want, reading.Unreadable)
		}
	}
}
