package main

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/urfave/cli/v3"

	"regkeep/agent/config"
	"regkeep/agent/policy"
)

// parameters is what the templates see.
type parameters struct {
	policy.Policy // of policy-token; its Node is that of every policy

	Bin, User, Config, StateDir                string
	ConsulAddr, ConsulDataDir, NomadAddr, HTTP string
	TokenFile, CleanupTokenFile, TokenSink     string
	VaultAddr, VaultCreds, CleanupVaultCreds   string
	VaultPolicy, VaultRole, Namespace, Cron    string
	Gateway, GatewayGRPC, PrometheusJob, Name  string
	ConsulLoginMethod, FleetPrefix             string
	ConsulNamespace                            string
	Datacenters, Services, ServicePatterns     []string
	NodeChecks, AgentSlots                     bool
	given                                      []string // the names of the flags
	root                                       *cli.Command

	// These come from the configuration file.
	Roles                []serviceRole
	SinkDirs, SinkGroups []string
	vaultPaths           []string
}

// parameter is a flag with a text value.
type parameter struct {
	name    string
	field   *string
	initial string
	check   func(string) error
	usage   string
}

const (
	defaultVaultCreds        = "consul/creds/regkeep"
	defaultCleanupVaultCreds = "consul/creds/regkeep-cleanup"
)

func (p *parameters) table() []parameter {
	return []parameter{
		{"bin", &p.Bin, "", checkPath, "the `FILE` at which regkeep is installed; if not given, that of this program"},
		{"user", &p.User, "", checkUser, "the `NAME` of the user to run as, or to own the socket; if not given, consul in the service, root for the socket, and Nomad's own in a job"},
		{"config", &p.Config, "/etc/regkeep/regkeep.hcl", checkPath, "the daemon's configuration `FILE`; the service reads it, and the others are printed for its tokens"},
		{"state-dir", &p.StateDir, "/var/lib/regkeep", checkPath, "the daemon's state `DIR`"},
		{"consul-addr", &p.ConsulAddr, "127.0.0.1:8500", checkServer, "the local Consul agent's `ADDR`"},
		{"consul-data-dir", &p.ConsulDataDir, "/opt/consul", checkPath, "the Consul agent's data `DIR`"},
		{"consul-namespace", &p.ConsulNamespace, "", checkMethod,
			"the `NAME` of the Consul Enterprise namespace that regkeep keeps to"},
		{"nomad-addr", &p.NomadAddr, "", checkServer, "the local Nomad agent's `ADDR`; for consul-login, the URL at which the Consul servers reach Nomad"},
		{"consul-login-method", &p.ConsulLoginMethod, "", checkMethod, "the `NAME` of the Consul auth method at which a job logs in, in place of Vault (Nomad 1.7 and later)"},
		{"http", &p.HTTP, "", checkListener, "serve metrics at `ADDR`, a host:port"},
		{"token-file", &p.TokenFile, "/etc/regkeep/consul-token", checkPath, "the `FILE` with the registration token"},
		{"cleanup-token-file", &p.CleanupTokenFile, "", checkPath, "the `FILE` with the cleanup token"},
		{"token-sink", &p.TokenSink, "", checkPath, "the `FILE` to which each new token is written"},
		{"vault-addr", &p.VaultAddr, "https://active.vault.service.consul:8200", checkURL, "Vault's `ADDR`"},
		{"vault-creds", &p.VaultCreds, "", policy.CheckVaultPath, "the `PATH` in Vault of registration tokens; if neither path is given, jobs and policy use " + defaultVaultCreds},
		{"cleanup-vault-creds", &p.CleanupVaultCreds, "", policy.CheckVaultPath, "the `PATH` in Vault of cleanup tokens; if neither path is given, jobs and policy use " + defaultCleanupVaultCreds},
		{"vault-policy", &p.VaultPolicy, "", checkName,
			"the `NAME` of the Vault policy that a job asks for, where Nomad holds a Vault token (before 1.10)"},
		{"vault-role", &p.VaultRole, "regkeep", checkName,
			"the `NAME` of the role with which a job logs in to Vault by workload identity (Nomad 1.7 and later)"},
		{"fleet-prefix", &p.FleetPrefix, "", config.CheckKeyPrefix, "the `PREFIX` in the KV store of the nodes' summaries"},
		{"namespace", &p.Namespace, "default", checkName, "the `NAME` of the job's Nomad namespace"},
		{"cron", &p.Cron, "17 * * * *", checkCron, "the cron `SCHEDULE` of the cleanup job"},
		{"gateway", &p.Gateway, "unix:///run/regkeep-gateway.sock", checkGatewayAddr, "the gateway's `ADDR`: unix:///path or a loopback IP address and port"},
		{"gateway-grpc", &p.GatewayGRPC, "", checkGatewayAddr, "the `ADDR` at which the gateway serves Envoy, in the same form"},
		{"prometheus-job", &p.PrometheusJob, "regkeep", checkName, "the `NAME` of the scrape job in Prometheus"},
		{"name", &p.Name, "", checkName, "print the policy of the token `NAME` in -config"},
		{"node", &p.Node, "", checkNode,
			"the Consul node's `NAME`, for {node} in -config and to confine a policy; " +
				"without it a policy covers every node"},
	}
}

func (p *parameters) flags() (flags []cli.Flag) {
	for _, row := range p.table() {
		flags = append(flags, &cli.StringFlag{Name: row.name, Destination: row.field, Value: row.initial, Usage: row.usage})
	}
	return append(flags,
		textFlag("datacenter", collect(&p.Datacenters), "run in the Nomad datacenter `NAME` instead of all; repeatable"),
		switchFlag("node-checks", &p.NodeChecks, "add node:write, to move node-level checks"),
		switchFlag("agent-slots", &p.AgentSlots, "add agent:write, to set the agent's slots"),
		textFlag("service", collect(&p.Services),
			"let the token write the service `NAME`; for vault-roles, in place of the services on this node; repeatable"),
		textFlag("service-pattern", collect(&p.ServicePatterns),
			"let the token write the services that match `GLOB`, such as 'web-*'; repeatable"),
	)
}

// complete checks what was given for a document, and fills in the defaults that depend on it.
func (p *parameters) complete(given []string, doc document) error {
	p.given = given
	for _, name := range given {
		if !doc.takes(name) {
			return fmt.Errorf("-%s means nothing to %s; regkeep init %[2]s -h lists its flags", name, doc.name)
		}
	}
	rows := slices.DeleteFunc(p.table(), func(row parameter) bool { return !slices.Contains(given, row.name) })
	for i := range p.Datacenters {
		rows = append(rows, parameter{name: "datacenter", field: &p.Datacenters[i], check: checkDatacenter})
	}
	for _, row := range rows {
		if row.name == "config" && !doc.printsConfigPath() {
			continue // it is read, not printed
		}
		// The value is not quoted back: an address may hold a password.
		if err := cmp.Or(checkText(*row.field), doc.format.admits(*row.field), row.check(*row.field)); err != nil {
			return fmt.Errorf("-%s: %w", row.name, err)
		}
	}
	if doc.takes("bin") && p.Bin == "" {
		if err := p.takeOwnPath(doc); err != nil {
			return err
		}
	}
	for _, pair := range alternatives() {
		if slices.Contains(given, pair[0]) && slices.Contains(given, pair[1]) {
			return fmt.Errorf("-%s and -%s are alternatives; keep one of them", pair[0], pair[1])
		}
	}
	switch {
	case doc.name == "systemd" && p.TokenSink != "" && path.Dir(p.TokenSink) == "/":
		return errors.New("-token-sink: its directory is made writable, so it cannot be /; choose another, such as /run/regkeep")
	case doc.name == "systemd-socket" && p.User != "" && !p.hasUnixSocket():
		return errors.New("-user: only a unix socket has an owner; leave it out, or give -gateway unix:///path")
	case doc.name == "consul-login" && (p.ConsulLoginMethod == "" || !strings.HasPrefix(p.NomadAddr, "http")):
		return errors.New("consul-login needs -consul-login-method, such as regkeep, and -nomad-addr with a URL at which the Consul servers reach Nomad")
	case doc.name == "policy-vault" && p.isGiven("node") && !p.isGiven("config"):
		return errors.New("-node: it replaces {node} in the settings; give -config too")
	case doc.name == "vault-roles":
		return p.takeRoles(doc, slices.Contains(given, "consul-data-dir"))
	}
	if err := p.takeTokens(doc, slices.Contains(given, "config")); err != nil {
		return err
	}
	if doc.name == "policy-fleet" && p.FleetPrefix == "" {
		return errors.New("policy-fleet needs -fleet-prefix, or a -config that has fleet_prefix")
	}
	if len(p.Datacenters) == 0 {
		p.Datacenters = []string{"*"}
	}
	if doc.format != formatConfig && len(p.allVaultPaths()) == 0 {
		p.VaultCreds, p.CleanupVaultCreds = defaultVaultCreds, defaultCleanupVaultCreds
	}
	if doc.name == "nomad" && p.VaultCreds == "" {
		return errors.New("the daemon needs a registration token too; give -vault-creds")
	}
	return nil
}

// isGiven reports whether any of the flags was given.
func (p *parameters) isGiven(flags ...string) bool {
	return slices.ContainsFunc(flags, func(name string) bool { return slices.Contains(p.given, name) })
}

// alternatives lists the flags that exclude each other.
func alternatives() [][2]string {
	pairs := [][2]string{
		{"token-file", "vault-creds"}, {"cleanup-token-file", "cleanup-vault-creds"}, {"vault-policy", "vault-role"},
		{"config", "vault-creds"}, {"config", "cleanup-vault-creds"},
	}
	for _, name := range []string{"vault-addr", "vault-creds", "cleanup-vault-creds", "vault-policy", "vault-role"} {
		pairs = append(pairs, [2]string{"consul-login-method", name})
	}
	return pairs
}

// identities names a job's workload identities. Each name is also an audience, and a role
// and a policy in Consul.
func (p *parameters) identities() []string { return []string{"regkeep", "regkeep-cleanup"} }

// allVaultPaths returns the distinct paths from which tokens come.
func (p *parameters) allVaultPaths() []string {
	return distinct(append([]string{p.VaultCreds, p.CleanupVaultCreds}, p.vaultPaths...))
}

// distinct returns the values that are not empty, each once, in their order.
func distinct(values []string) (list []string) {
	for _, value := range values {
		if value != "" && !slices.Contains(list, value) {
			list = append(list, value)
		}
	}
	return list
}

// httpHost returns the host at which a check on the same machine reaches the HTTP listener.
func (p *parameters) httpHost() string {
	host, _, _ := config.SplitListenAddress(p.HTTP) // It is empty, or was checked.
	if host == "" || net.ParseIP(host).IsUnspecified() {
		return "127.0.0.1"
	}
	return host
}

// httpPort returns that listener's port, or 0 if Nomad is to choose one.
func (p *parameters) httpPort() int {
	_, port, _ := config.SplitListenAddress(p.HTTP)
	return int(port)
}

// takeOwnPath has a document run this very program.
func (p *parameters) takeOwnPath(doc document) error {
	own, err := ownPath()
	if err == nil {
		err = cmp.Or(checkText(own), doc.format.admits(own), checkPath(own))
	}
	if err != nil {
		return fmt.Errorf("give -bin, since the path of this program will not do: %w", err)
	}
	p.Bin = own
	return nil
}

// ownPath prefers the path by which the program was started. If that is a link, it
// outlasts an upgrade, and the file that it points to may not.
func ownPath() (string, error) {
	executable, err := os.Executable()
	if err != nil {
		return "", err
	}
	started, lookErr := exec.LookPath(os.Args[0])
	started, absErr := filepath.Abs(started)
	startedInfo, startedErr := os.Stat(started)
	ownInfo, ownErr := os.Stat(executable)
	if cmp.Or(lookErr, absErr, startedErr, ownErr) == nil && os.SameFile(startedInfo, ownInfo) {
		return started, nil
	}
	return executable, nil
}

// sockets lists the gateways' addresses for the socket unit. With only -gateway-grpc, it has only that one.
func (p *parameters) sockets() []string {
	switch {
	case p.GatewayGRPC == "":
		return []string{p.Gateway}
	case !p.isGiven("gateway"):
		return []string{p.GatewayGRPC}
	}
	return []string{p.Gateway, p.GatewayGRPC}
}

// hasUnixSocket reports whether one of them has an owner.
func (p *parameters) hasUnixSocket() bool {
	return slices.ContainsFunc(p.sockets(), func(addr string) bool { return strings.HasPrefix(addr, "unix://") })
}
