package config

import (
	"cmp"
	"fmt"
	"net/http"
	"strings"
	"sync"

	nomadapi "github.com/hashicorp/nomad/api"
	vaultapi "github.com/hashicorp/vault/api"

	"regkeep/registry/consul"
	"regkeep/tokens/secret"
)

// Consul returns the local agent. It adds no Consul token to requests.
func (s *Settings) Consul() (Endpoint, error) { return s.consulEndpoint(false) }

// ConsulClient returns a client for the local agent.
func (s *Settings) ConsulClient(readOnly bool) (*consul.Client, error) {
	budget := cmp.Or(s.ConsulBudget, consul.NewCommandBudget())
	t, err := s.consul().connect(false, budget.Size())
	if err != nil {
		return nil, err
	}
	return consul.New(consul.Options{
		URL: t.addr.url, Transport: t, Namespace: s.ConsulNamespace, Partition: s.ConsulPartition, ReadOnly: readOnly,
		Budget: budget,
	})
}

// ConsulAnonymous is Consul without regkeep's client certificate or basic
// authentication, for requests made on behalf of others.
func (s *Settings) ConsulAnonymous() (Endpoint, error) { return s.consulEndpoint(true) }

func (s *Settings) consulEndpoint(anonymous bool) (Endpoint, error) {
	t, err := s.consul().connect(anonymous, maxConnections)
	if err != nil {
		return Endpoint{}, err
	}
	u := *t.addr.url
	return Endpoint{URL: &u, Address: withoutAuth(s.ConsulAddr), Transport: t}, nil
}

// Nomad returns nil and no error when no address is set.
func (s *Settings) Nomad() (*nomadapi.Client, error) {
	if s.NomadAddr == "" {
		return nil, nil
	}
	t, err := s.nomad().connect(false, maxConnections)
	if err != nil {
		return nil, err
	}
	return nomadapi.NewClient(&nomadapi.Config{
		Address: t.addr.url.String(), Region: s.NomadRegion,
		HttpClient: httpClient(&nomadTransport{transport: t, file: s.NomadTokenFile, token: s.nomadToken}),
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
	req.URL.Path, req.URL.RawPath = n.addr.url.Path+req.URL.Path, n.addr.url.EscapedPath()+req.URL.EscapedPath()
	return n.transport.RoundTrip(req)
}

// Vault returns a client without a token, or nil and no error when no token
// comes from Vault.
func (s *Settings) Vault() (*vaultapi.Client, error) {
	if !s.usesVault() {
		return nil, nil
	}
	return s.vaultClient()
}

func (s *Settings) vaultClient() (*vaultapi.Client, error) {
	t, err := s.vault().connect(false, maxConnections)
	if err != nil {
		return nil, err
	}
	client, err := vaultapi.NewClient(&vaultapi.Config{Address: t.addr.url.String(), HttpClient: httpClient(t), DisableRedirects: true})
	if err != nil {
		return nil, fmt.Errorf("a VAULT_* variable is not valid: %s; correct or unset it", strings.Join(strings.Fields(err.Error()), " "))
	}
	client.ClearToken()
	client.ClearNamespace()
	if s.VaultNamespace != "" {
		client.SetNamespace(s.VaultNamespace)
	}
	return client, nil
}
