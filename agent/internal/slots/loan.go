package slots

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"regkeep/registry/consul"
	"regkeep/registry/rights"
	"regkeep/tokens/secret"
)

// Loan is the use of a name's token in a slot. Every slot but one serves the agent alone, and agent_slots
// gives it the token. The slot default also serves each caller that has no token, and Consul even tells
// such a caller the secret. There, agent_slots gives away only the token's reads.
type Loan struct {
	Slot, Name string
	// DefaultWriter is the name whose writes the operator has given to those callers too, or "".
	DefaultWriter string
}

// Writes is what a token was found able to write. The zero value says that nothing is known.
type Writes struct {
	Known bool
	Token []consul.Right
	// Anonymous lists those of them that a caller without a token has anyway.
	Anonymous []consul.Right
}

// errUnknownRights is wrapped if a token stays out of a slot because Consul could not be asked about it.
var errUnknownRights = errors.New("it is not known whether the token can write")

// Judge returns nil if the token may go in the slot. An error names the cause and the next step.
func (l Loan) Judge(found Writes) error {
	loan := rights.Loan{Lender: rights.Lender{Name: l.Name, Lasting: true}, Stored: true}
	loan.Party.Granted = []string{l.Name}
	if l.Slot == consul.SlotDefault {
		loan.Party.Granted = []string{l.DefaultWriter}
	}
	if found.Known {
		reads := []consul.Right{{Resource: "service", Access: "read"}} // which agent_slots gives
		loan.Party.Had, loan.Uses = slices.Concat(reads, found.Anonymous), slices.Concat(reads, found.Token)
	}
	err := rights.Check(loan)
	if lacks, ok := errors.AsType[*rights.LacksError](err); ok {
		return fmt.Errorf("the %s token has %s, and the slot default would give that to every caller without a token; "+
			"move its services to a services_dir and keep that slot for a token that only reads, "+
			"or accept this with default_slot_writer = %q", l.Name, lacks.Right.Rule(), l.Name)
	}
	if err != nil {
		return errUnknownRights
	}
	return nil
}

// Check is Judge, after it has asked Consul what it needs to. The reader is a token that sees every service.
func (l Loan) Check(ctx context.Context, client *consul.Client, self consul.Self, token, reader secret.Token) error {
	if l.Judge(Writes{}) == nil {
		return nil
	}
	writes, err := client.Writes(ctx, token, reader, self, l.Name)
	if err != nil {
		return fmt.Errorf("%w: %w", errUnknownRights, err)
	}
	anonymous, err := client.Has(ctx, consul.Anonymous(), writes...)
	if err != nil {
		return fmt.Errorf("%w: %w", errUnknownRights, err)
	}
	return l.Judge(Writes{Known: true, Token: writes, Anonymous: anonymous})
}

func (s *Slots) loan(slot string) Loan {
	return Loan{Slot: slot, Name: s.Names[slot], DefaultWriter: s.DefaultWriter}
}

// refusals says why a token may not go in each slot of a name. With a nil cleanup token, Consul is not asked.
func (s *Slots) refusals(ctx context.Context, name string, token secret.Token, cleanup *secret.Token) map[string]error {
	refused := map[string]error{}
	for _, slot := range s.slotsOf(name) {
		if cleanup == nil {
			refused[slot] = s.loan(slot).Judge(Writes{})
		} else {
			refused[slot] = s.loan(slot).Check(ctx, s.Consul, s.agent(), token, *cleanup)
		}
	}
	return refused
}

// recheckEvery is how often the token in the slot default is judged again. Its policy may have
// changed, or a service that it can write may have appeared.
const recheckEvery = 5 * time.Minute

// recheck notes whether the token in the slot default can write. Such a token is not set again.
// It is not taken out either, since the agent's DNS would fail. recheck needs s.writing.
func (s *Slots) recheck(ctx context.Context, cleanup *secret.Token) {
	token, wanted := s.wanted[consul.SlotDefault]
	if !wanted || cleanup == nil || time.Since(s.checked) < recheckEvery {
		return
	}
	err := s.loan(consul.SlotDefault).Check(ctx, s.Consul, s.agent(), token, *cleanup)
	if errors.Is(err, errUnknownRights) {
		return
	}
	s.checked = time.Now()
	s.mu.Lock()
	defer s.mu.Unlock()
	if (err == nil) != (s.foundWriting == nil) {
		s.Changed()
	}
	s.foundWriting = err
}

// awaitsAgent reports whether a slot can get its token only once the agent answers.
func (s *Slots) awaitsAgent(slot string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slot == consul.SlotDefault && s.unjudged
}
