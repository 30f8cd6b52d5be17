package config

import (
	"cmp"
	"slices"
	"strings"

	"regkeep/tokens"
)

// loginSettings are the settings that one way to log in to Vault needs, and the others that it takes.
type loginSettings struct{ needs, takes []string }

func vaultLogins() map[string]loginSettings {
	const role, mount, jwt = "vault-auth-role", "vault-auth-mount", "vault-jwt-file"
	return map[string]loginSettings{
		tokens.AuthToken:      {nil, []string{"vault-token-file"}},
		tokens.AuthAppRole:    {[]string{"vault-role-id-file", "vault-secret-id-file"}, []string{role, mount, "vault-secret-id-wrapped"}},
		tokens.AuthJWT:        {[]string{jwt}, []string{role, mount}},
		tokens.AuthKubernetes: {[]string{role}, []string{jwt, mount}},
		tokens.AuthCert:       {[]string{"vault-cert-file", "vault-key-file"}, []string{role, mount}},
		tokens.AuthProxy:      {},
	}
}

// Method is the way to log in that is given, or that the other settings imply.
func (v Vault) Method() string {
	if v.Login.RoleIDFile != "" || v.Login.SecretIDFile != "" {
		return cmp.Or(v.Login.Auth, tokens.AuthAppRole)
	}
	return cmp.Or(v.Login.Auth, tokens.AuthToken)
}

// needsVariable reports whether only VAULT_TOKEN could give a login.
func (v Vault) needsVariable() bool { return v.Method() == tokens.AuthToken && v.Login.TokenFile == "" }

// HasVaultLogin reports whether regkeep could log in to Vault even if no token came from there.
func (s *Settings) HasVaultLogin() bool { return s.Vault.Addr != "" && !s.Vault.needsVariable() }

func (s *Settings) checkVault(from origins) error {
	if s.Vault.Login.Auth == "" {
		if err := checkPair(from, "vault-role-id-file", s.Vault.Login.RoleIDFile, "vault-secret-id-file", s.Vault.Login.SecretIDFile); err != nil {
			return err
		}
	}
	method := s.Vault.Method()
	login := vaultLogins()[method]
	for _, name := range login.needs {
		if from[name].blank() {
			return from.errorf("vault-auth", "the %s login needs -%s; give it", method, name)
		}
	}
	for _, name := range []string{"vault-token-file", "vault-role-id-file", "vault-secret-id-file", "vault-secret-id-wrapped", "vault-jwt-file", "vault-auth-role", "vault-auth-mount"} {
		given := !from[name].blank() && (name != "vault-secret-id-wrapped" || s.Vault.Login.SecretIDWrapped)
		// A flag that chooses the method beats the file's settings for another.
		if given && !slices.Contains(slices.Concat(login.needs, login.takes), name) && from[name].level >= from["vault-auth"].level {
			return from.errorf(name, "it means nothing to the %s login; remove it, or choose the login with -vault-auth", method)
		}
	}
	switch {
	case s.Vault.Login.Mount != "" && !tokens.IsVaultPath(s.Vault.Login.Mount):
		return from.errorf("vault-auth-mount", "%q is not a path under auth/; give one such as jwt-nomad", withoutAuth(s.Vault.Login.Mount))
	case method == tokens.AuthCert && s.UsesVault() && !strings.HasPrefix(strings.ToLower(s.Vault.Addr), "https://"):
		return from.errorf("vault-auth", "a certificate is presented only over TLS; give -vault-addr an https address")
	}
	return nil
}
