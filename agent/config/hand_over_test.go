package config

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestAHandOverReplacesOnlyTheNamedSourcesAndLeavesTheSlots(t *testing.T) {
	dir := t.TempDir()
	settings, heir := filepath.Join(dir, "regkeep.hcl"), filepath.Join(dir, "registration.token")
	const text = `
		vault_addr        = "https://vault.invalid"
		vault_token_file  = "/vault-token"
		vault_creds       = "consul/creds/registration"
		agent_tokens_file = "/tokens.json"
		token "agent" {
			vault_creds = "consul/creds/agent"
			agent_slots = ["agent"]
		}`
	if err := errors.Join(os.WriteFile(settings, []byte(text), 0o600), os.WriteFile(heir, nil, 0o600)); err != nil {
		t.Fatal(err)
	}
	getenv := func(name string) string { return map[string]string{HandOverVariable: dir}[name] }
	s, err := loaderOf(settings).Load(getenv)
	if err != nil {
		t.Fatal(err)
	}
	if got := s.Token("registration"); got.Leased() || !slices.Equal(got.Args, []string{heir}) {
		t.Errorf("the registration token has %v", got.Args)
	}
	if !s.Token("agent").Leased() || len(s.SlotNames()) > 0 || s.AgentTokensFile != "" {
		t.Errorf("the agent's token has %+v, and its file is %q", s.Token("agent"), s.AgentTokensFile)
	}
}
