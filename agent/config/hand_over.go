package config

import (
	"os"
	"path/filepath"
	"slices"

	"regkeep/tokens"
)

// HandOverVariable names a directory with which regkeep setup node -remove prepares a daemon's end.
const HandOverVariable = "REGKEEP_HAND_OVER"

// handOver changes the settings so that nothing new comes to depend on a lease. The agent's slots and
// agent_tokens_file are left to Consul's own configuration. Each name that has a file NAME.token in dir
// follows that file in place of its source, and so its entries move to that token.
func (s *Settings) handOver(dir string) {
	if dir == "" {
		return
	}
	s.AgentTokensFile, s.DefaultSlotWriter = "", ""
	kinds := tokens.SourceKinds()
	isFile := func(kind *tokens.SourceKind) bool { return kind.Keys[0].Name == tokenFile }
	for i := range s.tokens {
		t := &s.tokens[i]
		t.AgentSlots = nil
		name := filepath.Join(dir, t.Name+".token")
		if _, err := os.Lstat(name); err == nil {
			t.Origin = tokens.Origin{Kind: kinds[slices.IndexFunc(kinds, isFile)], Args: []string{name}}
		}
	}
}
