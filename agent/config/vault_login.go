package config

import (
	"errors"
	"fmt"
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

// vaultMethod is VaultAuth, or what the other settings imply.
func (s *Settings) vaultMethod() string {
	switch {
	case s.VaultAuth != "":
		return s.VaultAuth
	case s.VaultRoleIDFile != "" || s.VaultSecretIDFile != "":
		return tokens.AuthAppRole
	}
	return tokens.AuthToken
}

// needsVaultVariable reports whether only VAULT_TOKEN could give a login.
func (s *Settings) needsVaultVariable() bool {
	return s.vaultMethod() == tokens.AuthToken && s.VaultTokenFile == ""
}

func (s *Settings) vaultLogin() tokens.VaultLogin {
	return tokens.VaultLogin{
		Auth: s.vaultMethod(), Role: s.VaultAuthRole, Mount: s.VaultAuthMount, Token: s.vaultToken, TokenFile: s.VaultTokenFile,
		RoleIDFile: s.VaultRoleIDFile, SecretIDFile: s.VaultSecretIDFile, SecretIDWrapped: s.VaultSecretIDWrapped, AppRoleMount: s.VaultAppRoleMount,
		JWTFile: s.VaultJWTFile, CertFile: s.VaultTLS.CertFile, KeyFile: s.VaultTLS.KeyFile,
	}
}

func (s *Settings) checkVault(from origins) error {
	if s.VaultAuth == "" {
		if err := checkPair(from, "vault-role-id-file", s.VaultRoleIDFile, "vault-secret-id-file", s.VaultSecretIDFile); err != nil {
			return err
		}
	}
	method := s.vaultMethod()
	login := vaultLogins()[method]
	for _, name := range login.needs {
		if from[name].blank() {
			return from.errorAt("vault-auth", fmt.Errorf("the %s login needs -%s; give it", method, name))
		}
	}
	for _, name := range []string{"vault-token-file", "vault-role-id-file", "vault-secret-id-file", "vault-secret-id-wrapped", "vault-jwt-file", "vault-auth-role", "vault-auth-mount"} {
		given := !from[name].blank() && (name != "vault-secret-id-wrapped" || s.VaultSecretIDWrapped)
		// A flag that chooses the method beats the file's settings for another.
		if given && !slices.Contains(slices.Concat(login.needs, login.takes), name) && from[name].level >= from["vault-auth"].level {
			return from.errorAt(name, fmt.Errorf("it means nothing to the %s login; remove it, or choose the login with -vault-auth", method))
		}
	}
	switch {
	case s.VaultAuthMount != "" && !validVaultPath(s.VaultAuthMount):
		return from.errorAt("vault-auth-mount", fmt.Errorf("%q is not a path under auth/; give one such as jwt-nomad", withoutAuth(s.VaultAuthMount)))
	case method == tokens.AuthCert && s.UsesVault() && !strings.HasPrefix(strings.ToLower(s.VaultAddr), "https://"):
		return from.errorAt("vault-auth", errors.New("a certificate is presented only over TLS; give -vault-addr an https address"))
	}
	return nil
}

func validVaultPath(path string) bool {
	parts := strings.Split(strings.Trim(path, "/"), "/")
	return parts[0] != "v1" && !slices.Contains(parts, "") && !slices.Contains(parts, "..") && !strings.ContainsAny(path, " ?#")
}
