package config

import (
	"fmt"
	"reflect"
	"strings"
	"testing"

	"regkeep/tokens"
)

func TestFlatSettingsAreShortForTwoBlocks(t *testing.T) {
	t.Chdir(t.TempDir())
	others := env{
		"CONSUL_HTTP_TOKEN": "for-another-tool", "CONSUL_HTTP_TOKEN_FILE": "that-too",
		"VAULT_ADDR": "http://127.0.0.1:1", "VAULT_TOKEN": "v",
	}
	for _, kind := range tokens.SourceKinds() {
		var flags, flat, blocks string
		for _, name := range []string{"registration", "cleanup"} {
			prefix, keys := "", map[string]string{"token-sink": "s", "agent-slots": "agent", "gateway-key-file": "k"}
			if name == "cleanup" {
				prefix, keys = cleanupPrefix, map[string]string{}
			}
			for _, key := range kind.Keys {
				keys[key.Name] = name + "/" + key.Name
			}
			blocks += fmt.Sprintf("token %q {\n", name)
			for key, value := range keys {
				flags += fmt.Sprintf(" -%s%s %s", prefix, key, value)
				flat += fmt.Sprintf("%s = %q\n", asKey(prefix+key), value)
				blocks += fmt.Sprintf("%s = %q\n", asKey(key), value)
			}
			blocks += "}\n"
		}
		write(t, "flat", flat)
		write(t, "blocks", blocks)
		want := load(t, Agent, "-overlap 7s -config blocks", others).Tokens()
		if len(want) != 2 || want[1].Kind != kind || want[1].Args[0] != "cleanup/"+kind.Keys[0].Name {
			t.Fatalf("%s gives %+v", blocks, want)
		}
		for _, args := range []string{flags, " -config flat"} {
			if got := load(t, Agent, "-overlap 7s"+args, others).Tokens(); !reflect.DeepEqual(got, want) {
				t.Errorf("%s:\n got %+v\nwant %+v", args, got, want)
			}
		}
	}
}

func TestAMistakeInAFlatSettingIsNamedAsItWasGiven(t *testing.T) {
	t.Chdir(t.TempDir())
	write(t, "c", `cleanup_vault_creds = "web"`)
	for _, c := range []struct {
		args string
		env  env
		want string
	}{
		{"-cleanup-vault-creds web", nil, `-cleanup-vault-creds: "web" is not a path in Vault`},
		{"-config c", nil, `c:1: cleanup_vault_creds: "web" is not a path in Vault`},
		{"-cleanup-token-file .", nil, "-cleanup-token-file: . is not a regular file"},
		{"", env{"CONSUL_HTTP_TOKEN_FILE": "."}, "CONSUL_HTTP_TOKEN_FILE: . is not a regular file"},
		{"-cleanup-token-file t -token-sink t", nil, "-token-sink: it would overwrite the file of -cleanup-token-file"},
	} {
		if _, err := bind(t, Agent, c.args).Load(c.env.get); err == nil || !strings.HasPrefix(err.Error(), c.want) {
			t.Errorf("%s %v: got %v, want %s", c.args, c.env, err, c.want)
		}
	}
}

// A reload changes nothing if the settings are equal.
func TestSettingsAreEqualOnlyIfTheirTokensAre(t *testing.T) {
	t.Chdir(t.TempDir())
	e := env{"VAULT_ADDR": "http://127.0.0.1:1", "VAULT_TOKEN": "v"}
	list := []string{"", "-token-file a/b", "-token-file a/c", "-vault-creds a/b", "-cleanup-token-file a/b",
		"-token-sink s", "-consul-login-method a/b -consul-bearer-token-file j"}
	for _, a := range list {
		for _, b := range list {
			if equal := reflect.DeepEqual(load(t, Agent, a, e), load(t, Agent, b, e)); equal != (a == b) {
				t.Errorf("%q and %q: equal is %t", a, b, equal)
			}
		}
	}
}
