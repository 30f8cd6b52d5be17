package config

import (
	"slices"

	"github.com/hashicorp/go-hclog"

	"regkeep/registry"
	"regkeep/tokens"
)

func (s *Settings) usesVault() bool {
	return slices.ContainsFunc(s.Tokens(), func(t Token) bool { return t.VaultCreds != "" })
}

// Sources is TokenSources for the registration and the cleanup token. Cleanup is nil when
// the registration token serves for both.
func (s *Settings) Sources(store *tokens.Store, log hclog.Logger) (registration, cleanup tokens.Source, vault *tokens.Vault, err error) {
	sources, err := s.TokenSources(store, log)
	if err != nil {
		return nil, nil, nil, err
	}
	registration = sources.ByName[registry.RegistrationRole]
	if registration == nil {
		registration = s.source(Token{}, sources)
	}
	if name := s.CleanupToken(); name != registry.RegistrationRole {
		cleanup = sources.ByName[name]
	}
	return registration, cleanup, sources.Vault, nil
}

// TokenSources says where each named token comes from, and who issues them.
type TokenSources struct {
	ByName map[string]tokens.Source // without the blocks that have a token for each service
	Vault  *tokens.Vault            // nil if no login is needed
	Consul *tokens.ConsulAuth
}

// TokenSources takes nil for no store. Nothing is read or requested yet.
func (s *Settings) TokenSources(store *tokens.Store, log hclog.Logger) (TokenSources, error) {
	// A dry run takes leases too, so this client is never read-only.
	logins, err := s.ConsulClient(false)
	if err != nil {
		return TokenSources{}, err
	}
	sources := TokenSources{ByName: map[string]tokens.Source{}, Consul: tokens.NewConsulAuth(logins, store)}
	// The leases of a name that has left the settings are still renewed, and then revoked.
	if s.usesVault() || s.VaultAddr != "" && !s.needsVaultVariable() && store != nil && store.HasVaultLeases() {
		client, err := s.vaultClient()
		if err != nil {
			return TokenSources{}, err
		}
		sources.Vault = tokens.NewVault(client, s.vaultLogin(), store, log)
	}
	for _, t := range s.Tokens() {
		if !t.PerService() {
			sources.ByName[t.Name] = s.source(t, sources)
		}
	}
	if log != nil {
		s.logWarnings(log)
	}
	return sources, nil
}

// OneShot prepares the Vault login, which may be nil, for a command that runs once.
func (s *Settings) OneShot(vault *tokens.Vault) {
	vault.OneShot(s.StateDir)
	if s.SpendCredential {
		vault.SpendCredential()
	}
}

func (s *Settings) source(t Token, issuers TokenSources) tokens.Source {
	switch {
	case t.TokenFile != "":
		return tokens.File(t.TokenFile)
	case t.VaultCreds != "":
		return issuers.Vault.Creds(t.VaultCreds)
	case t.ConsulLoginMethod != "":
		return issuers.Consul.Login(t.Name, t.ConsulLoginMethod, t.ConsulBearerTokenFile)
	case s.consulToken.IsZero():
		return tokens.Static("none", s.consulToken)
	}
	return tokens.Static("CONSUL_HTTP_TOKEN", s.consulToken)
}

func (s *Settings) logWarnings(log hclog.Logger) {
	if s.RotateEvery > 0 && !slices.ContainsFunc(s.Tokens(), Token.Leased) {
		log.Warn("-rotate-every has no effect, since no token comes from Vault or a Consul login")
	}
	for _, warning := range s.warnings {
		log.Warn("a setting does not protect what it seems to", "detail", warning)
	}
}

// Sink returns nil for a token without a token_sink.
func (t Token) Sink() tokens.Sink {
	if t.TokenSink == "" {
		return nil
	}
	return tokens.FileSink{Path: t.TokenSink, Template: t.TokenSinkTemplate, Group: t.TokenSinkGroup}
}
