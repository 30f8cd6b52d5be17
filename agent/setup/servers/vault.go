package servers

import (
	"encoding/json"
	"regexp"
	"strings"
	"time"

	"regkeep/agent/setup/model"
)

// The bodies of Vault's objects, in the form in which Vault also reads them back.

type mountBody struct {
	Type        string `json:"type"`
	Description string `json:"description"`
}

func (b mountBody) engine(mount string) *object {
	return b.object(ref{engine, mount}, "sys/mounts/"+mount)
}

func (b mountBody) authMount(mount string) *object {
	return b.object(ref{authMount, "auth/" + mount}, "sys/auth/"+mount)
}

// object compares nothing, since a mount that exists is never written again.
func (b mountBody) object(id ref, path string) *object {
	o := describe(id, path, b).markedBy(b.Description)
	o.compared = nil
	return o
}

// accessBody is how an engine reaches Consul. Vault reads back only the address and the scheme.
type accessBody struct {
	Address string `json:"address"`
	Scheme  string `json:"scheme"`
	CA      string `json:"ca_cert,omitempty"`
	Token   string `json:"token,omitempty"`
}

func accessPath(mount string) string { return mount + "/config/access" }

func (b accessBody) object(mount string, uses ...ref) *object {
	o := describe(ref{engineConfig, accessPath(mount)}, accessPath(mount), b, uses...)
	o.compared, o.ours = encode(accessBody{Address: b.Address, Scheme: b.Scheme}), true
	return o
}

type vaultRoleBody struct {
	Policies          []string `json:"consul_policies"`
	Roles             []string `json:"consul_roles"`
	ServiceIdentities []string `json:"service_identities"`
	NodeIdentities    []string `json:"node_identities"`
	TTL               int64    `json:"ttl"`
	MaxTTL            int64    `json:"max_ttl"`
}

func seconds(d time.Duration) int64 { return int64(d / time.Second) }

func wantedVaultRole(r model.VaultRole) *object {
	o := vaultRoleBody{
		Policies: r.Policies, ServiceIdentities: r.ServiceIdentities(), NodeIdentities: r.NodeIdentities(),
		TTL: seconds(r.TTL), MaxTTL: seconds(r.MaxTTL),
	}.object(r.Path())
	o.node = r.Node
	return o
}

func (b vaultRoleBody) object(path string) *object {
	b.Policies, b.Roles = sortedCopy(b.Policies), sortedCopy(b.Roles)
	b.ServiceIdentities, b.NodeIdentities = sortedCopy(b.ServiceIdentities), sortedCopy(b.NodeIdentities)
	mount, _ := splitRole(path)
	o := describe(ref{vaultRole, path}, path, b, append(refsTo(consulRole, b.Roles...), ref{engine, mount})...)
	for _, name := range b.Policies {
		o.uses = append(o.uses, ref{consulPolicy, strings.ToLower(name)})
	}
	o.ours = model.HasOwnName(b.Policies...)
	if len(b.NodeIdentities) == 1 {
		o.node, _, _ = strings.Cut(b.NodeIdentities[0], ":")
	}
	return o
}

// splitRole takes a path such as consul/roles/web.
func splitRole(path string) (mount, name string) {
	i := strings.LastIndex(path, "/roles/")
	return path[:i], path[i+len("/roles/"):]
}

// credsOf returns the path of a role's tokens, with which the IDs of its leases begin.
func credsOf(role ref) string {
	mount, name := splitRole(role.key)
	return mount + "/creds/" + name
}

type vaultPolicyBody struct {
	Rules string `json:"policy"`
}

const vaultPolicies = "sys/policies/acl"

// namedCreds finds the roles in anyone's policy, in HCL or in JSON. A wildcard names none.
var namedCreds = regexp.MustCompile(`(?:path\s+|[{,]\s*)"/?([\w.@/-]+)/creds/([\w.-]+)"`)

func (b vaultPolicyBody) object(name string) *object {
	o := describe(ref{vaultPolicy, name}, vaultPolicies+"/"+name, b).markedBy(b.Rules)
	for _, match := range namedCreds.FindAllStringSubmatch(b.Rules, -1) {
		o.uses = append(o.uses, ref{vaultRole, match[1] + "/roles/" + match[2]})
	}
	o.compared = encode(vaultPolicyBody{strings.TrimSpace(b.Rules)})
	return o
}

// issuerBody is the configuration of a login with a JWT or from Kubernetes.
type issuerBody struct {
	JWKSURL string `json:"jwks_url,omitempty"`
	JWKSCA  string `json:"jwks_ca_pem,omitempty"`

	Host     string `json:"kubernetes_host,omitempty"`
	CA       string `json:"kubernetes_ca_cert,omitempty"`
	Reviewer string `json:"token_reviewer_jwt,omitempty"`
}

func (b issuerBody) object(path string) *object {
	o := describe(ref{authConfig, path}, path, b)
	b.JWKSCA, b.CA, b.Reviewer = strings.TrimSpace(b.JWKSCA), strings.TrimSpace(b.CA), ""
	o.compared, o.ours = encode(b), true
	return o
}

// loginBody is a role of any auth method. The fields after the first four belong to one method each.
type loginBody struct {
	Policies []string `json:"token_policies"`
	Period   int64    `json:"token_period"`
	TTL      int64    `json:"token_ttl"`
	MaxTTL   int64    `json:"token_max_ttl"`

	BindSecretID bool `json:"bind_secret_id,omitempty"`

	RoleType   string                     `json:"role_type,omitempty"`
	UserClaim  string                     `json:"user_claim,omitempty"`
	Audiences  []string                   `json:"bound_audiences,omitempty"`
	ClaimsType string                     `json:"bound_claims_type,omitempty"`
	Claims     map[string]json.RawMessage `json:"bound_claims,omitempty"`

	Audience   string   `json:"audience,omitempty"`
	Namespaces []string `json:"bound_service_account_namespaces,omitempty"`
	Accounts   []string `json:"bound_service_account_names,omitempty"`

	CommonNames []string `json:"allowed_common_names,omitempty"`
	CA          string   `json:"certificate,omitempty"`
}

func wantedLoginRole(r model.LoginRole) *object {
	b := loginBody{Policies: r.Policies, Period: seconds(r.Period), TTL: seconds(r.TTL), MaxTTL: seconds(r.MaxTTL)}
	switch r.Type {
	case model.AppRole:
		b.BindSecretID = true
	case model.JWT:
		b.RoleType, b.UserClaim, b.Audiences, b.ClaimsType = "jwt", r.Claim, []string{r.Audience}, r.ClaimType()
		b.Claims = map[string]json.RawMessage{r.Claim: encode([]string{r.ClaimValue})}
	case model.Kubernetes:
		b.Audience, b.Namespaces, b.Accounts = r.Audience, []string{r.AccountNamespace}, []string{r.AccountName}
	case model.Cert:
		b.CommonNames, b.CA = []string{r.CommonName}, r.CA
	}
	o := b.object(r.Path())
	o.node = r.Node
	return o
}

// object takes a path such as auth/approle/role/web.
func (b loginBody) object(path string) *object {
	b.Policies, b.CA = sortedCopy(b.Policies), strings.TrimSpace(b.CA)
	parts := strings.Split(path, "/")
	mount := ref{authMount, strings.Join(parts[:len(parts)-2], "/")}
	o := describe(ref{loginRole, path}, path, b, append(refsTo(vaultPolicy, b.Policies...), mount)...)
	o.ours = model.HasOwnName(b.Policies...)
	return o
}
