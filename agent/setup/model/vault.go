package model

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"regkeep/agent/policy"
	"regkeep/tokens"
)

// addEngines adds each Consul secrets engine that is lacking, or that setup made.
func (b *builder) addEngines(needs []need) error {
	for _, n := range needs {
		if n.creds == "" {
			continue
		}
		mount, _, ok := policy.SplitCreds(expand(n.creds, "node"))
		if !ok || !strings.HasPrefix(n.creds, mount+"/creds/") {
			return fmt.Errorf("the %s token: setup cannot make a role for the vault_creds %.80q; "+
				"give a path such as consul/creds/web-{node}, with {node} in its last part", n.name(), n.creds)
		}
		if err := b.addEngine(mount); err != nil {
			return err
		}
	}
	return nil
}

func (b *builder) addEngine(mount string) error {
	existing, exists := b.servers.Engines[mount]
	_, isOwn := Marked(existing.Description)
	switch {
	case exists && existing.Type != "consul":
		return fmt.Errorf("vault_creds: Vault has an engine of the type %.80q at %s; give the path of a Consul engine",
			existing.Type, mount)
	case exists && !isOwn, !b.isNew("engine", mount):
		return nil
	}
	scheme, address, ok := splitAddress(b.options.EngineAddr)
	if !ok && !b.options.Removing {
		return fmt.Errorf("-engine-consul-addr: the engine %s must know where Vault reaches Consul; "+
			"give a URL with only a host and a port, such as https://consul.example.com:8501", mount)
	}
	var rules policy.Policy
	rules.AllowEngine()
	name := ownName("engine-"+mount, "engine", b.VaultNamespace, mount)
	b.addPolicy("", name, rules.Text(""))
	b.Engines = append(b.Engines, Engine{
		Mount: mount, Description: mark(""), Scheme: scheme, Address: address, CA: b.options.EngineCA,
		Token: ConsulToken{
			Name: mount, Grant: Grant{Policies: []string{name}},
			Description: fmt.Sprintf("%s Vault's engine %s makes tokens with it.",
				mark(""), strings.TrimPrefix(b.VaultNamespace+"/"+mount, "/")),
		},
	})
	return nil
}

func splitAddress(address string) (scheme, host string, ok bool) {
	u, err := url.Parse(address)
	if err != nil || address == "" || checkURL("", address) != nil || strings.Trim(u.Path, "/") != "" {
		return "", "", false
	}
	return u.Scheme, u.Host, true
}

func (b *builder) addVaultRole(node string, n need) error {
	creds, owner := expand(n.creds, node), ownerOf(n.creds, node)
	mount, name, ok := policy.SplitCreds(creds)
	if !ok {
		return fmt.Errorf("vault_creds: Vault takes no role at %.80q; give letters, digits and . _ -", creds)
	}
	if b.isNew("Vault role", creds) {
		b.VaultRoles = append(b.VaultRoles, VaultRole{
			Node: owner, Mount: mount, Name: name, TTL: b.options.TTL, MaxTTL: b.options.MaxTTL,
			Grant: b.grant(owner, ownName(name, "vault", b.VaultNamespace, creds), n),
		})
	}
	return nil
}

// addVaultLogin lets a node log in to Vault, and read the paths. These still have {node} in them.
func (b *builder) addVaultLogin(node *Node, paths []string) error {
	method, login := b.settings.Vault.Method(), b.settings.Vault.Login
	hasOwnPaths := slices.ContainsFunc(paths, isPerNode)
	if method == tokens.AuthToken || method == tokens.AuthProxy {
		b.addPolicyOfGivenLogin(node.Name, paths, hasOwnPaths)
		return nil
	}
	template := cmp.Or(login.Role, "regkeep-{node}")
	role := LoginRole{
		Node: ownerOf(template, node.Name), Type: method, Mount: b.loginMount(),
		Name: strings.ToLower(expand(template, node.Name)), // as Vault keeps it
	}
	switch {
	case login.Role == "" && (method == JWT || method == Kubernetes):
		return fmt.Errorf(`the %s login needs a role; set vault_auth_role = "regkeep-{node}"`, method)
	case hasOwnPaths && role.Node == "":
		return errors.New(`vault_auth_role: a role that nodes share would reach every node's tokens; ` +
			`put {node} in it, as in "regkeep-{node}"`)
	case !validRole.MatchString(role.Name):
		return fmt.Errorf("vault_auth_role: Vault takes no role named %.80q; give letters, digits and . _ -", role.Name)
	case policy.CheckVaultPath("auth/"+role.Mount) != nil:
		return fmt.Errorf("vault_auth_mount: setup cannot use %.80q; give one path for all nodes, such as jwt", role.Mount)
	}
	if method == AppRole {
		node.AppRoleMount, node.AppRole, node.Wrapped = role.Mount, role.Name, login.SecretIDWrapped
	}
	if !b.isNew("login role", role.Name) {
		return nil
	}
	if err := cmp.Or(b.addAuthMount(role.Mount, method), b.bindLogin(&role)); err != nil {
		return err
	}
	role.Policies = []string{ownName(role.Name, "login", role.Path())}
	b.addVaultPolicy(role.Node, role.Policies[0], paths)
	b.LoginRoles = append(b.LoginRoles, role)
	return nil
}

var validRole = regexp.MustCompile(`^\w([\w.-]*\w)?$`)

func (b *builder) loginMount() string {
	login := b.settings.Vault.Login
	login.Auth = b.settings.Vault.Method()
	return login.MountPath()
}

// addPolicyOfGivenLogin is for a login that someone else makes.
func (b *builder) addPolicyOfGivenLogin(node string, paths []string, hasOwnPaths bool) {
	const advice = "regkeep is given its login to Vault, so setup makes none. Give that login %s."
	if hasOwnPaths {
		b.addVaultPolicy(node, ownName(node, "given", node), paths)
		b.note(advice, "the Vault policy of its own node, whose name begins with "+NamePrefix+"-NODE")
		return
	}
	// Nothing but its paths tells this policy from that of another fleet.
	name := ownName("shared", append([]string{"given"}, paths...)...)
	b.addVaultPolicy("", name, paths)
	b.note(advice, "the Vault policy "+name)
}

func (b *builder) addVaultPolicy(owner, name string, paths []string) {
	if !b.isNew("Vault policy", name) {
		return
	}
	var own []string
	for _, path := range paths {
		own = append(own, expand(path, owner))
	}
	b.VaultPolicies = append(b.VaultPolicies, VaultPolicy{owner, name, VaultPolicyRules(owner, own)})
}

// VaultPolicyRules returns the Rules of a VaultPolicy that allows the paths.
func VaultPolicyRules(node string, paths []string) string {
	return "# " + mark(node) + "\n" + policy.VaultRules(paths...) + "\n"
}

func (b *builder) addAuthMount(mount, method string) error {
	existing, exists := b.servers.AuthMounts[mount]
	_, isOwn := Marked(existing.Description)
	isAlias := method == JWT && existing.Type == "oidc"
	switch {
	case exists && existing.Type != method && !isAlias:
		return fmt.Errorf("the login at auth/%s in Vault is of the type %.80q; give vault_auth_mount another path",
			mount, existing.Type)
	case exists && !isOwn, !b.isNew("auth mount", mount):
		return nil
	}
	issuer, flag := b.issuer(method)
	if flag != "" && issuer.URL == "" && !exists && !b.options.Removing {
		return fmt.Errorf("there is no login at auth/%s in Vault, and a new one must know who signs the JWTs; give %s",
			mount, flag)
	}
	b.AuthMounts = append(b.AuthMounts, AuthMount{mount, method, mark(""), issuer})
	return nil
}

// issuer returns what the options say of a method's issuer, and the flag for it. That is "" if it has none.
func (b *builder) issuer(method string) (issuer Issuer, flag string) {
	switch method {
	case JWT:
		issuer.URL, flag = b.options.JWKSURL, "-jwks-url"
	case Kubernetes:
		issuer.URL, flag = b.options.KubernetesHost, "-kubernetes-host"
	}
	if issuer.URL != "" {
		issuer.CA = b.options.IssuerCA
	}
	return issuer, flag
}

// bindLogin says who may log in with a role, and for how long.
func (b *builder) bindLogin(role *LoginRole) (err error) {
	// Vault ends a lease with the login that made it.
	lasts := max(b.options.TTL, DefaultTTL)
	if role.Type == AppRole {
		role.Period = lasts
		return nil
	}
	role.TTL, role.MaxTTL = lasts, max(b.options.MaxTTL, lasts)
	if b.options.Removing {
		return nil
	}
	who, err := b.identity(role.Type)
	if err != nil {
		return err
	}
	if err := who.fits(role.Node != "", "vault_auth_role"); err != nil {
		return err
	}
	value := expand(who.value, role.Node)
	switch role.Type {
	case JWT:
		role.Audience, role.Claim, role.ClaimValue = b.options.Audience, who.scope, value
	case Kubernetes:
		role.Audience, role.AccountNamespace, role.AccountName = b.options.Audience, expand(who.scope, role.Node), value
	case Cert:
		role.CommonName, role.CA = value, b.options.LoginCA
	}
	if role.Type == Cert && role.CA == "" {
		return errors.New("the cert login must know who signs the nodes' certificates; give -login-ca-file")
	}
	return nil
}
