package slots

import (
	"slices"

	"regkeep/tokens/secret"
)

// HoldsUnknown reports whether the file has a token for one of the name's slots that is none of these.
func (s sink) HoldsUnknown(known []secret.Token) bool {
	if s.File.Path == "" {
		return false
	}
	have, _ := s.File.Read() // Put reports a file that cannot be read
	return slices.ContainsFunc(s.slotsOf(s.name), func(slot string) bool {
		return !have[slot].IsZero() && !slices.Contains(known, have[slot])
	})
}
