package terraform

import (
	"fmt"
	"slices"

	"github.com/hashicorp/hcl/v2/hclwrite"
	"github.com/zclconf/go-cty/cty"

	"regkeep/agent/setup/model"
)

const (
	consulPolicy = "consul_acl_policy"
	consulRole   = "consul_acl_role"
	consulToken  = "consul_acl_token"
	consulMethod = "consul_acl_auth_method"
)

// reviewerVariable holds the one secret that only the operator has.
const reviewerVariable = "kubernetes_reviewer_jwt"

func (p *printer) consul() error {
	// Vault takes a role whose policy is lacking. With these, the plan fails.
	for _, name := range p.ExistingPolicies {
		p.open("data", consulPolicy, label(name)).text("name", name)
		p.made[[2]string{consulPolicy, name}] = address{"data", consulPolicy, label(name)}
	}
	for _, policy := range p.ConsulPolicies {
		b := p.resource(consulPolicy, policy.Name)
		b.text("name", policy.Name)
		b.text("description", policy.Description)
		b.lines("rules", policy.Rules)
	}
	for _, role := range p.ConsulRoles {
		b := p.resource(consulRole, role.Name)
		b.text("name", role.Name)
		b.text("description", role.Description)
		p.grant(b, role.Grant, "id")
	}
	for _, token := range p.ConsulTokens {
		p.token(token)
	}
	if slices.ContainsFunc(p.ConsulMethods, func(m model.ConsulMethod) bool { return m.Type == model.Kubernetes }) {
		b := p.open("variable", reviewerVariable)
		b.text("description", "The JWT with which Consul asks Kubernetes about a login.")
		b.SetAttributeRaw("type", hclwrite.TokensForIdentifier("string"))
		b.SetAttributeValue("sensitive", cty.True)
	}
	for _, method := range p.ConsulMethods {
		if err := p.method(method); err != nil {
			return err
		}
	}
	for _, rule := range p.BindingRules {
		b := p.resource("consul_acl_binding_rule", rule.Role)
		b.SetAttributeRaw("auth_method", p.refer(consulMethod, rule.Method, "name"))
		b.text("description", rule.Description)
		b.text("selector", rule.Selector)
		b.text("bind_type", "role")
		b.SetAttributeRaw("bind_name", p.refer(consulRole, rule.Role, "name"))
	}
	return nil
}

// token returns the address of the token's resource.
func (p *printer) token(token model.ConsulToken) address {
	name := "engine/" + token.Name
	if token.Node != "" {
		name = "node/" + token.Node + "/" + token.Name
	}
	b := p.resource(consulToken, name)
	b.text("description", token.Description)
	p.grant(b, token.Grant, "name")
	return address{consulToken, label(name)}
}

// grant names each policy by the attribute that the resource reads back.
func (p *printer) grant(b block, grant model.Grant, attribute string) {
	b.list("policies", p.referToAll(consulPolicy, grant.Policies, attribute)...)
	if grant.NodeIdentity.Node != "" {
		identity := b.nested("node_identities")
		identity.text("node_name", grant.NodeIdentity.Node)
		identity.text("datacenter", grant.NodeIdentity.Datacenter)
	}
}

func (p *printer) method(method model.ConsulMethod) error {
	if method.Issuer.URL == "" {
		return lacksIssuer("the auth method "+method.Name, method.Type)
	}
	b := p.resource(consulMethod, method.Name)
	b.text("name", method.Name)
	b.text("type", method.Type)
	b.text("description", method.Description)
	if method.MaxTokenTTL > 0 {
		b.text("max_token_ttl", method.MaxTokenTTL.String())
	}
	var config []hclwrite.ObjectAttrTokens
	set := func(key string, value hclwrite.Tokens) {
		config = append(config, hclwrite.ObjectAttrTokens{Name: hclwrite.TokensForIdentifier(key), Value: value})
	}
	if method.Type == model.Kubernetes {
		set("Host", quoted(method.Issuer.URL))
		set("CACert", quoted(method.Issuer.CA))
		set("ServiceAccountJWT", address{"var", reviewerVariable}.get())
	} else {
		set("JWKSURL", quoted(method.Issuer.URL))
		if method.Issuer.CA != "" {
			set("JWKSCACert", quoted(method.Issuer.CA))
		}
		set("BoundAudiences", hclwrite.TokensForTuple([]hclwrite.Tokens{quoted(method.Audience)}))
		set("ClaimMappings", mapping(method.ClaimMappings))
	}
	b.SetAttributeRaw("config_json", hclwrite.TokensForFunctionCall("jsonencode", hclwrite.TokensForObject(config)))
	return nil
}

// lacksIssuer is for something that exists. Terraform would remove it if it were left out.
func lacksIssuer(what, method string) error {
	flag := "-jwks-url"
	if method == model.Kubernetes {
		flag = "-kubernetes-host"
	}
	return fmt.Errorf("%s is part of the configuration, which must say who signs the JWTs; give %s again", what, flag)
}
