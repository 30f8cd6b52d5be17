package config

import (
	"strings"
	"testing"
)

func TestBadLoginsNameTheSettingAndTheRemedy(t *testing.T) {
	t.Chdir(t.TempDir())
	for args, want := range map[string]string{
		"-consul-login-method m":                                           "-consul-login-method: it needs consul_bearer_token_file",
		"-cleanup-consul-bearer-token-file j":                              "-cleanup-consul-bearer-token-file: it needs consul_login_method",
		"-consul-login-method m -token-file t":                             "-token-file and -consul-login-method are alternatives",
		"-consul-login-method m -consul-bearer-token-file j -token-sink j": "-token-sink: it would overwrite the file of -consul-bearer-token-file",
		"-vault-auth aws":                                                  "run Vault Proxy",
		"-vault-auth jwt":                                                  "the jwt login needs -vault-jwt-file",
		"-vault-auth kubernetes":                                           "needs -vault-auth-role",
		"-vault-auth cert":                                                 "needs -vault-cert-file",
		"-vault-auth approle":                                              "needs -vault-role-id-file",
		"-vault-jwt-file j":                                                "-vault-jwt-file: it means nothing to the token login",
		"-vault-secret-id-wrapped":                                         "-vault-secret-id-wrapped: it means nothing",
		"-vault-auth proxy -vault-token-file t":                            "-vault-token-file: it means nothing to the proxy login",
		"-vault-auth jwt -vault-jwt-file j -vault-auth-mount ../sys":       "is not a path under auth/",
	} {
		if _, err := bind(t, Agent, args).Load(env{}.get); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", args, err, want)
		}
	}
}

func TestALoginDisplacesWhatALowerLevelGives(t *testing.T) {
	t.Chdir(t.TempDir())
	write(t, "c", `vault_token_file = "old"`)
	others := env{"CONSUL_HTTP_TOKEN": "other", "CONSUL_HTTP_TOKEN_FILE": "other", "VAULT_TOKEN": "other", "VAULT_ADDR": "http://vault.test"}
	s := load(t, Agent, "-config c -vault-auth PROXY -cleanup-vault-creds a/b -consul-login-method m -consul-bearer-token-file j", others)
	if token := s.Tokens()[0]; token.Args[0] != "m" || !token.Given.IsZero() ||
		!s.Vault.Login.Token.IsZero() || s.Vault.Method() != "proxy" {
		t.Errorf("got %+v", s)
	}
}
