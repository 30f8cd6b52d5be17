// Package nodename finds out what the Consul agent is called, for settings that are for one node by name.
//
// That is hardest just where it matters: another node's tokens may not ask the agent about itself.
package nodename

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/hashicorp/hcl"

	"regkeep/agent/config"
	"regkeep/registry/consul"
	"regkeep/tokens/secret"
	"regkeep/tokens/textfile"
)

const maxFileSize = 4 << 20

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

// Guess returns the name that the agent seems to have, or "". It may be wrong: a flag beats
// Consul's files, and the catalog lags behind a change of name.
func Guess(ctx context.Context, client *consul.Client, s *config.Settings, tokens []secret.Token) string {
	if name := Configured(s); name != "" || s.ConsulDataDir == "" {
		return name
	}
	id, err := textfile.Read(filepath.Join(s.ConsulDataDir, "node-id"), maxFileSize)
	if err != nil {
		return ""
	}
	for _, token := range tokens {
		if name, _ := client.NodeWithID(ctx, token, strings.TrimSpace(string(id))); name != "" {
			return name
		}
	}
	return ""
}

// Configured returns the node_name in Consul's files beside agent_tokens_file, or "". It needs no agent.
func Configured(s *config.Settings) (name string) {
	if s.AgentTokensFile == "" {
		return ""
	}
	dir := filepath.Dir(s.AgentTokensFile)
	entries, _ := os.ReadDir(dir) // what cannot be read names no node
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		isConsuls := path != filepath.Clean(s.File) && (filepath.Ext(path) == ".hcl" || filepath.Ext(path) == ".json")
		if !isConsuls {
			continue
		}
		if found := nameIn(path); found != "" {
			name = found // as in Consul, a later file beats an earlier one
		}
	}
	return name
}

func nameIn(path string) string {
	defer func() { _ = recover() }() // the parser panics on some malformed text
	var content struct {
		NodeName string `hcl:"node_name"`
	}
	if text, err := textfile.Read(path, maxFileSize); err != nil || hcl.Unmarshal(text, &content) != nil {
		return ""
	}
	return strings.TrimSpace(content.NodeName)
}
