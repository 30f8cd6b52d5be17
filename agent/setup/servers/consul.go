package servers

import (
	"cmp"
	"slices"
	"strings"

	"regkeep/agent/setup/model"
	"regkeep/tokens/secret"
)

// The bodies of Consul's objects. They have the fields that setup decides, and each that would give a token more.

type policyBody struct {
	Name, Description, Rules string
	Datacenters              []string `json:",omitempty"`
}

func (b policyBody) object(path string) *object {
	o := describe(ref{consulPolicy, strings.ToLower(b.Name)}, path, b).markedBy(b.Description)
	b.Rules = strings.TrimSpace(b.Rules)
	o.compared = encode(b)
	return o
}

type link struct{ Name string }

type serviceIdentity struct{ ServiceName string }

type nodeIdentity struct{ NodeName, Datacenter string }

// grantBody leaves out what is empty, since an old Consul refuses a field that it does not know.
type grantBody struct {
	Policies          []link            `json:",omitempty"`
	Roles             []link            `json:",omitempty"`
	ServiceIdentities []serviceIdentity `json:",omitempty"`
	NodeIdentities    []nodeIdentity    `json:",omitempty"`
}

func grantOf(g model.Grant) (b grantBody) {
	for _, name := range g.Policies {
		b.Policies = append(b.Policies, link{name})
	}
	if g.ServiceIdentity != "" {
		b.ServiceIdentities = []serviceIdentity{{g.ServiceIdentity}}
	}
	if g.NodeIdentity.Node != "" {
		b.NodeIdentities = []nodeIdentity{{g.NodeIdentity.Node, g.NodeIdentity.Datacenter}}
	}
	return b
}

// settle puts the policies in order and in lower case, since Consul heeds neither, and returns what the grant uses.
func (b *grantBody) settle() (uses []ref) {
	for i, policy := range b.Policies {
		b.Policies[i].Name = strings.ToLower(policy.Name)
		uses = append(uses, ref{consulPolicy, b.Policies[i].Name})
	}
	slices.SortFunc(b.Policies, func(a, b link) int { return cmp.Compare(a.Name, b.Name) })
	for _, role := range b.Roles {
		uses = append(uses, ref{consulRole, role.Name})
	}
	return uses
}

type roleBody struct {
	Name, Description string
	grantBody
}

func (b roleBody) object(path string) *object {
	uses := b.settle()
	return describe(ref{consulRole, b.Name}, path, b, uses...).markedBy(b.Description)
}

type tokenBody struct {
	Description string
	grantBody
}

// object takes the description for the key, since setup knows its tokens by that.
func (b tokenBody) object(path, label string) *object {
	uses := b.settle()
	key := strings.TrimSuffix(b.Description, untried)
	o := describe(ref{consulToken, key}, path, b, uses...).markedBy(key)
	b.Description = key
	o.label, o.compared = label, encode(b)
	return o
}

func wantedToken(t model.ConsulToken) *object {
	label := t.Node + "/" + t.Name
	if t.Node == "" {
		label = "vault/" + t.Name
	}
	return tokenBody{t.Description, grantOf(t.Grant)}.object("acl/token", label)
}

type methodBody struct {
	Name, Type, Description string
	MaxTokenTTL             string `json:",omitempty"`
	Config                  methodConfig
}

type methodConfig struct {
	JWKSURL, JWKSCACert string            `json:",omitempty"`
	BoundAudiences      []string          `json:",omitempty"`
	ClaimMappings       map[string]string `json:",omitempty"`

	Host, CACert, ServiceAccountJWT string `json:",omitempty"`
}

func (b methodBody) object(path string) *object {
	o := describe(ref{consulMethod, b.Name}, path, b).markedBy(b.Description)
	b.Config.ServiceAccountJWT = ""
	b.Config.CACert, b.Config.JWKSCACert = strings.TrimSpace(b.Config.CACert), strings.TrimSpace(b.Config.JWKSCACert)
	o.compared = encode(b)
	return o
}

func wantedMethod(m model.ConsulMethod, reviewer secret.Token) *object {
	b := methodBody{Name: m.Name, Type: m.Type, Description: m.Description}
	if m.MaxTokenTTL > 0 {
		b.MaxTokenTTL = m.MaxTokenTTL.String()
	}
	if m.Type == model.Kubernetes {
		b.Config = methodConfig{Host: m.Issuer.URL, CACert: m.Issuer.CA, ServiceAccountJWT: reviewer.Reveal()}
	} else {
		b.Config = methodConfig{
			JWKSURL: m.Issuer.URL, JWKSCACert: m.Issuer.CA,
			BoundAudiences: []string{m.Audience}, ClaimMappings: m.ClaimMappings,
		}
	}
	return b.object("acl/auth-method")
}

type ruleBody struct{ Description, AuthMethod, Selector, BindType, BindName string }

func (b ruleBody) object(path string) *object {
	uses := []ref{{consulMethod, b.AuthMethod}, {consulRole, b.BindName}}
	return describe(ref{bindingRule, b.AuthMethod + "/" + b.BindName}, path, b, uses...).markedBy(b.Description)
}
