package connect

import (
	"github.com/hashicorp/go-hclog"

	"regkeep/agent/config"
	"regkeep/tokens"
)

// ConsulLogins returns the issuer of the tokens that come from Consul's auth methods. The store may be nil.
func (n Network) ConsulLogins(c config.Consul, store *tokens.Store) (*tokens.ConsulAuth, error) {
	client, err := n.Consul(c, false) // a dry run takes leases too
	if err != nil {
		return nil, err
	}
	return tokens.NewConsulAuth(client, store), nil
}

// Vault returns a login to Vault, which is made when it is first needed. The store may be nil.
func (n Network) Vault(c config.Vault, store *tokens.Store, log hclog.Logger) (*tokens.Vault, error) {
	client, err := n.vaultAPI(c)
	if err != nil {
		return nil, err
	}
	login := c.Login
	login.Auth, login.CertFile, login.KeyFile = c.Method(), c.TLS.CertFile, c.TLS.KeyFile
	return tokens.NewVault(client, login, store, log), nil
}

// OneShotIssuers returns the issuers for a command that runs once, perhaps beside the daemon.
func (n Network) OneShotIssuers(s *config.Settings, log hclog.Logger) (issuers tokens.Issuers, err error) {
	issuers.Consul, err = n.ConsulLogins(s.Consul, nil)
	if err != nil || !s.UsesVault() {
		return issuers, err
	}
	issuers.Vault, err = n.Vault(s.Vault, nil, log)
	if err != nil {
		return issuers, err
	}
	issuers.Vault.OneShot(s.StateDir)
	if s.SpendCredential {
		issuers.Vault.SpendCredential()
	}
	return issuers, nil
}
