package consul

import (
	"context"
	"encoding/json"
	"fmt"
	"net/url"

	"regkeep/tokens/secret"
)

// The slots in which an agent keeps its own tokens.
const (
	SlotAgent       = "agent"
	SlotDefault     = "default"
	SlotConfigFile  = "config_file_service_registration"
	SlotDNS         = "dns"
	SlotReplication = "replication"
)

// Slots lists the slots that regkeep can set.
func Slots() []string {
	return []string{SlotAgent, SlotDefault, SlotConfigFile, SlotDNS, SlotReplication}
}

// slotSince is the minor version of Consul 1 that brought a slot, or 0 if all have it.
func slotSince(slot string) int { return map[string]int{SlotConfigFile: 15, SlotDNS: 17}[slot] }

// EveryAgentHas reports whether a slot is in every version.
func EveryAgentHas(slot string) bool { return slotSince(slot) == 0 }

// CheckSlot says why the agent cannot take a token in a slot, if it cannot.
func (s Self) CheckSlot(slot string) error {
	if s.atLeast(1, slotSince(slot), 0) {
		return nil
	}
	instead := `put a token that only reads in the slot "default"`
	if slot == SlotConfigFile {
		instead = "move the configured services to a services_dir"
	}
	return fmt.Errorf("the slot %q came with Consul 1.%d, and this agent is %s; upgrade it, or %s",
		slot, slotSince(slot), s.Version, instead)
}

// SetSlot gives the agent one of its own tokens. It needs agent:write. The agent does
// not check the value, and never shows it.
func (c *Client) SetSlot(ctx context.Context, token secret.Token, slot string, value secret.Token) error {
	body, _ := json.Marshal(struct{ Token string }{value.Reveal()}) // it holds only a string
	return c.put(ctx, token, "set the agent's "+slot+" token", "/v1/agent/token/"+url.PathEscape(slot), body)
}

// HowToSetToken is the way to give an agent a token that lasts, whether or not it persists tokens.
func HowToSetToken(slot string) string {
	return fmt.Sprintf("run consul acl set-agent-token %[1]s TOKEN, and put the token in acl.tokens.%[1]s of "+
		"Consul's configuration too, which a reload or restart goes back to without enable_token_persistence", slot)
}
