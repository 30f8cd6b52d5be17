package config

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
)

func TestFilesPastALimitAreRefused(t *testing.T) {
	t.Chdir(t.TempDir())
	many := func(text string) string { return strings.Repeat(text, (maxFileSize-100)/len(text)) }
	for _, c := range []struct{ file, want string }{
		{"adopt = " + many("["), "nested deeper"},
		{"adopt = " + many(`"${`), "nested deeper"},
		{`{"adopt": ` + many("["), "nested deeper"},
		{`{"gc": x, "adopt": ` + many("["), "not valid JSON"},
		{`{"gc": "${` + many("[") + `"}`, "give true or false"},
		{"gc = " + many("!") + "true", "brackets and operators"},
		{"gc = " + many("true?true:") + "true", "brackets and operators"},
		{"adopt = [1]" + many("[0]"), "brackets and operators"},
		{`on_rotate = "` + many("%{if true}") + `"`, "brackets and operators"},
		{"adopt = [" + many("1,") + "]", "words and signs"},
		{`{"adopt": [` + many("1,") + "1]}", "words and signs"},
		{"max_deletes = 1e9999999", "a number is past"},
		{"max_deletes = 1e-9999999", "a number is past"},
		{"max_deletes = " + many("9"), "a number is past"},
		{`{"max_deletes": 1e9999999}`, "a number is past"},
		{`max_deletes = ("1e9999999") + 1`, "anything but numbers"},
		{`max_deletes = [1]["1e9999999"]`, "an index"},
		{"max_deletes = 1" + strings.Repeat(" * 1e99", 100), "a computed value"},
		{"adopt = [for a in [1, 2] : [for b in [1, 2] : b]]", "a computed value"},
		{`on_rotate = "%{for a in [1, 2]}%{for b in [1, 2]}x%{endfor}%{endfor}"`, "a computed value"},
		{"adopt = [for a in [" + strings.Repeat("1,", 5000) + `] : "x"]`, "a computed value"},
		{many("k") + " = 1", "unknown key"},
		{many("#") + strings.Repeat("#", 101), "larger than the limit"},
	} {
		write(t, "c", c.file)
		_, err := bind(t, Agent, "-config c").Load(env{}.get)
		if err == nil || !strings.Contains(err.Error(), c.want) || len(err.Error()) > 300 {
			t.Errorf("%.40q: got %.400v, want a short line with %q", c.file, err, c.want)
		}
	}
}

func TestLongListsAndSimpleExpressionsAreTaken(t *testing.T) {
	t.Chdir(t.TempDir())
	var patterns strings.Builder
	for i := range 25_000 {
		fmt.Fprintf(&patterns, "  \"legacy-[%d]/*\",\n", i)
	}
	write(t, "c", "exclude = [\n"+patterns.String()+"]\n"+`
		adopt       = [for team in ["a", "b"] : "${team}-*" if team != "b"]
		max_deletes = 2 * (1e2 + 50)
		overlap     = "${5 * 60}s"
		gc          = !true
		on_rotate   = <<-END
		  test -s "$${TOKEN}" && reload
		END
	`)
	s := load(t, Agent, "-config c", nil)
	if len(s.Rules.Exclude) != 25_000 || !slices.Equal(s.Rules.Adopt, []string{"a-*"}) || s.Rules.MaxDeletes != 300 || s.Overlap != 5*time.Minute || s.GC ||
		s.Tokens()[0].OnRotate != `test -s "${TOKEN}" && reload` {
		t.Errorf("got %d exclusions, %q, %d, %s, %t and %q", len(s.Rules.Exclude), s.Rules.Adopt, s.Rules.MaxDeletes, s.Overlap, s.GC, s.Tokens()[0].OnRotate)
	}
}

func TestAProtectionThatIsNotInForceIsLogged(t *testing.T) {
	t.Chdir(t.TempDir())
	for _, c := range []struct {
		addr string
		skip bool
		want string
	}{
		{"https://localhost:1", false, ""},
		{"http://localhost:1", false, "c:1: consul_ca_file has no effect, since -consul-addr is an http address"},
		{"https://localhost:1", true, "since CONSUL_HTTP_SSL_VERIFY turns verification off"},
	} {
		s := defaults()
		s.Consul.Addr, s.Consul.TLS = c.addr, TLS{CAFile: "ca", SkipVerify: c.skip}
		got := strings.Join(s.findWarnings(origins{
			"consul-ca-file":         {level: fromFile, where: "c:1: consul_ca_file", values: []string{"ca"}},
			"consul-tls-skip-verify": {level: fromEnv, where: consulVerifyEnv},
		}, nil), "\n")
		if !strings.Contains(got, c.want) || c.want == "" && got != "" {
			t.Errorf("%+v: got %q", c, got)
		}
	}
	var logged strings.Builder
	load(t, Cleanup, "-exclude a,b", nil).LogWarnings(hclog.New(&hclog.LoggerOptions{Output: &logged}))
	if !strings.Contains(logged.String(), "is one pattern") {
		t.Errorf("the log is %q", logged.String())
	}
}
