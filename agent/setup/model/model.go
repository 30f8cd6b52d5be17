// Package model works out which objects a fleet needs in Consul and Vault. It reads no file and asks no
// server. regkeep setup applies the objects or prints them for Terraform, and their rules are those of
// package policy, which regkeep init prints and regkeep doctor tries.
//
// Each object has a field Node. It names the node that the object is for, and is "" for an object that
// nodes share. No object depends on which other nodes were asked for, so a fleet can be set up node by node.
//
// Each type says how to tell that setup made an object: see [Marked] and [HasOwnName].
package model

import "time"

// Model lists the objects. Each refers only to objects in earlier fields.
type Model struct {
	ConsulPolicies []ConsulPolicy
	ConsulRoles    []ConsulRole
	ConsulTokens   []ConsulToken
	ConsulMethods  []ConsulMethod
	BindingRules   []BindingRule

	Engines       []Engine
	VaultRoles    []VaultRole
	VaultPolicies []VaultPolicy
	AuthMounts    []AuthMount
	LoginRoles    []LoginRole

	Nodes []Node
	// ExistingPolicies are the Consul policies that the blocks' key policies names. Someone else makes them.
	ExistingPolicies []string
	// VaultNamespace is the namespace of every object in Vault, or "".
	VaultNamespace string
	// Notes are sentences for the operator: what is left to do, and what nodes can do to each other.
	Notes []string
}

// Node says which AppRole a node needs a secret ID of. Its lasting tokens are in ConsulTokens.
type Node struct {
	Name                  string
	AppRoleMount, AppRole string // both "" for another login
	Wrapped               bool   // the node expects a wrapping token in place of the secret ID
}

// ConsulPolicy is setup's if its Description is Marked. It belongs in the default namespace.
type ConsulPolicy struct{ Node, Name, Description, Rules string }

// Grant is what a Consul token is given. In the model, Policies always begins with one of setup's own.
type Grant struct {
	Policies        []string // by name
	ServiceIdentity string   // a service's name, or ""
	NodeIdentity    NodeIdentity
}

// NodeIdentity is Consul's ready-made policy for an agent. The zero value stands for none.
type NodeIdentity struct{ Node, Datacenter string }

// ConsulRole is what a login at Consul gets. It is setup's if its Description is Marked.
type ConsulRole struct {
	Node, Name, Description string
	Grant
}

// ConsulToken is a token that never expires. It is setup's if its Description is Marked, and no other of
// setup's tokens has the same Description.
type ConsulToken struct {
	Node        string
	Name        string // of the token in the settings; for an Engine, its mount
	Description string
	Grant
}

// The types of Vault's auth mounts. Consul's auth methods are JWT or Kubernetes.
const (
	AppRole    = "approle"
	JWT        = "jwt"
	Kubernetes = "kubernetes"
	Cert       = "cert"
)

// ConsulMethod is an auth method that Consul lacks, or whose Description is Marked.
type ConsulMethod struct {
	Node, Name, Type, Description string
	MaxTokenTTL                   time.Duration // 0 before Consul 1.8
	// Issuer is the zero value if the method exists and the options name none. The method then stays as it is.
	Issuer Issuer
	// These are for JWT. ClaimMappings gives each claim its name in selectors.
	Audience      string
	ClaimMappings map[string]string
}

// Issuer is who signs the machines' JWTs.
type Issuer struct {
	URL string // of the key set for JWT, and of the API for Kubernetes
	CA  string // the certificates in PEM that verify URL, or ""
}

// BindingRule gives a Role to the logins that its Selector matches. It is setup's if its Description is Marked.
// No other rule of setup's at the Method has that Role.
type BindingRule struct{ Node, Method, Description, Selector, Role string }

// Engine is a Consul secrets engine that Vault lacks, or whose Description is Marked. All nodes share it.
type Engine struct {
	Mount, Description string
	Scheme, Address    string // at which Vault reaches Consul; Address is host:port
	CA                 string // the certificates in PEM that verify Address, or ""
	// Token is the one with which Vault makes tokens. It is not in ConsulTokens, since no node may get it.
	Token ConsulToken
}

// VaultRole is a role of a Consul secrets engine. It has no text of its own, so it is setup's if HasOwnName
// holds for its consul_policies.
type VaultRole struct {
	Node, Mount, Name string
	Grant
	TTL, MaxTTL time.Duration
}

// Path is where the role is written.
func (r VaultRole) Path() string { return r.Mount + "/roles/" + r.Name }

// Creds is where its tokens come from.
func (r VaultRole) Creds() string { return r.Mount + "/creds/" + r.Name }

// NodeIdentities is the role's node_identities, as Vault spells them.
func (r VaultRole) NodeIdentities() []string {
	if r.NodeIdentity == (NodeIdentity{}) {
		return nil
	}
	return []string{r.NodeIdentity.Node + ":" + r.NodeIdentity.Datacenter}
}

// ServiceIdentities is the role's service_identities.
func (r VaultRole) ServiceIdentities() []string {
	if r.ServiceIdentity == "" {
		return nil
	}
	return []string{r.ServiceIdentity}
}

// VaultPolicy is setup's if its Rules are Marked.
type VaultPolicy struct{ Node, Name, Rules string }

// AuthMount is an auth method that Vault lacks, or whose Description is Marked. All nodes share it.
type AuthMount struct {
	Mount, Type, Description string // Mount is without "auth/"
	// Issuer is for JWT and Kubernetes. It is the zero value if the mount exists and the options name none.
	// Its configuration then stays as it is.
	Issuer Issuer
}

// LoginRole is a role of one of Vault's auth methods. It has no text of its own, so it is setup's if HasOwnName
// holds for its token_policies.
type LoginRole struct {
	Node, Mount, Type, Name string
	Policies                []string
	// An AppRole has a Period. The others have a TTL and a MaxTTL, so that the machine proves itself again.
	Period, TTL, MaxTTL time.Duration

	// Audience is for JWT and Kubernetes.
	Audience string
	// For JWT, Claim is the user_claim, and is bound to ClaimValue. See ClaimType.
	Claim, ClaimValue string
	// These are for Kubernetes.
	AccountNamespace, AccountName string
	// These are for Cert. CA is in PEM.
	CommonName, CA string
}

// Path is where the role is written.
func (r LoginRole) Path() string {
	if r.Type == Cert {
		return "auth/" + r.Mount + "/certs/" + r.Name
	}
	return "auth/" + r.Mount + "/role/" + r.Name
}

// ClaimType is a JWT role's bound_claims_type.
func (r LoginRole) ClaimType() string {
	if isPattern(r.ClaimValue) {
		return "glob"
	}
	return "string"
}
