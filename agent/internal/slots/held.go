package slots

import (
	"maps"
	"slices"

	"regkeep/tokens/secret"
)

// Held is the token that was last put in a slot. `regkeep status -json` prints it.
type Held struct {
	Slot  string             `json:"slot"`
	Role  string             `json:"role"`
	Token secret.Fingerprint `json:"token"`
}

// List returns what the intent log has of each slot, in order.
func (s *Slots) List() (list []Held) {
	stored := s.Log.Slots.All()
	for _, slot := range slices.Sorted(maps.Keys(stored)) {
		list = append(list, Held{slot, stored[slot].Role, stored[slot].Token})
	}
	return list
}

// Left returns the leases in slots that their name no longer serves. No sink keeps those
// alive, and the agent would stop working without them. It forgets the slots that hold no
// lease of regkeep's any more.
func (s *Slots) Left(hasLease func(secret.Fingerprint) bool) (tokens []secret.Fingerprint) {
	for _, held := range s.List() {
		switch name := s.Names[held.Slot]; {
		case name == held.Role:
		case hasLease(held.Token):
			tokens = append(tokens, held.Token)
		case name == "":
			s.Log.Slots.Delete(held.Slot)
		}
	}
	return tokens
}
