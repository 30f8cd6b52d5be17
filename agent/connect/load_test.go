package connect

import (
	"flag"
	"os"
	"strings"
	"testing"

	"regkeep/agent/config"
	"regkeep/tokens"
	"regkeep/tokens/secret"
)

type env map[string]string

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t *testing.T, path, content string) {
	t.Helper()
	must(t, os.WriteFile(path, []byte(content), 0o600))
}

// load returns the daemon's settings for a command line and an environment.
func load(t *testing.T, args string, e env) *config.Settings {
	t.Helper()
	fs := flag.NewFlagSet("", flag.ContinueOnError)
	loader := config.Bind(fs, config.Agent)
	must(t, fs.Parse(strings.Fields(args)))
	s, err := loader.Load(func(name string) string { return e[name] })
	must(t, err)
	return s
}

func consulEndpoint(t *testing.T, s *config.Settings) Endpoint {
	t.Helper()
	e, err := Network{}.Endpoint(s.Consul.Server)
	must(t, err)
	return e
}

func borrowFirst(t *testing.T, s *config.Settings) (secret.Token, error) {
	t.Helper()
	var issuers tokens.Issuers
	if s.UsesVault() {
		vault, err := Network{}.Vault(s.Vault, nil, nil)
		must(t, err)
		issuers.Vault = vault
	}
	token, _, err := tokens.Borrow(t.Context(), s.Tokens()[0].Source("", issuers), anyToken{}.Verify)
	return token, err
}
