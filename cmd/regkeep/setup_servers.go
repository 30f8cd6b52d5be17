package main

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/urfave/cli/v3"

	"regkeep/agent/config"
	"regkeep/agent/setup/model"
	"regkeep/agent/setup/servers"
	"regkeep/agent/setup/terraform"
	"regkeep/tokens/secret"
	"regkeep/tokens/textfile"
)

// serversFlags is what the command line of regkeep setup servers says.
type serversFlags struct {
	setupMode
	run                       servers.Setup
	config, nodesFrom, format string
}

func setupServersCommand(c console) *cli.Command {
	bound := bindSettings(config.Admin)
	// Setup's objects are in Consul's default namespace and partition.
	bound.flags = slices.DeleteFunc(bound.flags, func(f cli.Flag) bool {
		return f.Names()[0] == "consul-namespace" || f.Names()[0] == "consul-partition"
	})
	var given serversFlags
	return &cli.Command{
		Name: "servers", Usage: "Make the policies, roles and logins that nodes need in Consul and Vault",
		Description: `
Runs anywhere, with administrators' tokens in CONSUL_HTTP_TOKEN and VAULT_TOKEN. The settings
are the nodes', so the files that they name need not exist here. A path with {node} gives an
object that is confined to that node, and a path without it gives one that nodes share.

Without -apply it changes nothing, and exits 3 if something differs. If a name is taken by
something that setup did not make, -apply changes nothing either, unless you give -force.
Without -ttl or -max-ttl, a role keeps its value, and a new one gets that of the fleet's roles.
-out writes a folder for each node, which regkeep setup node -from takes.

-remove keeps whatever is still in use, and all of a node whose leases are alive.
With -force it revokes the leases of a node's own roles. It leaves what setup did not make.

Examples:
  regkeep setup servers -config regkeep.hcl -node client-1 -node client-2 -out creds -apply
  regkeep setup servers -config regkeep.hcl -nodes-from nodes.txt -format terraform > regkeep.tf
  regkeep setup servers -config regkeep.hcl -node client-2 -remove -apply`,
		Flags: bound.with(slices.Concat(given.with(given.fleetFlags()...), given.loginFlags())...),
		Action: bound.action(func(ctx context.Context, _ *cli.Command, admin *config.Settings) error {
			if err := cmp.Or(given.check(), given.load(admin)); err != nil {
				return usageError{err}
			}
			if given.format == "terraform" {
				return printTerraform(ctx, c, given.run)
			}
			bar := newProgress(c.err)
			given.run.Progress = bar.update
			plan, err := given.run.Run(ctx)
			bar.clear()
			return given.finish(c, plan, err)
		}),
	}
}

func (f *serversFlags) fleetFlags() []cli.Flag {
	return []cli.Flag{
		textFlag("config", once(&f.config), "the nodes' settings `FILE` (default "+fleetSettings+")"),
		textFlag("node", collect(&f.run.Nodes), "the `NAME` of a Consul node; repeatable"),
		textFlag("nodes-from", once(&f.nodesFrom), "a `FILE` with a node's name on each line; # begins a comment"),
		textFlag("out", once(&f.run.Out), "write each node's settings and credentials to a folder in `DIR`"),
		textFlag("ttl", vaultDuration(&f.run.TTL), "a token's lease lasts `DURATION` (at first 1h)"),
		textFlag("max-ttl", vaultDuration(&f.run.MaxTTL), "a lease is renewed for `DURATION` in all (at first 24h)"),
		textFlag("format", once(&f.format), "with the `FORMAT` terraform, print a configuration instead of a plan"),
		textFlag("datacenter", once(&f.run.Datacenter),
			"the nodes' datacenter `NAME`; by default that of the agent asked"),
		switchFlag("new-secret-id", &f.run.NewSecretID,
			"make a secret ID for each folder that has no good one, even if its node has another, which stays"),
		switchFlag("shared", &f.run.RemoveShared, "with -remove, also take the logins that nodes share"),
	}
}

func (f *serversFlags) loginFlags() []cli.Flag {
	o := &f.run.Options
	return []cli.Flag{
		textFlag("engine-consul-addr", once(&o.EngineAddr),
			"the `URL` at which setup's engine in Vault reaches Consul; for a new one, by default the one used here"),
		textFlag("engine-ca-file", certificates(&o.EngineCA),
			"a new engine verifies Consul with the certificates in `FILE`; by default those used here"),
		textFlag("bound-claim", once(&o.BoundClaim),
			"a node's JWT has `CLAIM=VALUE` (default "+model.DefaultBoundClaim+")"),
		textFlag("audience", once(&o.Audience), "a node's JWT is for `NAME` (default "+model.DefaultAudience+")"),
		textFlag("service-account", once(&o.ServiceAccount), "a node's account in Kubernetes is `NAMESPACE/NAME`"),
		textFlag("common-name", once(&o.CommonName),
			"a node's certificate is for `NAME` (default "+model.DefaultCommonName+")"),
		textFlag("login-ca-file", certificates(&o.LoginCA), "the nodes' certificates are signed by those in `FILE`"),
		textFlag("jwks-url", once(&o.JWKSURL), "a new login verifies JWTs with the key set at `URL`"),
		textFlag("kubernetes-host", once(&o.KubernetesHost), "a new login asks the Kubernetes API at `URL`"),
		textFlag("issuer-ca-file", certificates(&o.IssuerCA),
			"verify -jwks-url or -kubernetes-host with the certificates in `FILE`"),
		textFlag("kubernetes-reviewer-file", func(path string) (err error) {
			f.run.Reviewer, err = secret.ReadFile(path)
			return err
		}, "a new login asks Kubernetes with the JWT in `FILE`"),
	}
}

const fleetSettings = "/etc/regkeep/regkeep.hcl"

func vaultDuration(field *time.Duration) func(string) error {
	return func(value string) (err error) {
		*field, err = config.ParseDuration(value)
		if err == nil && *field <= 0 {
			return errors.New("it must be positive, such as 1h")
		}
		return err
	}
}

func certificates(field *string) func(string) error {
	return func(path string) error {
		text, err := textfile.Read(path, textfile.MaxPEMSize)
		if err == nil && len(text) == 0 {
			return errors.New("the file is empty")
		}
		*field = string(text)
		return err
	}
}

func (f *serversFlags) check() error {
	onlyPrints := !f.apply && !f.remove && !f.force && !f.json && f.run.Out == ""
	switch {
	case f.format != "" && f.format != "terraform":
		return errors.New("-format: the only format is terraform; for JSON, give -json")
	case f.format != "" && !onlyPrints:
		return errors.New("-format terraform only prints a configuration; drop -apply, -remove, -force, -json and -out")
	case f.run.NewSecretID && (f.run.Out == "" || f.remove):
		return errors.New("-new-secret-id needs a folder to write to; give -out, and drop -remove")
	case f.run.RemoveShared && !f.remove:
		return errors.New("-shared says what -remove takes; add -remove, or drop it")
	case len(f.run.Nodes) == 0 && f.nodesFrom == "":
		return errors.New("no node is named; give -node NAME or -nodes-from FILE")
	}
	return nil
}

// load reads the files that the flags name.
func (f *serversFlags) load(admin *config.Settings) (err error) {
	run := &f.run
	run.Admin, run.Apply, run.Force, run.Removing = admin, f.apply, f.force, f.remove
	if f.nodesFrom != "" {
		listed, err := servers.ReadNodes(f.nodesFrom)
		if err != nil {
			return err
		}
		run.Nodes = append(run.Nodes, listed...)
	}
	run.Fleet, err = config.Describe(cmp.Or(f.config, fleetSettings))
	if err != nil || len(run.Nodes) == 0 {
		return err
	}
	if run.Fleet.UsesVault() && run.Fleet.Vault.Addr == "" {
		return nil // the nodes may get that from a flag or a variable
	}
	return run.Fleet.Validate(run.Nodes[0])
}

func printTerraform(ctx context.Context, c console, run servers.Setup) error {
	objects, err := run.Model(ctx)
	if err != nil {
		return err
	}
	text, err := terraform.Print(objects)
	if err != nil {
		return usageError{err}
	}
	_, err = c.out.Write(text)
	return err
}
