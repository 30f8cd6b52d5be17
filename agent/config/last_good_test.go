package config

import "testing"

func TestTheLastGoodSettingsAreFoundThroughAFileWithATypo(t *testing.T) {
	t.Chdir(t.TempDir())
	const good = `state_dir = "."
consul_login_method = "machines"
consul_bearer_token_file = "jwt"
`
	write(t, "c", good)
	must(t, load(t, Agent, "-config c", nil).Remember())
	for _, typo := range []string{`overlpa = "1m"`, `overlap = "1m`, "overlap = \"1m\ngc = false\n", `token "a" {`, `tokn "a" {}`, "}", "overlap"} {
		write(t, "c", good+typo)
		s, edited := bind(t, Agent, "-config c").Resume(env{}.get, "")
		if s == nil || !edited || s.Tokens()[0].Args[0] != "machines" {
			t.Errorf("%s: got %+v, and edited is %t", typo, s, edited)
		}
	}
	if other, _ := bind(t, Agent, "-config other -state-dir .").Resume(env{}.get, ""); other != nil {
		t.Error("the copy of one file was taken for another")
	}
}
