package model

import (
	"errors"
	"fmt"
	"regexp"
	"time"
)

// Consul's own bounds on the life of a login, unless its servers are given others.
const (
	shortestLogin = time.Minute
	longestLogin  = 24 * time.Hour
)

var (
	consulNameForm = regexp.MustCompile(`^[\w-]+$`)
	validField     = regexp.MustCompile(`^[A-Za-z]\w*$`)
)

// addConsulLogin adds a role, and the rule that gives it to a login. A login names no role, so each node has
// its own if the machines' identity has {node}.
func (b *builder) addConsulLogin(node string, n need) error {
	name := expand(n.method(), node)
	if !isConsulName(name) {
		return fmt.Errorf("consul_login_method: Consul takes no method named %.80q; give letters, digits, _ and -", name)
	}
	method, err := b.consulMethod(ownerOf(n.method(), node), name)
	if err != nil {
		return err
	}
	who, err := b.identity(method.Type)
	if err != nil {
		return err
	}
	if isPerNode(n.method()) {
		if err := who.fits(true, "consul_login_method"); err != nil {
			return err
		}
	}
	owner := ownerOf(who.scope+who.value, node)
	role := ownName(name+"-"+owner, "consul", name, owner)
	if !b.isNew("Consul role", role) {
		return nil
	}
	selector, err := selector(method, expand(who.scope, node), expand(who.value, node))
	if err != nil {
		return err
	}
	b.ConsulRoles = append(b.ConsulRoles, ConsulRole{owner, role, mark(owner), b.grant(owner, role, n)})
	b.BindingRules = append(b.BindingRules, BindingRule{owner, name, mark(owner), selector, role})
	return nil
}

func selector(method ConsulMethod, scope, value string) (string, error) {
	if method.Type == Kubernetes {
		return selects("serviceaccount.namespace", scope) + " and " + selects("serviceaccount.name", value), nil
	}
	field := method.ClaimMappings[scope]
	if !validField.MatchString(field) {
		return "", fmt.Errorf("the auth method %s does not map the claim %q to a plain name; "+
			"add that to its ClaimMappings, or give -bound-claim a claim that it maps", method.Name, scope)
	}
	return selects("value."+field, value), nil
}

// consulMethod returns the method of a name, and adds it if it is lacking or setup made it.
func (b *builder) consulMethod(owner, name string) (ConsulMethod, error) {
	existing, exists := b.servers.ConsulMethods[name]
	method := ConsulMethod{
		Node: owner, Name: name, Type: existing.Type, Description: mark(owner), ClaimMappings: existing.ClaimMappings,
	}
	if !exists {
		method.Type = b.newMethodType()
	}
	method.Issuer, _ = b.issuer(method.Type)
	_, isOwn := Marked(existing.Description)
	switch {
	case method.Type != JWT && method.Type != Kubernetes:
		return method, fmt.Errorf("the auth method %s is of the type %.80q; give consul_login_method one for JWTs "+
			"or Kubernetes, or a new name", name, method.Type)
	case exists && !isOwn:
		return method, nil
	case !exists && !b.options.Removing:
		if err := b.checkNewMethod(method); err != nil {
			return method, err
		}
	}
	if b.servers.consulIsAtLeast("1.8") {
		method.MaxTokenTTL = min(max(b.options.TTL, shortestLogin), longestLogin)
	}
	// Other nodes' rules select by the mapping that a method has, so that stays.
	if method.Type == JWT && len(method.ClaimMappings) == 0 {
		who, err := b.identity(JWT)
		if err != nil {
			return method, err
		}
		method.ClaimMappings = map[string]string{who.scope: "machine"}
	}
	if method.Type == JWT {
		method.Audience = b.options.Audience
	}
	if b.isNew("auth method", name) {
		b.ConsulMethods = append(b.ConsulMethods, method)
	}
	return method, nil
}

func (b *builder) newMethodType() string {
	if b.options.KubernetesHost != "" || b.options.ServiceAccount != "" {
		return Kubernetes
	}
	return JWT
}

func (b *builder) checkNewMethod(method ConsulMethod) error {
	switch {
	case method.Issuer.URL == "":
		return fmt.Errorf("there is no auth method %s in Consul, and a new one must know who signs the JWTs; "+
			"give -jwks-url, or -kubernetes-host", method.Name)
	case method.Type == Kubernetes && method.Issuer.CA == "":
		return errors.New("a new auth method needs the certificates that verify -kubernetes-host; give -issuer-ca-file")
	case method.Type == JWT && !b.servers.consulIsAtLeast("1.8"):
		return errors.New("a login with a JWT needs Consul 1.8; upgrade it, or give the token vault_creds")
	}
	return nil
}

func isConsulName(name string) bool { return consulNameForm.MatchString(name) && len(name) <= 128 }
