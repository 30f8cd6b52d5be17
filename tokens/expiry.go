package tokens

import (
	"fmt"
	"time"
)

// Lifetime is what Consul says of a token's life. Expires is zero for never.
type Lifetime struct {
	Created time.Time `json:"created,omitzero"`
	Expires time.Time `json:"expires,omitzero"`
}

// WarnAt is when a token that expires should have been replaced: with a fifth of
// its life left, but at most three days and, if it lives for two, at least a minute.
func (l Lifetime) WarnAt() time.Time {
	if l.Expires.IsZero() {
		return time.Time{}
	}
	life := l.Expires.Sub(l.Created)
	return l.Expires.Add(-min(max(life/5, min(life/2, time.Minute)), 72*time.Hour))
}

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
