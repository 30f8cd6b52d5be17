package servers

import (
	"strings"

	"regkeep/agent/config"
	"regkeep/agent/setup/model"
)

// want turns the model into objects.
func (r *run) want() {
	m := r.model
	for _, p := range m.ConsulPolicies {
		r.wanted.add(policyBody{Name: p.Name, Description: p.Description, Rules: p.Rules}.object("acl/policy"))
	}
	for _, role := range m.ConsulRoles {
		r.wanted.add(roleBody{role.Name, role.Description, grantOf(role.Grant)}.object("acl/role"))
	}
	for _, method := range m.ConsulMethods {
		if method.Issuer.URL != "" || r.Removing {
			r.wanted.add(wantedMethod(method, r.Reviewer))
		}
	}
	for _, rule := range m.BindingRules {
		body := ruleBody{rule.Description, rule.Method, rule.Selector, "role", rule.Role}
		r.wanted.add(body.object("acl/binding-rule"))
	}
	for _, token := range m.ConsulTokens {
		r.wanted.add(wantedToken(token))
	}
	for _, e := range m.Engines {
		r.wantEngine(e)
	}
	for _, role := range m.VaultRoles {
		r.wanted.add(wantedVaultRole(role))
	}
	for _, p := range m.VaultPolicies {
		r.wanted.add(vaultPolicyBody{p.Rules}.object(p.Name))
	}
	for _, mount := range m.AuthMounts {
		r.wantAuthMount(mount)
	}
	for _, role := range m.LoginRoles {
		r.wanted.add(wantedLoginRole(role))
	}
}

func (r *run) wantAuthMount(m model.AuthMount) {
	r.wanted.add(mountBody{m.Type, m.Description}.authMount(m.Mount))
	if m.Issuer.URL == "" || r.Removing {
		return
	}
	body := issuerBody{JWKSURL: m.Issuer.URL, JWKSCA: m.Issuer.CA}
	if m.Type == model.Kubernetes {
		body = issuerBody{Host: m.Issuer.URL, CA: m.Issuer.CA, Reviewer: r.Reviewer.Reveal()}
	}
	r.wanted.add(body.object("auth/" + m.Mount + "/config"))
}

// checkGiven refuses a plan that needs something which setup cannot make.
func (r *run) checkGiven() error {
	for _, name := range r.model.ExistingPolicies {
		if r.found[ref{consulPolicy, strings.ToLower(name)}] == nil {
			return config.BadSetup("policies: Consul has no policy %q; create it, or take it out of the settings", name)
		}
	}
	for _, method := range r.model.ConsulMethods {
		id := ref{consulMethod, method.Name}
		wanted, found := r.wanted[id], r.found[id]
		isWritten := wanted != nil && (found == nil || differences(found, wanted) != "")
		if isWritten && method.Type == model.Kubernetes && r.Reviewer.IsZero() {
			return config.BadSetup("the auth method %s needs a JWT with which Consul can ask Kubernetes; "+
				"give -kubernetes-reviewer-file", method.Name)
		}
	}
	return nil
}
