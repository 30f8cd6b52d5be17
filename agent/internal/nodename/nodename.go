// Package nodename finds out what the Consul agent is called, for settings that are for one node by name.
//
// That is hardest just where it matters: another node's tokens may not ask the agent about itself.
package nodename

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"

	"regkeep/agent/config"
	"regkeep/agent/internal/consulconf"
	"regkeep/registry/consul"
	"regkeep/tokens/secret"
)

// usualDataDir is that of Consul's own packages.
const usualDataDir = "/opt/consul"

// Ask returns the name that the agent itself shows to one of the tokens, or to a caller without one.
func Ask(ctx context.Context, client *consul.Client, tokens []secret.Token) (string, error) {
	for _, token := range tokens {
		if name, err := client.NodeName(ctx, token); !IsRefusal(err) {
			return name, err
		}
	}
	return client.NodeName(ctx, secret.Token{})
}

// IsRefusal reports whether the agent has answered, and would not say.
func IsRefusal(err error) bool {
	return errors.Is(err, consul.ErrDenied) || errors.Is(err, secret.ErrDead)
}

// Guess returns the name that a running agent seems to have, or "". It may be wrong, since the
// agent's files and the host name may have changed since it started.
func Guess(s *config.Settings) string {
	agent, err := consulconf.Find(cmp.Or(s.ConsulDataDir, usualDataDir))
	if err != nil {
		return Configured(s)
	}
	host, _ := os.Hostname() // without one, nothing is known
	return cmp.Or(agent.NodeName(), host)
}

// Configured returns the node_name in Consul's files beside agent_tokens_file, or "". It needs no agent.
func Configured(s *config.Settings) string {
	if s.AgentTokensFile == "" {
		return ""
	}
	var found consulconf.Reading
	dir := filepath.Dir(s.AgentTokensFile)
	entries, _ := os.ReadDir(dir) // what cannot be read names no node
	for _, entry := range entries {
		path, ending := filepath.Join(dir, entry.Name()), filepath.Ext(entry.Name())
		if isSettings := ending == ".hcl" || ending == ".json"; isSettings && path != filepath.Clean(s.File) {
			found.AddFile(path, path)
		}
	}
	return found.NodeName
}
