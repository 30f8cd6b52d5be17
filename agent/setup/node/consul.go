package node

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"regkeep/agent/config"
	"regkeep/registry/consul"
)

// keysOfSlot returns the keys that fill one of the agent's slots.
func keysOfSlot(slot string) []string {
	older := map[string]string{
		consul.SlotAgent: "acl_agent_token", consul.SlotDefault: "acl_token",
		consul.SlotReplication: "acl_replication_token",
	}
	return without([]string{"acl.tokens." + slot, older[slot]}, "")
}

// slotOf returns the slot that a key of Consul's configuration fills, or "".
func slotOf(s setting) string {
	for _, slot := range consul.Slots() {
		if slices.Contains(keysOfSlot(slot), s.Path) {
			return slot
		}
	}
	return ""
}

// inSlot returns the setting that fills a slot. The newer key wins wherever it stands.
func (c configuration) inSlot(slot string) setting {
	for _, key := range keysOfSlot(slot) {
		if s := c.last(key); s.IsToken {
			return s
		}
	}
	return setting{}
}

// serviceWithoutToken returns a service of Consul's configuration that uses one of the agent's slots, or "".
func (c configuration) serviceWithoutToken() string {
	for _, s := range c {
		isOwnToken := func(other setting) bool { return isServicesToken(other) && other.Owner == s.Owner }
		if (s.Path == "service.name" || s.Path == "services.name") && !slices.ContainsFunc(c, isOwnToken) {
			return s.Owner
		}
	}
	return ""
}

func isServicesToken(s setting) bool {
	return s.IsToken && (s.Path == "service.token" || s.Path == "services.token")
}

// servesServices returns the slot in which regkeep keeps a token for the services in Consul's configuration, or "".
func (p *planner) servesServices() string {
	switch {
	case p.settings.SlotNames()[consul.SlotConfigFile] != "":
		return consul.SlotConfigFile
	case p.settings.DefaultSlotWriter != "":
		return consul.SlotDefault
	}
	return ""
}

// readConsul returns Consul's configuration without the file that regkeep keeps.
func (p *planner) readConsul() (configuration, error) {
	return p.readConfiguration(p.consul, cmp.Or(p.record.TokensFile, p.settings.AgentTokensFile))
}

// checkConsul refuses settings with which regkeep's start would leave Consul worse off.
func (p *planner) checkConsul(context.Context) error {
	s, r := p.settings, p.record
	slots := slices.Sorted(maps.Keys(s.SlotNames()))
	if r.TokensFile != "" && (r.TokensFile != s.AgentTokensFile || s.DryRun) {
		return fmt.Errorf("regkeep keeps Consul's tokens in %s, and would not with these settings; "+
			"change them back, or take the way back first, with -remove", r.TokensFile)
	}
	if s.AgentTokensFile == "" || s.DryRun {
		return nil
	}
	all, err := p.readConsul()
	if err != nil {
		return err
	}
	for _, slot := range r.Slots {
		if !slices.Contains(slots, slot) && !all.inSlot(slot).IsToken {
			return fmt.Errorf("these settings would leave Consul's slot %s with no token; "+
				"put one in Consul's configuration first, as acl.tokens.%[1]s", slot)
		}
	}
	persistence := all.last("acl.enable_token_persistence")
	takesDefault := slices.Contains(slots, consul.SlotDefault) && all.inSlot(consul.SlotDefault).IsToken
	hasServicesSlot := p.servesServices() != "" || all.inSlot(consul.SlotConfigFile).IsToken
	switch {
	case !p.consul.hasUnit && !p.isImage():
		return fmt.Errorf("there is no %s, or it is masked; install Consul first, or remove agent_tokens_file",
			consulUnit)
	case p.consul.position(s.AgentTokensFile) == "":
		return fmt.Errorf("%s does not have Consul load %s; put agent_tokens_file in Consul's -config-dir",
			consulUnit, s.AgentTokensFile)
	case persistence.text() == "true":
		return fmt.Errorf("%s makes Consul prefer the tokens in its data directory to regkeep's; move any tokens from "+
			"acl-tokens.json there to its configuration, remove that key, and restart Consul", persistence)
	case takesDefault && !hasServicesSlot && all.serviceWithoutToken() != "":
		return fmt.Errorf("the service %s in Consul's configuration uses the slot default, "+
			"whose new token only reads; add a token block that serves it", all.serviceWithoutToken())
	}
	if err := p.checkTokensFile(); err != nil {
		return err
	}
	r.TokensFile, r.Slots = s.AgentTokensFile, slots
	for _, slot := range slots {
		if all.inSlot(slot).IsToken {
			r.HadStatic = with(r.HadStatic, slot)
		}
	}
	return nil
}

// findSetUpByHand notes the agent_tokens_file of the settings that the node has had. Without -from those may be
// new, and count only beside the drop-in with which regkeep could write that file.
func (p *planner) findSetUpByHand(context.Context) error {
	dropIn, err := p.read(sinksDropIn)
	had, unusable := p.describeSettings()
	if unusable == nil && !had.DryRun && (p.From != "" || dropIn != nil) {
		p.hadTokensFile = had.AgentTokensFile
	}
	return err
}

// checkTokensFile keeps regkeep from writing over tokens of which there is no other copy.
func (p *planner) checkTokensFile() error {
	name := p.settings.AgentTokensFile
	have, err := p.read(name)
	byHand := strings.ReplaceAll(p.hadTokensFile, config.NodePlaceholder, p.settings.Consul.NodeName)
	if have == nil || p.record.TokensFile == name || byHand == name {
		return err
	}
	if state, err := p.tree.readDir(p.settings.StateDir); state != nil || err != nil {
		return err // regkeep has run here
	}
	return fmt.Errorf("%s is not regkeep's, and regkeep would write over it; rename it, for example to %s",
		name, path.Join(path.Dir(name), "static-"+path.Base(name)))
}

// planConsul has Consul wait for living tokens when it starts.
func (p *planner) planConsul(context.Context) error {
	if p.record.TokensFile == "" {
		return nil
	}
	if strings.Contains(strings.Join(p.consul.args, " "), "token") && len(p.consul.flag("hcl")) > 0 {
		p.leave(kindStaticToken, consulUnit+" (-hcl)", "it overrides regkeep's tokens; take it out of the unit")
	}
	text, err := p.Documents.Print("systemd-consul", "-bin", p.Bin, "-state-dir", p.settings.StateDir)
	if err != nil {
		return err
	}
	return p.putUnitFile(consulDropIn, text, dueReload, consulUnit)
}
