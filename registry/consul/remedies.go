package consul

import "fmt"

// HowToSetToken is the way to give an agent a token that lasts, whether or not it persists tokens.
func HowToSetToken(slot string) string {
	return fmt.Sprintf("run consul acl set-agent-token %[1]s TOKEN, and put the token in acl.tokens.%[1]s of "+
		"Consul's configuration too, which a reload or restart goes back to without enable_token_persistence", slot)
}
