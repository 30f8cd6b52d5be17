package consulconf

import (
	"slices"
	"testing"
)

func TestWithoutTakesOutOneKeyAndNothingElse(t *testing.T) {
	for _, c := range []struct{ path, owner, text, want string }{
		{"acl.tokens.agent", "", "acl {\n  # ours\n  tokens {\n    agent = \"s\"\n    default = \"s\"\n  }\n}\n",
			"acl {\n  # ours\n  tokens {\n    default = \"s\"\n  }\n}\n"},
		{"acl.tokens.agent", "", `acl = { tokens = { agent = "s", default = "d" } }`,
			`acl = { tokens = {  default = "d" } }`},
		{"acl.tokens.agent", "", `{"ACL":{"Tokens":{"Agent":"s"}}}`, `{"ACL":{"Tokens":{}}}`},
		{"consul.token", "", "{\"consul\": {\n  \"ssl\": true,\n  \"token\": \"s\"\n}}",
			"{\"consul\": {\n  \"ssl\": true\n}}"},
		{"services.token", "db", `{"services":[{"token":"s","name":"web"},{"token":"s","name":"db"}]}`,
			`{"services":[{"token":"s","name":"web"},{"name":"db"}]}`},
		{"consul.token", "", "name = \"n\"\nvault { token = \"s\" }\nconsul { token = \"s\" }\n",
			"name = \"n\"\nvault { token = \"s\" }\nconsul {  }\n"},
	} {
		keys, err := Keys([]byte(c.text))
		at := slices.IndexFunc(keys, func(k Key) bool { return k.Path == c.path && k.Owner == c.owner })
		if err != nil || at < 0 {
			t.Fatalf("%s has no %s of %q: %v", c.text, c.path, c.owner, err)
		}
		if got, err := Without([]byte(c.text), keys[at]); err != nil || string(got) != c.want {
			t.Errorf("got %q and %v, want %q", got, err, c.want)
		}
	}
}
