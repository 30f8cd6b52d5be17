// Package connect makes the clients of Consul, Nomad and Vault, and the sources of tokens, that
// the settings describe. Making one contacts no server.
//
// The clients read certificates and token files again when those change, follow no redirect, and
// have no overall time-out: callers set one for each request.
//
// Vault's library reads the process's VAULT_* variables whenever a client is made. Their values
// are overridden, but a malformed one is an error.
package connect

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"

	"github.com/hashicorp/go-hclog"
	nomadapi "github.com/hashicorp/nomad/api"
	vaultapi "github.com/hashicorp/vault/api"

	"regkeep/agent/config"
	"regkeep/registry/consul"
	"regkeep/registry/nomad"
	"regkeep/tokens"
	"regkeep/tokens/secret"
)

// Network makes clients. The zero value suits a command that runs once.
type Network struct {
	// Budget, if set, is shared by all the clients of Consul.
	Budget *consul.Budget
	// StandIn, if set, answers every request in place of the servers. It is for tests.
	StandIn http.RoundTripper
}

// Consul returns a client of the local agent.
func (n Network) Consul(c config.Consul, readOnly bool) (*consul.Client, error) {
	budget := cmp.Or(n.Budget, consul.NewCommandBudget())
	t, err := n.newTransport(c.Server, budget.Size())
	if err != nil {
		return nil, err
	}
	return consul.New(consul.Options{
		URL: t.addr.URL, Transport: t, Namespace: c.Namespace, Partition: c.Partition, ReadOnly: readOnly, Budget: budget,
		Node: c.NodeName,
	})
}

// Endpoint returns the way to a server for requests that are passed on. It adds no token to them.
func (n Network) Endpoint(srv config.Server) (Endpoint, error) {
	t, err := n.newTransport(srv, maxConnections)
	if err != nil {
		return Endpoint{}, err
	}
	return Endpoint{URL: new(*t.addr.URL), Address: srv.Addr, Transport: t}, nil
}

// AnonymousEndpoint is Endpoint without regkeep's client certificate or password, for requests
// that are made on behalf of others.
func (n Network) AnonymousEndpoint(srv config.Server) (Endpoint, error) {
	srv.Auth, srv.TLS.CertFile, srv.TLS.KeyFile = secret.Token{}, "", ""
	return n.Endpoint(srv)
}

// Nomad returns nil and no error if Nomad is not consulted.
func (n Network) Nomad(c config.Nomad) (*nomad.Client, error) {
	if c.Addr == "" {
		return nil, nil
	}
	client, err := n.nomadAPI(c)
	if err != nil {
		return nil, err
	}
	return nomad.New(client, c.NodeID), nil
}

func (n Network) nomadAPI(c config.Nomad) (*nomadapi.Client, error) {
	t, err := n.newTransport(c.Server, maxConnections)
	if err != nil {
		return nil, err
	}
	return nomadapi.NewClient(&nomadapi.Config{
		Address: t.addr.URL.String(), Region: c.Region,
		HttpClient: httpClient(&nomadTransport{transport: t, file: c.TokenFile, token: c.Token}),
	})
}

// nomadTransport adds the token, and the path prefix that Nomad's client drops.
type nomadTransport struct {
	*transport
	file string

	tokenMu sync.Mutex
	token   secret.Token // from the file, the last that could be read
}

func (n *nomadTransport) currentToken() (secret.Token, error) {
	n.tokenMu.Lock()
	defer n.tokenMu.Unlock()
	if n.file != "" {
		token, err := secret.ReadFile(n.file)
		if err == nil {
			n.token = token
		} else if n.token.IsZero() {
			// An anonymous request would get lists that are filtered in silence.
			return token, fmt.Errorf("-nomad-token-file: %w; put a Nomad token there, readable by this user", err)
		}
	}
	return n.token, nil
}

func (n *nomadTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	token, err := n.currentToken()
	if err != nil {
		return refuse(req, err)
	}
	req = req.Clone(req.Context())
	if !token.IsZero() {
		req.Header.Set("X-Nomad-Token", token.Reveal())
	}
	req.URL.Path, req.URL.RawPath = n.addr.URL.Path+req.URL.Path, n.addr.URL.EscapedPath()+req.URL.EscapedPath()
	return n.transport.RoundTrip(req)
}

// vaultAPI returns a client without a token.
func (n Network) vaultAPI(c config.Vault) (*vaultapi.Client, error) {
	t, err := n.newTransport(c.Server, maxConnections)
	if err != nil {
		return nil, err
	}
	client, err := vaultapi.NewClient(&vaultapi.Config{
		Address: t.addr.URL.String(), HttpClient: httpClient(t), DisableRedirects: true,
	})
	if err != nil {
		return nil, config.BadSetup("a VAULT_* variable is not valid: %s; correct or unset it", oneLine(err))
	}
	client.ClearToken()
	client.ClearNamespace()
	if c.Namespace != "" {
		client.SetNamespace(c.Namespace)
	}
	return client, nil
}

// VaultReader returns a client with the token of VAULT_TOKEN or of the token file. It makes no login.
func (n Network) VaultReader(c config.Vault) (*vaultapi.Client, error) {
	client, err := n.vaultAPI(c)
	token := c.Login.Token
	if err == nil && c.Login.TokenFile != "" {
		token, err = secret.ReadFile(c.Login.TokenFile)
	}
	if err != nil {
		return nil, err
	}
	client.SetToken(token.Reveal())
	return client, nil
}

// ReachVault returns nil if Vault answers, even if it is sealed.
func (n Network) ReachVault(c config.Vault) error {
	client, err := n.vaultAPI(c)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), dialTimeout)
	defer cancel()
	if _, err := client.Sys().SealStatusWithContext(ctx); err != nil {
		return fmt.Errorf("%.300s", oneLine(err))
	}
	return nil
}

func oneLine(err error) string { return strings.Join(strings.Fields(err.Error()), " ") }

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
