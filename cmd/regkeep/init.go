package main

import (
	"bytes"
	"context"
	"embed"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	template "github.com/DataDog/datadog-agent/pkg/template/text"
	"github.com/urfave/cli/v3"

	"regkeep/agent/policy"
)

//go:embed deploy/*.tmpl
var deploy embed.FS

// document is something that init prints, from deploy/NAME.tmpl.
type document struct {
	name, summary string
	format        format
	flags         string // the parameters that it takes
}

func documents() []document {
	const job = "bin user datacenter namespace consul-addr consul-data-dir vault-addr vault-creds cleanup-vault-creds vault-policy vault-role consul-login-method"
	return []document{
		{"config", "Commented settings for a fleet, or for one node's given tokens", formatConfig, "state-dir consul-addr consul-data-dir token-file cleanup-token-file " +
			"vault-addr vault-creds cleanup-vault-creds token-sink nomad-addr http"},
		{"systemd", "A hardened service unit", formatUnit, "bin user config state-dir token-sink"},
		{"systemd-socket", "A socket unit for the gateway", formatUnit, "gateway gateway-grpc user"},
		{"systemd-tokens", "A drop-in that lets the service write the sinks in -config", formatUnit, "config node"},
		{"systemd-consul", "A drop-in that has Consul wait briefly for living tokens", formatUnit, "bin state-dir"},
		{"systemd-consul-start", "A unit that restarts a Consul whose start is stuck on a dead token", formatUnit, "bin config"},
		{"nomad", "A system job that runs the daemon on every node", formatJob, job + " state-dir http fleet-prefix"},
		{"nomad-cleanup", "A periodic job that removes every node's orphans", formatJob, job + " cron"},
		{"consul-login", "Commands that let those jobs log in to Consul by workload identity", formatScript, "consul-login-method nomad-addr namespace fleet-prefix"},
		{"vault-roles", "Commands that add a Vault role for each service, and its rules", formatScript,
			"config node name service consul-data-dir"},
		{"alerts", "Prometheus alert rules", formatPlain, "prometheus-job"},
		{"dashboard", "A Grafana dashboard for a fleet", formatPlain, "prometheus-job"},
		{"man", "The man page", formatPlain, ""},
		{"policy-registration", "The Consul policy of the registration token", formatPolicy,
			"node node-checks consul-namespace"},
		{"policy-cleanup", "The Consul policy of the cleanup token", formatPolicy,
			"node agent-slots fleet-prefix config consul-namespace"},
		{"policy-fleet", "The Consul policy for running regkeep fleet", formatPolicy,
			"fleet-prefix config consul-namespace"},
		{"policy-audit", "The Consul policy for running regkeep audit", formatPolicy,
			"fleet-prefix config consul-namespace"},
		{"policy-token", "The Consul policy of a named token", formatPolicy,
			"node node-checks config name service service-pattern consul-namespace"},
		{"policy-vault", "The Vault policy of regkeep's login", formatPolicy,
			"vault-creds cleanup-vault-creds config node"},
		{"policy-nomad", "The Nomad policy for judging allocations", formatPolicy, ""},
	}
}

func (doc document) takes(flag string) bool { return slices.Contains(strings.Fields(doc.flags), flag) }

// printsConfigPath reports whether the document names the file of -config. The others read that file.
func (doc document) printsConfigPath() bool {
	return doc.name == "systemd" || doc.name == "systemd-consul-start"
}

func initCommand(c console) *cli.Command {
	p := &parameters{}
	// The flags are init's own too, so that they may stand before the document.
	cmd := &cli.Command{
		Name: "init", ArgsUsage: "DOCUMENT", Flags: p.flags(),
		Usage: "Print a configuration file, systemd unit, Nomad job, policy, alerts or dashboard",
		Description: `
Prints one file. It writes nothing and contacts no server.
regkeep init DOCUMENT -h lists the flags that a document takes.

Examples:
  regkeep init config -vault-addr https://vault.example.com:8200 > regkeep.hcl
  regkeep init systemd > /etc/systemd/system/regkeep.service
  regkeep init nomad -datacenter dc1 -vault-addr https://vault.example.com:8200
  regkeep init nomad -consul-login-method regkeep
  regkeep init policy-cleanup -node worker-7
  regkeep init policy-token -config regkeep.hcl -name payments
  regkeep init vault-roles -config regkeep.hcl -name services -service web -service db`,
	}
	for _, doc := range documents() {
		cmd.Commands = append(cmd.Commands, &cli.Command{
			Name: doc.name, Usage: doc.summary,
			Flags: slices.DeleteFunc(slices.Clone(cmd.Flags), func(f cli.Flag) bool { return !doc.takes(f.Names()[0]) }),
			Action: func(_ context.Context, running *cli.Command) error {
				p.root = running.Root()
				if err := p.complete(cmd.LocalFlagNames(), doc); err != nil {
					return usageError{err}
				}
				text, err := doc.render(p)
				if err != nil {
					return err
				}
				_, err = c.out.Write(text)
				return err
			},
		})
	}
	return cmd
}

// render returns all of the document or nothing, so that a redirect never gets half a file.
//
// The template package is Go's own, less the calling of methods by name. With that, the linker would have to keep
// every method of the clients for Consul, Vault and Nomad, which costs each node megabytes of memory.
func (doc document) render(p *parameters) ([]byte, error) {
	// Alert rules have braces of their own.
	t, err := template.New("").Delims("[[", "]]").Funcs(templateFuncs()).Funcs(p.funcs()).ParseFS(deploy, "deploy/*.tmpl")
	if err != nil {
		return nil, err
	}
	var text bytes.Buffer
	if err := t.ExecuteTemplate(&text, doc.name+".tmpl", p); err != nil {
		return nil, err
	}
	return text.Bytes(), nil
}

// format is the language of a document.
type format int

const (
	formatConfig format = iota // HCL 2
	formatJob                  // HCL 2, whose strings Nomad interpolates a second time
	formatPolicy               // HCL 1
	formatUnit
	formatPlain  // it takes only names, which need no escaping
	formatScript // a shell script with JSON in single quotes
)

// admits refuses what the format has no dependable way to escape.
func (f format) admits(value string) error {
	refused := map[format][]string{
		formatJob:    {"${"},
		formatPolicy: {"${"},
		// systemd refuses the first three in a program's path, and each directive reads them in its own way.
		formatUnit:   {`"`, `'`, `\`, "$"},
		formatScript: {`"`, `'`, `\`},
	}
	for _, text := range refused[f] {
		if strings.Contains(value, text) {
			return fmt.Errorf("this kind of file cannot hold %s; choose a value without it", text)
		}
	}
	return nil
}

func templateFuncs() template.FuncMap {
	return template.FuncMap{
		"hcl": hclString, "hclList": hclList, "hcl1": strconv.Quote,
		"unit": unitValue, "unitWord": unitWord,
		"json": strconv.Quote, // for our own texts, which are ASCII
		"dir":  path.Dir, "after": after, "trimSuffix": strings.TrimSuffix,
		"vaultRules": policy.VaultRules, "shellQuoted": strings.NewReplacer(`"`, `\"`).Replace,
	}
}

// funcs gives the templates what is worked out from the parameters.
func (p *parameters) funcs() template.FuncMap {
	return template.FuncMap{
		"isGiven": p.isGiven, "identities": p.identities, "allVaultPaths": p.allVaultPaths, "rolesPolicy": p.rolesPolicy,
		"httpHost": p.httpHost, "httpPort": p.httpPort, "sockets": p.sockets, "hasUnixSocket": p.hasUnixSocket,
		"registrationRules": p.registrationRules, "cleanupRules": p.cleanupRules, "tokenRules": p.Text,
		"fleetRules": p.fleetRules, "auditRules": p.auditRules, "panels": p.panels,
		"manCommands": func() []manCommand { return manCommands(p.root, "") },
	}
}

// hclString is for text that checkText admits, which Go and HCL quote alike.
func hclString(text string) string {
	return strings.NewReplacer("${", "$${", "%{", "%%{").Replace(strconv.Quote(text))
}

func hclList(items []string) string {
	escaped := make([]string, len(items))
	for i, item := range items {
		escaped[i] = hclString(item)
	}
	return "[" + strings.Join(escaped, ", ") + "]"
}

// unitValue is for a directive that takes the whole rest of its line.
func unitValue(text string) string { return strings.ReplaceAll(text, "%", "%%") }

// unitWord is for a directive that splits its line into words.
func unitWord(text string) string {
	if strings.Contains(text, " ") {
		return `"` + unitValue(text) + `"`
	}
	return unitValue(text)
}

// after returns the rest of a text that has the prefix, or else "".
func after(prefix, text string) string {
	if rest, ok := strings.CutPrefix(text, prefix); ok {
		return rest
	}
	return ""
}
