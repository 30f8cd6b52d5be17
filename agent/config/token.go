package config

import (
	"slices"
	"strings"
	"time"

	"regkeep/registry"
	"regkeep/tokens"
)

// Token is the settings of one named token. The rows below say what each field means.
type Token struct {
	Name string
	File string // the file in config_dir that has its block; empty for any other token
	tokens.Origin
	Schedule

	TokenSink, TokenSinkGroup, TokenSinkTemplate string
	OnRotate                                     string
	AgentSlots                                   []string
	ServicesDir, GatewayKeyFile                  string
	AdoptServices                                []string
	ExtendWorkloads                              bool

	// These are for its policy alone: the services in Consul's configuration that it covers,
	// and existing Consul policies that it gets too.
	Services, Policies []string
}

// useKeys put one token to use outside regkeep, or have entries on it. Each is also a flat setting
// and a flag, for the registration token.
func (t *Token) useKeys() []setting {
	return []setting{
		{"token-sink", path{text{&t.TokenSink}, written}, daemon, "",
			"write each new registration token to `FILE`, atomically and with mode 0600"},
		{"token-sink-group", text{&t.TokenSinkGroup}, daemon, "", "give the sink the `GROUP` and mode 0640"},
		{"token-sink-template", template{&t.TokenSinkTemplate}, daemon, "",
			"write `TEXT` to the sink, with {token} replaced by the token"},
		{"on-rotate", text{&t.OnRotate}, daemon, "",
			"run the shell `COMMAND` for each new registration token; the old one is kept until it succeeds"},
		{"agent-slots", slots{list{&t.AgentSlots}}, daemon, "",
			"put each new registration token in the Consul agent's `SLOT`, such as agent or default; repeatable"},
		{"services-dir", path{text{&t.ServicesDir}, directory}, daemon, "",
			"register the Consul service definition files in `DIR`"},
		{"gateway-key-file", file(&t.GatewayKeyFile), daemon, "",
			"the `FILE` with the key that the gateway swaps for the current token"},
		{"adopt-services", list{&t.AdoptServices}, daemon, "",
			"as -adopt, for services whose name matches `GLOB`; repeatable"},
	}
}

// blockOnlyKeys have no flat form.
func (t *Token) blockOnlyKeys() []setting {
	return []setting{
		{"extend-workloads", toggle{&t.ExtendWorkloads}, daemon, "", ""},
		{"services", serviceNames{list{&t.Services}}, daemon, "", ""},
		{"policies", policyNames{list{&t.Policies}}, daemon, "", ""},
	}
}

// Schedule says when a token is replaced, and when the old one ends.
type Schedule struct{ RotateEvery, Overlap time.Duration }

// scheduleKeys are also flat settings and flags, for every token that does not have them in its block.
func (s *Schedule) scheduleKeys() []setting {
	return []setting{
		{"rotate-every", duration{&s.RotateEvery}, daemon, "",
			"replace a token from Vault or a Consul login at least once every `DURATION`"},
		{"overlap", duration{&s.Overlap}, daemon, "",
			"let a replaced token live for `DURATION` after its entries have moved, cut to fit the lease"},
	}
}

// PerService reports whether each adopted service has a token of its own.
func (t Token) PerService() bool { return strings.Contains(t.VaultCreds(), tokens.ServicePlaceholder) }

// Tokens lists the named tokens: the main file's blocks in their order, those of the flat settings,
// and those of config_dir. Where there is no other token for entries, the registration token is
// listed even without a source, as for a cluster without ACLs. The caller must not change the list.
func (s *Settings) Tokens() []Token { return s.tokens }

// Token returns the settings of one name. They are empty, but for the name, if there is none such.
func (s *Settings) Token(name string) Token {
	if i := s.index(name); i >= 0 {
		return s.tokens[i]
	}
	return Token{Name: name}
}

func (s *Settings) index(name string) int {
	return slices.IndexFunc(s.tokens, func(t Token) bool { return t.Name == name })
}

// CleanupToken names the token that reads the node, removes orphans and sets the agent's
// slots: the cleanup token, or else the registration token, or else the first block
// that has one token. It is "" if there is none, which Load refuses.
func (s *Settings) CleanupToken() string {
	single := slices.IndexFunc(s.tokens, func(t Token) bool { return !t.PerService() })
	for _, i := range []int{s.index(registry.CleanupRole), s.index(registry.RegistrationRole), single} {
		if i >= 0 {
			return s.tokens[i].Name
		}
	}
	return ""
}

// UsesVault reports whether any token comes from Vault.
func (s *Settings) UsesVault() bool { return s.uses(tokens.ByVault) }

func (s *Settings) uses(issuer tokens.IssuerKind) bool {
	return slices.ContainsFunc(s.tokens, func(t Token) bool { return t.Issued(issuer) })
}

// ExtendsWorkloads reports whether any block does.
func (s *Settings) ExtendsWorkloads() bool {
	return slices.ContainsFunc(s.tokens, func(t Token) bool { return t.ExtendWorkloads })
}

// SlotNames says which named token goes in each of the agent's slots.
func (s *Settings) SlotNames() map[string]string {
	names := map[string]string{}
	for _, t := range s.tokens {
		for _, slot := range t.AgentSlots {
			names[slot] = t.Name
		}
	}
	return names
}
