package main

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"strings"

	"regkeep/agent/config"
)

// takeTokens fills in what a document needs to know of the named tokens.
func (p *parameters) takeTokens(doc document, configGiven bool) error {
	needsConfig := configGiven || p.Name != "" || doc.name == "systemd-tokens"
	if doc.printsConfigPath() || !needsConfig {
		if doc.name == "policy-token" {
			return p.takeRules(config.Token{}, false, "")
		}
		return nil
	}
	settings, err := config.Describe(p.Config)
	if err != nil {
		return err
	}
	tokens := settings.Tokens()
	p.AgentSlots = p.AgentSlots || len(settings.SlotNames()) > 0
	p.FleetPrefix = cmp.Or(p.FleetPrefix, settings.FleetPrefix)
	p.ConsulNamespace = cmp.Or(p.ConsulNamespace, settings.Consul.Namespace)
	if err := checkMethod(p.ConsulNamespace); p.ConsulNamespace != "" && err != nil {
		return fmt.Errorf("%s: consul_namespace: %w", p.Config, err)
	}
	switch doc.name {
	case "policy-vault":
		return p.takeVaultPaths(tokens)
	case "systemd-tokens":
		return p.takeSinks(settings)
	case "policy-token":
		t, err := p.namedToken(tokens)
		if err != nil {
			return err
		}
		if t.PerService() {
			return fmt.Errorf("-name: the %s block has a token for each service, which needs no Consul policy; see regkeep init vault-roles", t.Name)
		}
		return p.takeRules(t, settings.CleanupToken() == p.Name, settings.DefaultSlotWriter)
	}
	return nil
}

// namedToken returns the one of the tokens that -name names.
func (p *parameters) namedToken(tokens []config.Token) (config.Token, error) {
	var names []string
	for _, t := range tokens {
		if t.Name == p.Name {
			return t, nil
		}
		names = append(names, t.Name)
	}
	return config.Token{}, fmt.Errorf("-name: give one of the tokens in %s: %s", p.Config, strings.Join(names, ", "))
}

func (p *parameters) takeVaultPaths(tokens []config.Token) error {
	for _, t := range tokens {
		if t.PerService() {
			continue // init vault-roles prints a policy for just the roles that exist
		}
		creds := strings.Trim(t.VaultCreds(), "/")
		if err := checkVaultPath(creds); creds != "" && err != nil {
			return fmt.Errorf("%s: the %s token: %w", p.Config, t.Name, err)
		}
		p.vaultPaths = append(p.vaultPaths, creds)
	}
	if len(p.VaultPaths()) == 0 {
		return fmt.Errorf("-config: no token in %s comes from Vault; give one vault_creds", p.Config)
	}
	return nil
}

func (p *parameters) takeSinks(settings *config.Settings) error {
	files, groups := []string{settings.AgentTokensFile}, []string{}
	for _, t := range settings.Tokens() {
		files, groups = append(files, t.TokenSink), append(groups, t.TokenSinkGroup)
	}
	for _, file := range distinct(files) {
		if err := cmp.Or(checkText(file), formatUnit.admits(file), checkPath(path.Dir(file))); err != nil {
			return fmt.Errorf("%s: the directory of %q: %w", p.Config, file, err)
		}
		p.SinkDirs = distinct(append(p.SinkDirs, path.Dir(file)))
	}
	p.SinkGroups = distinct(groups)
	for _, group := range p.SinkGroups {
		if checkUser(group) != nil {
			return fmt.Errorf("%s: systemd would not take the group %q; give its number", p.Config, group)
		}
	}
	if len(p.SinkDirs) == 0 {
		return errors.New("-config: " + p.Config + " has no token_sink and no agent_tokens_file, so the service needs no drop-in")
	}
	return nil
}
