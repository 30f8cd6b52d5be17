package tokens

import (
	"time"

	"regkeep/tokens/secret"

	"github.com/hashicorp/go-hclog"
)

// Options configure a Keeper. Role, Source, Inspector and Store are required.
type Options struct {
	Role      string // the token's name; the key in the Store
	Source    Source
	Inspector Inspector
	Store     *Store

	// Vault, if set, renews and revokes the leases left from an earlier Source.
	Vault *Vault
	// Consul, if set, logs out the tokens left from an earlier Source.
	Consul *ConsulAuth

	Sinks    []Sink // the places that each new token is put in
	OnRotate string // the shell command that runs once they all have it

	RotateEvery time.Duration // the longest a lease stays current; 0 for no limit
	Overlap     time.Duration // how long a released token lives on
	DryRun      bool          // write no sink and run no command

	// CheckEvery, if not zero, is how often Consul is asked about the current token without a reason.
	CheckEvery time.Duration

	// StartsAgent says that the Consul agent needs this token to start. If Consul cannot be asked,
	// a new one then becomes current unverified. If the agent is down, a lease is replaced on suspicion.
	StartsAgent bool
	// Provisional is for the time before Store.Bind. The keeper then revokes nothing
	// and runs no command, and no token counts as handed on.
	Provisional bool

	Log    hclog.Logger // receives the events, but not the problems: see State
	Record func(Event)  // receives the history
	// Ending is told of each token just before it is revoked or forgotten. It must not block.
	Ending  func(secret.Token)
	Changed func() // says that State has changed; must not block
}

func orQuiet(log hclog.Logger) hclog.Logger {
	if log == nil {
		return hclog.NewNullLogger()
	}
	return log
}
