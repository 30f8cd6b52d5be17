// Package terraform prints a model as a configuration for the Consul and Vault providers of Terraform and OpenTofu.
// The text has no secret. It has no provider block either, so it can join a configuration that has its own.
package terraform

import (
	"cmp"

	"github.com/hashicorp/hcl/v2/hclwrite"
	"github.com/zclconf/go-cty/cty"

	"regkeep/agent/setup/model"
)

const heading = `Printed by regkeep setup servers -format terraform. Print it again when settings or nodes change.
Unless you configure them, the providers use CONSUL_HTTP_ADDR, CONSUL_HTTP_TOKEN, VAULT_ADDR and VAULT_TOKEN.
After applying it, get the nodes' credentials with regkeep setup servers -out DIR -apply.`

// printer is one run of Print.
type printer struct {
	*model.Model
	file block
	// made has the resources so far, by their type and the name of their object.
	made map[[2]string]address
}

// Print returns the configuration. An error names the flag of regkeep setup servers that is missing.
func Print(m *model.Model) ([]byte, error) {
	file := hclwrite.NewEmptyFile()
	p := &printer{Model: m, file: block{file.Body()}, made: map[[2]string]address{}}
	p.file.comment(heading)
	for _, note := range m.Notes {
		p.file.comment("\n" + note)
	}
	p.requireProviders()
	if err := cmp.Or(p.consul(), p.vault()); err != nil {
		return nil, err
	}
	return hclwrite.Format(file.Bytes()), nil
}

func (p *printer) requireProviders() {
	providers := p.open("terraform").nested("required_providers")
	require := func(name, version string) {
		providers.SetAttributeValue(name, cty.ObjectVal(map[string]cty.Value{
			"source": cty.StringVal("hashicorp/" + name), "version": cty.StringVal(version),
		}))
	}
	require("consul", "~> 2.23")
	if len(p.VaultRoles) > 0 {
		require("vault", "~> 5.9")
	}
}

// open begins a block at the top level.
func (p *printer) open(kind string, labels ...string) block {
	p.file.AppendNewline()
	return p.file.nested(kind, labels...)
}

// resource begins the resource of an object, whose name no other object of that type has.
func (p *printer) resource(kind, name string) block {
	p.made[[2]string{kind, name}] = address{kind, label(name)}
	return p.open("resource", kind, label(name))
}

// refer returns an object's name. If a resource makes the object, the name is taken from an attribute of that,
// so that Terraform makes it first and removes it last.
func (p *printer) refer(kind, name, attribute string) hclwrite.Tokens {
	if found, ok := p.made[[2]string{kind, name}]; ok {
		return found.get(attribute)
	}
	return quoted(name)
}

func (p *printer) referToAll(kind string, names []string, attribute string) (list []hclwrite.Tokens) {
	for _, name := range names {
		list = append(list, p.refer(kind, name, attribute))
	}
	return list
}
