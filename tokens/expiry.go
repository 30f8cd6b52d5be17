package tokens

import (
	"fmt"
	"time"
)

// watchExpiry reports a current token that Consul is about to end, and has it
// verified when the time has come.
func (k *Keeper) watchExpiry() {
	c := k.ring.Current
	if c == nil || c.Dead || c.Life.Expires.IsZero() || !k.alarm.reached(c.Life.WarnAt()) {
		k.troubles.clear("expiry")
		return
	}
	k.troubles.set("expiry", codeExpiring, fmt.Sprintf("the %s token %s expires at %s, and Consul never extends a token; supply a new one in %s",
		k.opts.Role, c.fingerprint(), c.Life.Expires.UTC().Format(time.RFC3339), k.opts.Source.name()))
	if k.alarm.reached(c.Life.Expires) && !k.checks.askedAtExpiry {
		k.checks.askedAtExpiry = true
		k.Suspect()
	}
}
