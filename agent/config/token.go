package config

import (
	"slices"
	"strings"
	"time"

	"regkeep/registry"
	"regkeep/tokens"
	"regkeep/tokens/secret"
)

// Token is the settings of one named token: a token block, or the flat settings that
// are short for one. The table says what each field means.
type Token struct {
	Name string
	tokenSource
	// Given is the token of CONSUL_HTTP_TOKEN, which serves if there is no other source.
	Given secret.Token

	RotateEvery, Overlap time.Duration

	TokenSink, TokenSinkGroup, TokenSinkTemplate string
	OnRotate                                     string
	AgentSlots                                   []string

	ServicesDir, GatewayKeyFile string
	AdoptServices               []string
	ExtendWorkloads             bool
}

// tokenSource says where a token comes from. At most one kind is set.
type tokenSource struct {
	TokenFile, VaultCreds                    string
	ConsulLoginMethod, ConsulBearerTokenFile string
}

// Leased reports whether regkeep itself replaces and revokes the tokens.
func (t tokenSource) Leased() bool { return t.VaultCreds != "" || t.ConsulLoginMethod != "" }

// PerService reports whether each adopted service has a token of its own.
func (t tokenSource) PerService() bool {
	return strings.Contains(t.VaultCreds, tokens.ServicePlaceholder)
}

// cleanupPrefix turns one of sourceKeys into the flat setting for the cleanup token.
const cleanupPrefix = "cleanup-"

func sourceKeys() []string {
	return []string{"token-file", "vault-creds", "consul-login-method", "consul-bearer-token-file"}
}

// flatSources returns those of the registration and the cleanup token.
func (s *Settings) flatSources() (registration, cleanup tokenSource) {
	return tokenSource{s.TokenFile, s.VaultCreds, s.ConsulLoginMethod, s.ConsulBearerTokenFile},
		tokenSource{s.CleanupTokenFile, s.CleanupVaultCreds, s.CleanupConsulLoginMethod, s.CleanupConsulBearerTokenFile}
}

// blockKeys lists the keys of a token block. Each but the last is also a flat setting, with the
// same form and for the same commands.
func blockKeys(t *Token) []setting {
	values := map[string]value{
		"token-file": text{&t.TokenFile}, "vault-creds": text{&t.VaultCreds},
		"consul-login-method": text{&t.ConsulLoginMethod}, "consul-bearer-token-file": text{&t.ConsulBearerTokenFile},
		"rotate-every": duration{&t.RotateEvery}, "overlap": duration{&t.Overlap},
		"token-sink": text{&t.TokenSink}, "token-sink-group": text{&t.TokenSinkGroup}, "token-sink-template": template{&t.TokenSinkTemplate},
		"on-rotate": text{&t.OnRotate}, "agent-slots": slots{list{&t.AgentSlots}},
		"services-dir": text{&t.ServicesDir}, "gateway-key-file": text{&t.GatewayKeyFile}, "adopt-services": list{&t.AdoptServices},
	}
	var rows []setting
	for _, row := range table(defaults()) {
		row.value = values[row.name]
		if row.value != nil {
			rows = append(rows, row)
		}
	}
	return append(rows, setting{name: "extend-workloads", value: toggle{&t.ExtendWorkloads}, commands: []Command{Agent, Doctor}})
}

// useKeys are the keys that put a token to use outside regkeep, or have entries on it.
func useKeys() []string {
	return []string{"token-sink", "token-sink-group", "token-sink-template", "on-rotate", "agent-slots", "services-dir", "gateway-key-file", "adopt-services"}
}

// Tokens lists the named tokens: the blocks in their order, and then those of the flat
// settings. Where there is no other token for entries, the registration token is listed
// even without a source, as for a cluster without ACLs.
func (s *Settings) Tokens() []Token {
	list := slices.Clone(s.blocks)
	registration, cleanup := s.flatSources()
	hasSource := registration != tokenSource{} || !s.consulToken.IsZero()
	if hasSource || !slices.ContainsFunc(list, func(t Token) bool { return t.Name != registry.CleanupRole }) {
		list = append(list, Token{
			Name: registry.RegistrationRole, tokenSource: registration, Given: s.consulToken,
			RotateEvery: s.RotateEvery, Overlap: s.Overlap,
			TokenSink: s.TokenSink, TokenSinkGroup: s.TokenSinkGroup, TokenSinkTemplate: s.TokenSinkTemplate, OnRotate: s.OnRotate,
			AgentSlots: s.AgentSlots, ServicesDir: s.ServicesDir, GatewayKeyFile: s.GatewayKeyFile, AdoptServices: s.AdoptServices,
		})
	}
	if cleanup != (tokenSource{}) {
		list = append(list, Token{Name: registry.CleanupRole, tokenSource: cleanup, RotateEvery: s.RotateEvery, Overlap: s.Overlap})
	}
	return list
}

// Token returns the settings of one name. They are empty, but for the name, if there is none such.
func (s *Settings) Token(name string) Token {
	for _, t := range s.Tokens() {
		if t.Name == name {
			return t
		}
	}
	return Token{Name: name}
}

func hasName(list []Token, name string) bool {
	return slices.ContainsFunc(list, func(t Token) bool { return t.Name == name })
}

// CleanupToken names the token that reads the node, removes orphans and sets the agent's
// slots: the cleanup token, or else the registration token, or else the first block
// that has one token. It is "" if there is none, which Load refuses.
func (s *Settings) CleanupToken() string {
	list := s.Tokens()
	for _, name := range []string{registry.CleanupRole, registry.RegistrationRole} {
		if hasName(list, name) {
			return name
		}
	}
	for _, t := range list {
		if !t.PerService() {
			return t.Name
		}
	}
	return ""
}

// ExtendsWorkloads reports whether any block does.
func (s *Settings) ExtendsWorkloads() bool {
	return slices.ContainsFunc(s.blocks, func(t Token) bool { return t.ExtendWorkloads })
}

// SlotNames says which named token goes in each of the agent's slots.
func (s *Settings) SlotNames() map[string]string {
	names := map[string]string{}
	for _, t := range s.Tokens() {
		for _, slot := range t.AgentSlots {
			names[slot] = t.Name
		}
	}
	return names
}
