package config

import (
	"path/filepath"
	"reflect"
	"strings"
	"testing"
)

func FuzzSettings(f *testing.F) {
	for _, text := range []string{
		"\ufeffconsul_addr = \"127.0.0.1:2\"\r\nadopt = [\"a\", \"b\"]\r\ngc = false\r\nmax_deletes = 3\r\ntoken_file = \"t\"",
		`overlap = "${5 * 60}s"` + "\nexclude = [for x in [\"a\"] : \"${x}-*\"]\non_rotate = <<-END\n  echo $${A}\n  END\n",
		"token \"cleanup\" { vault_creds = \"consul/creds/c\" }\ntoken \"node\" {\n  token_file = \"t\"\n  agent_slots = [\"agent\"]\n}",
		"cleanup_token_file = \"c\"\ntoken \"apps\" {\n  vault_creds = \"consul/creds/svc-{service}\"\n  adopt_services = [\"*\"]\n}",
		`{"fleet_prefix": "a/b", "token": {"pay": {"token_file": "t", "token_sink": "s", "token_sink_template": "T={token}"}}}`,
		"node_name = \"a\"\ntoken \"node\" {\n  vault_creds = \"consul/creds/{node}\"\n  services = [\"web\"]\n  overlap = \"1d\"\n}",
		`max_deletes = 1e9 % 7 > 0 ? 1 : null`,
		`{"adopt": [[`,
	} {
		f.Add(text)
	}
	path := filepath.Join(f.TempDir(), "settings")
	f.Fuzz(func(t *testing.T, text string) {
		write(t, path, text)
		first, err := Describe(path)
		if err != nil {
			if !strings.Contains(err.Error(), path) && !strings.HasPrefix(err.Error(), "-") {
				t.Errorf("the error names no file or flag: %v", err)
			}
			return
		}
		if again, err := Describe(path); err != nil || !reflect.DeepEqual(first, again) {
			t.Errorf("a second reading gives %+v, %v", again, err)
		}
		seen := map[string]bool{}
		for _, token := range first.Tokens() {
			if token.Name == "" || seen[token.Name] {
				t.Errorf("the name %q is empty or repeated", token.Name)
			}
			seen[token.Name] = true
		}
	})
}
