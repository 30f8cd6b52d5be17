package servers

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/go-version"

	"regkeep/agent/config"
	"regkeep/agent/setup/model"
	"regkeep/registry"
	"regkeep/tokens"
	"regkeep/tokens/secret"
	"regkeep/tokens/textfile"
)

func (r *run) connectConsul() (err error) {
	origin := r.Admin.Token(registry.RegistrationRole).Origin
	token := origin.Given
	if origin.Kind != nil { // Admin takes no other source than a file
		token, err = secret.ReadFile(origin.Args[0])
		if err != nil {
			return config.BadSetup("the administrator's Consul token: %w; put it in CONSUL_HTTP_TOKEN", err)
		}
	}
	r.consul, err = newAPI(r.Network, r.Admin.Consul.Server, "CONSUL_HTTP_TOKEN", token)
	return err
}

// connectVault falls back on the address that the nodes use, unless that is one of a node's own.
func (r *run) connectVault() (err error) {
	if !r.Fleet.UsesVault() {
		return nil
	}
	server, ofNodes := r.Admin.Vault.Server, r.Fleet.Vault
	isOfNode := ofNodes.Method() == tokens.AuthProxy || strings.HasPrefix(ofNodes.Addr, "unix://") ||
		config.HasNode(ofNodes.Addr)
	if server.Addr == "" && (isOfNode || ofNodes.Addr == "") {
		return config.BadSetup("VAULT_ADDR is not set; put Vault's address in it")
	}
	server.Addr = cmp.Or(server.Addr, ofNodes.Addr)
	r.vault, err = newAPI(r.Network, server, "VAULT_TOKEN", r.Admin.Vault.Login.Token)
	if err != nil {
		return err
	}
	isSame := strings.TrimSuffix(ofNodes.Addr, "/") == strings.TrimSuffix(server.Addr, "/")
	if !isSame && !isOfNode && ofNodes.Addr != "" {
		r.note(fmt.Sprintf("This run is for the Vault at %s, from VAULT_ADDR, but the nodes' vault_addr is %s. "+
			"Check that both lead to the same Vault.", server.Addr, ofNodes.Addr))
	}
	r.vault.namespace = cmp.Or(ofNodes.Namespace, r.Admin.Vault.Namespace)
	return nil
}

// survey asks the servers for what the model depends on.
func (r *run) survey(ctx context.Context) error {
	if r.vault != nil {
		if err := r.surveyVault(ctx); err != nil {
			return err
		}
	}
	// This comes first, since its refusal says best what is wrong with a token.
	if err := r.listPolicies(ctx); err != nil {
		return err
	}
	if err := r.surveyAgents(ctx); err != nil {
		return err
	}
	if !slices.ContainsFunc(r.Fleet.Tokens(), func(t config.Token) bool { return t.Issued(tokens.ByConsul) }) {
		return nil
	}
	return r.surveyMethods(ctx)
}

func (r *run) surveyVault(ctx context.Context) (err error) {
	outermost := *r.vault
	outermost.namespace = ""
	status, err := get[struct {
		Sealed bool
		ID     string `json:"cluster_id"`
	}](ctx, &outermost, "sys/seal-status")
	if err != nil {
		return err
	}
	if status.Sealed {
		return errSealed
	}
	r.vaultID = status.ID
	r.servers.Engines, err = r.listMounts(ctx, "sys/mounts", mountBody.engine)
	if err != nil {
		return err
	}
	r.servers.AuthMounts, err = r.listMounts(ctx, "sys/auth", mountBody.authMount)
	return err
}

func (r *run) listMounts(
	ctx context.Context, path string, asObject func(mountBody, string) *object,
) (map[string]model.Existing, error) {
	answer, err := get[struct{ Data map[string]mountBody }](ctx, r.vault, path)
	mounts := map[string]model.Existing{}
	for name, mount := range answer.Data {
		name = strings.TrimSuffix(name, "/")
		mounts[name] = model.Existing{Type: mount.Type, Description: mount.Description}
		r.found.add(asObject(mount, name))
	}
	return mounts, err
}

// surveyAgents finds the datacenter, and the oldest Consul that must understand the tokens.
func (r *run) surveyAgents(ctx context.Context) error {
	self, err := get[struct {
		Config struct {
			Datacenter, Version, NodeName string
			Server                        bool
		}
	}](ctx, r.consul, "agent/self")
	if err != nil {
		return err
	}
	r.servers.Datacenter = cmp.Or(r.Datacenter, self.Config.Datacenter)
	if !self.Config.Server {
		r.client = self.Config.NodeName
	}
	oldest, err := version.NewVersion(self.Config.Version)
	if err != nil {
		return fmt.Errorf("%s names no version of Consul; check CONSUL_HTTP_ADDR", r.consul.endpoint.Address)
	}
	const left = 3
	members, err := get[[]struct {
		Status int
		Tags   struct{ Build string }
	}](ctx, r.consul, "agent/members")
	for _, member := range members {
		build, _, _ := strings.Cut(member.Tags.Build, ":")
		if v, err := version.NewVersion(build); err == nil && member.Status != left && v.LessThan(oldest) {
			oldest = v
		}
	}
	r.servers.ConsulVersion = oldest.String()
	return err
}

func (r *run) surveyMethods(ctx context.Context) error {
	methods, err := get[[]link](ctx, r.consul, "acl/auth-methods")
	if err != nil {
		return err
	}
	r.servers.ConsulMethods = map[string]model.Existing{}
	return each(ctx, r.count("Reading", len(methods)), methods, func(named link) error {
		path := "acl/auth-method/" + named.Name
		method, err := get[methodBody](ctx, r.consul, path)
		r.mu.Lock()
		defer r.mu.Unlock()
		r.found.add(method.object(path))
		r.servers.ConsulMethods[named.Name] = model.Existing{
			Type: method.Type, Description: method.Description, ClaimMappings: method.Config.ClaimMappings,
		}
		return err
	})
}

// completeOptions says how a new engine reaches Consul, if the flags do not: as setup's other engine does, or
// else as the administrator does. It also finds out which of setup's engines have their configuration.
func (r *run) completeOptions(ctx context.Context) (model.Options, error) {
	options := r.Options
	for _, mount := range r.found.sorted() {
		if mount.kind != engine || !mount.ours || r.Removing || !r.namesEngine(mount.key) {
			continue
		}
		access, err := readVault[accessBody](ctx, r.vault, accessPath(mount.key))
		if err != nil && !says(err, "haven't been configured") {
			return options, err
		}
		if access != nil {
			r.found.add(access.object(mount.key))
			options.EngineAddr = cmp.Or(options.EngineAddr, access.Scheme+"://"+access.Address)
		}
	}
	options.EngineAddr = cmp.Or(options.EngineAddr, r.addressForVault())
	caFile := r.Admin.Consul.TLS.CAFile
	if options.EngineCA != "" || caFile == "" || !strings.HasPrefix(options.EngineAddr, "https:") {
		return options, nil
	}
	text, err := textfile.Read(caFile, textfile.MaxPEMSize)
	options.EngineCA = string(text)
	return options, err
}

// checkEngineAddr refuses to point an engine, by default, at a client agent that gets its own tokens from regkeep.
// After a cold start on a dead token, that agent and Vault would wait for each other.
func (r *run) checkEngineAddr(address string) error {
	isDefault := r.EngineAddr == "" && address == r.addressForVault()
	isNew := slices.ContainsFunc(r.model.Engines, func(e model.Engine) bool {
		return r.found[ref{engineConfig, accessPath(e.Mount)}] == nil
	})
	isManaged := len(r.Fleet.SlotNames()) > 0 &&
		slices.ContainsFunc(r.Nodes, func(node string) bool { return strings.EqualFold(node, r.client) })
	if r.Removing || !isDefault || !isNew || !isManaged {
		return nil
	}
	return config.BadSetup("Vault's engine would reach Consul at %s, which is the client agent of %s. That agent is "+
		"to get its own token from regkeep, so after a cold start it and Vault could wait for each other for ever; "+
		"give -engine-consul-addr with the address of a Consul server", address, r.client)
}

func (r *run) namesEngine(mount string) bool {
	return slices.ContainsFunc(r.Fleet.Tokens(), func(t config.Token) bool {
		return strings.HasPrefix(strings.TrimPrefix(t.VaultCreds(), "/"), mount+"/creds/")
	})
}

// addressForVault is "" if Vault cannot be expected to reach Consul where the administrator does.
func (r *run) addressForVault() string {
	if r.vault == nil {
		return ""
	}
	consul, consulErr := r.Admin.Consul.Parse()
	vault, vaultErr := config.Server{Addr: r.vault.endpoint.Address}.Parse()
	isElsewhere := consulErr != nil || vaultErr != nil || (consul.IsLocal() && !vault.IsLocal())
	if isElsewhere || consul.Socket != "" || !consul.Auth.IsZero() || r.Admin.Consul.TLS.CertFile != "" {
		return ""
	}
	return consul.URL.String()
}
