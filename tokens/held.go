package tokens

import (
	"encoding/json"
	"math/rand/v2"
	"slices"
	"time"

	"regkeep/tokens/secret"
)

// term is the lifetime of a lease or of a Vault token, as last reported.
type term struct {
	Start   time.Time     `json:"start"`
	Renewed time.Time     `json:"renewed"`
	Ends    time.Time     `json:"ends,omitzero"`   // zero: never, or unknown
	Grant   time.Duration `json:"grant,omitzero"`  // what a full renewal gives
	Final   bool          `json:"final,omitzero"`  // renewal no longer extends it
	Jitter  float64       `json:"jitter,omitzero"` // in [0, 1); kept so that a restart keeps the schedule
}

func newTerm(start time.Time, ttl time.Duration, renewable bool) term {
	t := term{Start: start, Renewed: start, Grant: ttl, Final: !renewable, Jitter: rand.Float64()}
	if ttl > 0 {
		t.Ends = start.Add(ttl)
	}
	return t
}

// extend records a renewal. Less than a full grant means the maximum TTL is near.
func (t *term) extend(at time.Time, ttl time.Duration, renewable bool) {
	t.Renewed, t.Ends = at, at.Add(ttl)
	t.Final = !renewable || ttl <= 0 || ttl < t.Grant
}

// observe records the time left on what a cache renews. The cache does so with
// more than a fifth of a grant left, so less means that the maximum TTL is near.
func (t *term) observe(at time.Time, left time.Duration) {
	t.Renewed, t.Ends = at, at.Add(left)
	t.Final = left <= t.Grant/5
}

func (t *term) renewable() bool { return !t.Final && !t.Ends.IsZero() }

func (t *term) over(now time.Time) bool { return passed(t.Ends, now) }

// renewAt comes well before replaceAt, to leave time for retries.
func (t *term) renewAt() time.Time { return between(t.Renewed, t.Ends, 0.40+0.10*t.Jitter) }

// replaceAt is about two thirds through the whole life once its end is known,
// and until then two thirds through the last grant, a point that is reached
// only while renewal fails. It is zero for a term without end.
func (t *term) replaceAt() time.Time {
	if t.Ends.IsZero() {
		return time.Time{}
	}
	from := t.Renewed
	if t.Final {
		from = t.Start
	}
	return between(from, t.Ends, 0.60+0.10*t.Jitter)
}

// held is one Consul token and what is known of it.
type held struct {
	Token  plain           `json:"token"`
	Source string          `json:"source"`
	Lease  string          `json:"lease,omitzero"`
	Term   term            `json:"term"`
	Life   secret.Lifetime `json:"life,omitzero"` // as Consul sees it

	// A lease dies with the Vault token that made it.
	Parent     secret.Fingerprint `json:"parent,omitzero"`
	ParentEnds time.Time          `json:"parent_ends,omitzero"`

	Reason    string `json:"reason,omitzero"` // why it was obtained, or given up
	Dead      bool   `json:"dead,omitzero"`
	NoOverlap bool   `json:"no_overlap,omitzero"`
	Forced    bool   `json:"forced,omitzero"` // to be revoked even while in use
	// WasReleased outlasts a restart, after which every token counts as in use.
	// It only decides which token gives way when too many are retiring.
	WasReleased bool `json:"was_released,omitzero"`

	renewal, revocation retry
	released            bool // as this Keeper last saw it
}

func (h *held) fingerprint() secret.Fingerprint { return h.Token.Fingerprint() }

func (h *held) leased() bool { return h.Lease != "" }

func (h *held) expires() time.Time { return earliest(h.Term.Ends, h.ParentEnds, h.Life.Expires) }

func (h *held) renewable(now time.Time) bool {
	return h.leased() && !h.Dead && h.Term.renewable() && !h.Term.over(now)
}

func (h *held) gone(now time.Time) bool { return h.Dead || passed(h.expires(), now) }

// ring is all the tokens of one role.
type ring struct {
	Current  *held   `json:"current,omitempty"`
	Pending  *held   `json:"pending,omitempty"`
	Retiring []*held `json:"retiring,omitempty"` // oldest first
	Unwanted []*held `json:"unwanted,omitempty"` // leases that only await revocation

	// CutOff are tokens that were given up while in use, for as long as they are.
	CutOff []secret.Fingerprint `json:"cut_off,omitempty"`

	// Announced is the last token for which the sink and the command succeeded.
	Announced secret.Fingerprint `json:"announced,omitzero"`

	rotations int
}

// kept lists the tokens that may be in use, or soon will be.
func (r *ring) kept() []*held {
	var list []*held
	for _, h := range []*held{r.Current, r.Pending} {
		if h != nil {
			list = append(list, h)
		}
	}
	return append(list, r.Retiring...)
}

func (r *ring) all() []*held { return append(r.kept(), r.Unwanted...) }

// clone copies what outlasts a Keeper.
func (r *ring) clone() ring {
	one := func(h *held) *held {
		if h == nil {
			return nil
		}
		c := *h
		c.renewal, c.revocation, c.released = retry{}, retry{}, false
		return &c
	}
	c := ring{Current: one(r.Current), Pending: one(r.Pending), CutOff: slices.Clone(r.CutOff), Announced: r.Announced, rotations: r.rotations}
	for _, h := range r.Retiring {
		c.Retiring = append(c.Retiring, one(h))
	}
	for _, h := range r.Unwanted {
		c.Unwanted = append(c.Unwanted, one(h))
	}
	return c
}

// plain is a token that JSON reveals. It is for the leases file alone.
type plain struct{ secret.Token }

func (p plain) MarshalJSON() ([]byte, error) { return json.Marshal(p.Reveal()) }

func (p *plain) UnmarshalJSON(data []byte) error {
	var value string
	err := json.Unmarshal(data, &value)
	p.Token = secret.New(value)
	return err
}
