package cluster

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"
)

// Options shape a cluster. The zero value is one server and one client agent,
// with ACLs on and default deny.
type Options struct {
	Servers, Clients int
	NoACLs           bool
	// AgentPolicy replaces [AgentPolicy] for the client agents' own tokens.
	AgentPolicy func(node string) string
	// Config is extra HCL by node name: server-1, client-1 and so on.
	Config map[string]string
	// Pinned names client agents that run the pinned Consul, whatever CONSUL_BIN says.
	Pinned []string
	// Partitions puts a relay before each server, for [Cluster.Partition].
	Partitions bool
}

// Cluster is a Consul datacenter, dc1, in a sandbox.
type Cluster struct {
	*Sandbox
	Servers, Clients []*Agent
	// Agent is the first client agent, beside which regkeep runs by default.
	Agent *Agent
	// Root is the management token, for setting up and looking on. Never give it to regkeep.
	Root    string
	Version Version

	network *network // nil without [Options.Partitions]
}

// Start returns a cluster whose client agents have synced with the catalog.
func Start(t TB, opts Options) *Cluster {
	t.Helper()
	s := NewSandbox(t)
	consul, err := consulTool()
	s.must(err)
	c := &Cluster{Sandbox: s, Version: consul.version}
	if !opts.NoACLs {
		c.Root = s.Secret("the Consul management token", UUID())
	}
	if opts.Partitions {
		c.network = &network{}
	}

	for i := range cmp.Or(opts.Servers, 1) {
		server := c.newAgent(fmt.Sprintf("server-%d", i+1), opts)
		server.Token.Secret = c.Root
		if opts.Partitions {
			c.relayTo(server)
		}
		c.Servers = append(c.Servers, server)
	}
	for _, server := range c.Servers {
		server.Start()
	}
	c.WaitForLeader()

	agentPolicy := opts.AgentPolicy
	if agentPolicy == nil {
		agentPolicy = AgentPolicy
	}
	for i := range cmp.Or(opts.Clients, 1) {
		client := c.newAgent(fmt.Sprintf("client-%d", i+1), opts)
		if !opts.NoACLs {
			client.Token = c.Mint(agentPolicy(client.Node))
		}
		client.Start()
		c.Clients = append(c.Clients, client)
	}
	for _, client := range c.Clients {
		client.WaitSynced()
	}
	c.Agent = c.Clients[0]
	return c
}

// Server returns a server that is running, and if possible one that is not cut off.
func (c *Cluster) Server() *Agent {
	c.t.Helper()
	if i := slices.IndexFunc(c.Servers, func(a *Agent) bool { return a.Running() && !a.isCutOff() }); i >= 0 {
		return c.Servers[i]
	}
	i := slices.IndexFunc(c.Servers, (*Agent).Running)
	if i < 0 {
		c.t.Fatalf("no Consul server is running")
	}
	return c.Servers[i]
}

// WaitForLeader waits until every running server knows a leader and serves ACLs.
func (c *Cluster) WaitForLeader() {
	c.t.Helper()
	for _, server := range c.Servers {
		if !server.Running() {
			continue
		}
		server.process.eventually(server.Node+" has a leader", func() error {
			var leader string
			if err := server.Do(http.MethodGet, "/v1/status/leader", nil, &leader); err != nil {
				return err
			}
			if leader == "" {
				return errors.New("no leader")
			}
			if c.Root == "" {
				return nil
			}
			// Each Consul 1.7 server begins in a legacy mode, in which it refuses this call.
			return server.Do(http.MethodGet, "/v1/acl/token/self?stale", nil, nil)
		})
	}
}

// Token is a Consul ACL token.
type Token struct {
	Accessor string `json:"AccessorID"`
	Secret   string `json:"SecretID"`
}

// Fingerprint returns the name by which regkeep's output refers to the token.
func (t Token) Fingerprint() string {
	sum := sha256.Sum256([]byte(t.Secret))
	return hex.EncodeToString(sum[:8])
}

// CreatePolicy stores rules as a Consul policy and returns its name.
func (c *Cluster) CreatePolicy(rules string) string {
	c.t.Helper()
	name := c.unique("policy")
	c.Server().Put("/v1/acl/policy", JSON{"Name": name, "Rules": rules})
	return name
}

// Mint returns a new token that has the given rules and no others.
func (c *Cluster) Mint(rules string) Token {
	c.t.Helper()
	var token Token
	c.Server().Must(http.MethodPut, "/v1/acl/token", JSON{"Policies": []JSON{{"Name": c.CreatePolicy(rules)}}}, &token)
	c.Secret("a Consul token", token.Secret)
	c.waitReplicated(token, true)
	return token
}

// MintForService returns a token with a service's identity, which expires after ttl unless that is zero.
func (c *Cluster) MintForService(service string, ttl time.Duration) Token {
	c.t.Helper()
	var token Token
	c.Server().Must(http.MethodPut, "/v1/acl/token", JSON{"ServiceIdentities": []JSON{{"ServiceName": service}}, "ExpirationTTL": ttl.String()}, &token)
	c.Secret("a service's token", token.Secret)
	return token
}

// waitReplicated waits until every running server agrees on whether the token
// lives. A client that asked a lagging one would remember "not found" for 30 s.
func (c *Cluster) waitReplicated(token Token, alive bool) {
	c.t.Helper()
	Eventually(c.t, "the servers agree on a token", func() error {
		for _, server := range c.Servers {
			if server.Running() && server.knows(token, "?stale") != alive {
				return fmt.Errorf("%s lags", server.Node)
			}
		}
		return nil
	})
}

// Revoke deletes a token. Client agents may accept it for 30 s more; servers do not.
func (c *Cluster) Revoke(token Token) {
	c.t.Helper()
	c.Server().Must(http.MethodDelete, "/v1/acl/token/"+token.Accessor, nil, nil)
	c.waitReplicated(token, false)
}

// Alive asks a server whether it knows the token.
func (c *Cluster) Alive(token Token) bool {
	c.t.Helper()
	return c.Server().knows(token, "")
}

// WaitRevoked waits until a server no longer knows the token.
func (c *Cluster) WaitRevoked(token Token) {
	c.t.Helper()
	Eventually(c.t, "the token is revoked", func() error {
		if c.Alive(token) {
			return fmt.Errorf("%s is alive", token.Fingerprint())
		}
		return nil
	})
}

func (a *Agent) knows(token Token, query string) bool {
	a.t.Helper()
	err := a.As(token.Secret).Do(http.MethodGet, "/v1/acl/token/self"+query, nil, nil)
	if err != nil && strings.Contains(err.Error(), "ACL not found") {
		return false
	}
	a.c.must(err)
	return true
}

// ReadToken returns the token in a file such as a -token-sink, without its
// accessor. It is the zero Token while the file does not exist.
func (c *Cluster) ReadToken(path string) Token {
	c.t.Helper()
	return Token{Secret: c.Secret("a token from a file", strings.TrimSpace(c.ReadFile(path)))}
}
