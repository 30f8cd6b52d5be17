package terraform

import (
	"regkeep/agent/setup/model"
)

const (
	vaultEngine  = "vault_consul_secret_backend"
	vaultPolicy  = "vault_policy"
	vaultAuth    = "vault_auth_backend"
	vaultJWTAuth = "vault_jwt_auth_backend"
)

func (p *printer) vaultResource(kind, name string) block {
	b := p.resource(kind, name)
	b.text("namespace", p.VaultNamespace)
	return b
}

func (p *printer) vault() error {
	for _, engine := range p.Engines {
		p.engine(engine)
	}
	for _, role := range p.VaultRoles {
		b := p.vaultResource("vault_consul_secret_backend_role", role.Path())
		b.SetAttributeRaw("backend", p.refer(vaultEngine, role.Mount, "path"))
		b.text("name", role.Name)
		b.list("consul_policies", p.referToAll(consulPolicy, role.Policies, "name")...)
		b.texts("node_identities", role.NodeIdentities()...)
		b.texts("service_identities", role.ServiceIdentities()...)
		b.seconds("ttl", role.TTL)
		b.seconds("max_ttl", role.MaxTTL)
	}
	for _, policy := range p.VaultPolicies {
		b := p.vaultResource(vaultPolicy, policy.Name)
		b.text("name", policy.Name)
		b.lines("policy", policy.Rules)
	}
	for _, mount := range p.AuthMounts {
		if err := p.authMount(mount); err != nil {
			return err
		}
	}
	for _, role := range p.LoginRoles {
		p.loginRole(role)
	}
	return nil
}

func (p *printer) engine(engine model.Engine) {
	const secretOfToken = "consul_acl_token_secret_id"
	token := p.token(engine.Token)
	read := p.open("data", secretOfToken, token[1])
	read.comment("This puts a token that has acl:write in Terraform's state, so keep that private.")
	read.SetAttributeRaw("accessor_id", token.get("id"))

	b := p.vaultResource(vaultEngine, engine.Mount)
	b.text("path", engine.Mount)
	b.text("description", engine.Description)
	b.text("scheme", engine.Scheme)
	b.text("address", engine.Address)
	b.SetAttributeRaw("token", address{"data", secretOfToken, token[1]}.get("secret_id"))
	b.lines("ca_cert", engine.CA)
}

func (p *printer) authMount(mount model.AuthMount) error {
	hasIssuer := mount.Type == model.JWT || mount.Type == model.Kubernetes
	if hasIssuer && mount.Issuer.URL == "" {
		return lacksIssuer("auth/"+mount.Mount, mount.Type)
	}
	b := p.vaultResource(authResource(mount.Type), mount.Mount)
	b.text("type", mount.Type)
	b.text("path", mount.Mount)
	b.text("description", mount.Description)
	switch mount.Type {
	case model.JWT:
		b.text("jwks_url", mount.Issuer.URL)
		b.lines("jwks_ca_pem", mount.Issuer.CA)
	case model.Kubernetes:
		config := p.vaultResource("vault_kubernetes_auth_backend_config", mount.Mount)
		config.SetAttributeRaw("backend", p.refer(vaultAuth, mount.Mount, "path"))
		config.text("kubernetes_host", mount.Issuer.URL)
		config.lines("kubernetes_ca_cert", mount.Issuer.CA)
	}
	return nil
}

func authResource(method string) string {
	if method == model.JWT {
		return vaultJWTAuth
	}
	return vaultAuth
}

func (p *printer) loginRole(role model.LoginRole) {
	b := p.vaultResource("vault_"+role.Type+"_auth_backend_role", role.Path())
	b.SetAttributeRaw("backend", p.refer(authResource(role.Type), role.Mount, "path"))
	if role.Type == model.Cert {
		b.text("name", role.Name)
	} else {
		b.text("role_name", role.Name)
	}
	b.list("token_policies", p.referToAll(vaultPolicy, role.Policies, "name")...)
	b.seconds("token_period", role.Period)
	b.seconds("token_ttl", role.TTL)
	b.seconds("token_max_ttl", role.MaxTTL)
	switch role.Type {
	case model.JWT:
		b.text("role_type", "jwt")
		b.text("user_claim", role.Claim)
		b.texts("bound_audiences", role.Audience)
		b.text("bound_claims_type", role.ClaimType())
		b.SetAttributeRaw("bound_claims", mapping(map[string]string{role.Claim: role.ClaimValue}))
	case model.Kubernetes:
		b.text("audience", role.Audience)
		b.texts("bound_service_account_namespaces", role.AccountNamespace)
		b.texts("bound_service_account_names", role.AccountName)
	case model.Cert:
		b.texts("allowed_common_names", role.CommonName)
		b.lines("certificate", role.CA)
	}
}
