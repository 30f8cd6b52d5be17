package tokens

import (
	"fmt"
	"time"

	"regkeep/tokens/problem"
)

// reportExpiry reports a current token that Consul is about to end, and has it
// verified when the time has come.
func (k *Keeper) reportExpiry() {
	current := k.tokens.Current
	if current == nil || current.Dead || current.Life.Expires.IsZero() {
		k.problems.Clear(jobExpiry)
		return
	}
	// A source with an issuer replaces the token in time, or reports why it cannot.
	if k.Source.issuer() == nil && k.nextWake.Reached(current.Life.WarnAt()) {
		k.problems.Put(jobExpiry, problem.TokenExpiring, k.expiryMessage(current))
	} else {
		k.problems.Clear(jobExpiry)
	}
	if expires := current.expires(); !expires.IsZero() && k.nextWake.Reached(expires) && !k.checks.askedAtExpiry {
		k.checks.askedAtExpiry = true
		k.Suspect()
	}
}

// followEndedLease has a current token verified again and again once its lease is over, since its issuer
// may revoke it at any moment. The gaps grow, because a sealed Vault revokes nothing for hours.
func (k *Keeper) followEndedLease() {
	const shortest, longest = time.Second, time.Minute
	current := k.tokens.Current
	if current == nil || current.Dead || !current.leased() || k.checks.wanted {
		return
	}
	ends := current.expires()
	if ends.IsZero() || !k.nextWake.Reached(ends) {
		return
	}
	if k.nextWake.Reached(k.checked.Add(min(max(k.checked.Sub(ends)/2, shortest), longest))) {
		k.checks.wanted = true
		k.nextWake.Now()
	}
}

func (k *Keeper) expiryMessage(current *tokenRecord) string {
	at := current.Life.Expires.UTC().Format(time.RFC3339)
	if current.outlivedLife {
		return fmt.Sprintf("the %s token %s expires at %s and still works, so this machine's clock is ahead of the "+
			"Consul servers' and cannot tell how long is left; set the clock", k.Role(), current.fingerprint(), at)
	}
	return fmt.Sprintf("the %s token %s expires at %s, and Consul never extends a token; supply a new one in %s",
		k.Role(), current.fingerprint(), at, k.Source.name())
}
