package tokens

import (
	"time"

	"github.com/hashicorp/go-hclog"

	"regkeep/tokens/internal/timing"
)

// Options configure a Keeper. Role, Source and Verifier are required.
type Options struct {
	Role     string // the token's name; the key in the Store
	Source   Source
	Verifier Verifier
	Store    *Store // nil keeps nothing across restarts

	// Inspector, if set, is asked in place of the Verifier.
	Inspector Inspector
	// Vault, if set, renews and revokes the leases left from an earlier Source.
	Vault *Vault
	// Consul, if set, logs out the tokens left from an earlier Source.
	Consul *ConsulAuth

	Sink     string // the file that each new token is written to
	Sinks    []Sink // the other places that it is put in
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

	Log     hclog.Logger // receives the events, but not the problems: see State
	Record  func(Event)  // receives the history
	Changed func()       // says that State has changed; must not block
}

// keeperConfig is Options with the defaults filled in, and with the particular
// sinks and issuers turned into lists.
type keeperConfig struct {
	role      string
	source    Source
	issuers   []issuer // the source's, if any, and then those of earlier sources
	verifier  Verifier
	inspector Inspector // may be nil
	store     *Store
	sinks     []Sink
	command   string

	rotateEvery, overlap time.Duration
	checkEvery           time.Duration
	dryRun               bool
	mintPace             timing.Pace

	startsAgent, provisional bool

	log       hclog.Logger
	onEvent   func(Event) // may be nil
	onChanged func()      // may be nil
}

func (o Options) keeperConfig() keeperConfig {
	c := keeperConfig{
		role: o.Role, source: o.Source, verifier: o.Verifier, inspector: o.Inspector, store: o.Store,
		command: o.OnRotate, rotateEvery: o.RotateEvery, overlap: o.Overlap, dryRun: o.DryRun, mintPace: timing.IssuerPace(),
		checkEvery: o.CheckEvery, startsAgent: o.StartsAgent, provisional: o.Provisional,
		log: orQuiet(o.Log).With("role", o.Role), onEvent: o.Record, onChanged: o.Changed,
	}
	if c.store == nil {
		c.store = memoryStore()
	}
	for _, i := range []issuer{o.Source.issuer(), o.Vault.issuer(), o.Consul.issuer()} {
		if i != nil {
			c.issuers = append(c.issuers, i)
		}
	}
	if o.Sink != "" {
		c.sinks = []Sink{FileSink{Path: o.Sink}}
	}
	c.sinks = append(c.sinks, o.Sinks...)
	return c
}

func orQuiet(log hclog.Logger) hclog.Logger {
	if log == nil {
		return hclog.NewNullLogger()
	}
	return log
}
