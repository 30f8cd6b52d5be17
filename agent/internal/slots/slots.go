// Package slots keeps named tokens in the Consul agent's own slots, and in the
// configuration file from which the agent fills them when it reloads or starts.
//
// The agent never shows what a slot holds, and a reload causes no event. So slots are set
// again on any sign that they may have been lost, and now and then without one.
package slots

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/tokens"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

const (
	// setWithin bounds how long an agent that hangs delays a keeper's renewals.
	setWithin = 3 * time.Second
	// cleanupWithin is how long after the start a Put waits for the cleanup token, whose keeper starts with it.
	cleanupWithin = time.Second
)

// Settings say which slots are kept, and where.
type Settings struct {
	// Names has the name of the token for each slot.
	Names map[string]string
	// DefaultWriter is the name that may go in the slot default although its token can write, or "".
	DefaultWriter string
	// File has an empty Path if there is none to keep.
	File File
	// FileOnly leaves the agent alone.
	FileOnly bool
	Consul   *consul.Client
}

// Equal reports whether Slots with these settings would do the same.
func (s Settings) Equal(other Settings) bool {
	return maps.Equal(s.Names, other.Names) && s.DefaultWriter == other.DefaultWriter &&
		s.File == other.File && s.FileOnly == other.FileOnly && s.Consul == other.Consul
}

// Options are the parts of a Slots.
type Options struct {
	Settings
	// Cleanup returns the token that may set slots, or nil.
	Cleanup func() *secret.Token
	// IsDead reports whether a name's token is known to be dead. It is then not set again,
	// since an operator may have put another in its place.
	IsDead func(name string, token secret.Token) bool
	Log    *intent.Log
	// Changed is called when a slot has another token, or Problems has changed. It must not block.
	Changed func()
}

// Slots is safe for concurrent use.
type Slots struct {
	Options
	started time.Time
	doubted wait.Signal
	// writing keeps an older token from overtaking a newer one. It guards the fields down to mu.
	writing *semaphore.Weighted
	wanted  map[string]secret.Token // the last that a keeper gave for each slot
	set     map[string]secret.Token // the last that the agent took
	// fileBehind is set while the file cannot be written.
	fileBehind bool
	// checked is when the token in the slot default was last judged.
	checked time.Time

	mu      sync.Mutex
	self    consul.Self // zero until the agent has answered
	failure error       // of the last refresh
	// foundWriting is set if the token in the slot default failed a later check. Changing it needs s.writing too.
	foundWriting error
	// unjudged is set while the slot default waits for Consul to say what its new token can do.
	unjudged bool
	inSync   bool // the controller's last step had read agent and catalog
}

// New returns Slots that have no token yet.
func New(o Options) *Slots {
	return &Slots{
		Options: o, started: time.Now(), doubted: wait.NewSignal(),
		writing: semaphore.NewWeighted(1), wanted: map[string]secret.Token{}, set: map[string]secret.Token{},
	}
}

// Sink returns the sink of a name that has slots.
func (s *Slots) Sink(name string) tokens.Sink { return sink{s, name} }

func (s *Slots) slotsOf(name string) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(s.Names)), func(slot string) bool { return s.Names[slot] != name })
}

type sink struct {
	*Slots
	name string
}

func (s sink) Name() string {
	return "the Consul agent's slot " + strings.Join(s.slotsOf(s.name), " and ")
}

// Put writes the file first, so that a reload that follows finds the new token.
func (s sink) Put(ctx context.Context, token secret.Token) error {
	ctx, cancel := context.WithTimeout(ctx, setWithin)
	defer cancel()
	var cleanup *secret.Token // nil unless the agent answers
	var unreachable error
	if !s.FileOnly {
		cleanup, unreachable = s.askAgent(ctx)
	}
	refused := s.refusals(ctx, s.name, token, cleanup)
	// An agent that hangs has used up the time, and the file is needed all the more.
	if err := s.writing.Acquire(context.WithoutCancel(ctx), 1); err != nil {
		return err
	}
	defer s.writing.Release(1)
	for slot, refusal := range refused {
		s.want(slot, token, refusal)
	}
	failures := []error{s.writeFile(), unreachable}
	for _, slot := range s.slotsOf(s.name) {
		switch {
		case cleanup == nil:
		case refused[slot] != nil:
			failures = append(failures, refused[slot])
		default:
			failures = append(failures, s.setSlot(ctx, *cleanup, slot))
		}
	}
	return errors.Join(failures...)
}

// want notes the token for a slot, unless it was refused. The slot then keeps what it has. It needs s.writing.
func (s *Slots) want(slot string, token secret.Token, refusal error) {
	if refusal == nil {
		s.wanted[slot] = token
	}
	if slot != consul.SlotDefault {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if refusal == nil {
		s.checked, s.foundWriting = time.Now(), nil
	}
	s.unjudged = errors.Is(refusal, errUnknownRights)
}

var errNoCleanup = errors.New("there is no valid cleanup token to set it with")

// askAgent returns the cleanup token, and learns the agent's version.
func (s *Slots) askAgent(ctx context.Context) (*secret.Token, error) {
	cleanup := s.Cleanup()
	for cleanup == nil && time.Since(s.started) < cleanupWithin && wait.Sleep(ctx, cleanupWithin/50) {
		cleanup = s.Cleanup()
	}
	if cleanup == nil {
		return nil, errNoCleanup
	}
	self, err := s.Consul.Self(ctx, *cleanup)
	if err != nil {
		return nil, explain(err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.self = self
	return cleanup, nil
}

func (s *Slots) agent() consul.Self {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.self
}

func explain(err error) error {
	if errors.Is(err, consul.ErrDenied) {
		return fmt.Errorf("the cleanup token needs agent:write on this node, "+
			"as regkeep init policy-cleanup -agent-slots prints it: %w", err)
	}
	return err
}

// setSlot needs s.writing.
func (s *Slots) setSlot(ctx context.Context, cleanup secret.Token, slot string) error {
	token, wanted := s.wanted[slot]
	if !wanted {
		return nil
	}
	if err := s.agent().CheckSlot(slot); err != nil {
		return err
	}
	if err := s.Consul.SetSlot(ctx, cleanup, slot, token); err != nil {
		return explain(err)
	}
	if s.set[slot] != token {
		s.set[slot] = token
		s.Doubt() // a reload that is under way may have read the old file
	}
	old, known := s.Log.Slots.Get(slot)
	if known && old.Role != s.Names[slot] && s.fileBehind {
		return nil // the other name's token is still in the file, and lives while the log has it
	}
	if old != (intent.Slot{Role: s.Names[slot], Token: token.Fingerprint()}) {
		s.Log.Slots.Put(slot, intent.Slot{Role: s.Names[slot], Token: token.Fingerprint()})
		s.Log.Append(intent.Event{
			Action: "set-slot", Kind: "token", ID: s.Names[slot], Role: s.Names[slot], Token: token.Fingerprint(),
			Reason: "the Consul agent took it in the slot " + slot,
		})
		s.Changed()
	}
	return nil
}
