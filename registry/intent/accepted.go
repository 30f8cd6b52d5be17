package intent

import (
	"slices"

	"regkeep/registry"
)

// Accepted lists the IDs that the agent is known to have accepted from this declaration's
// name, in this version or an earlier one. It owns those and no others.
func (a Applied) Accepted() []registry.Key {
	if a.Pending && a.Token == "" {
		return nil
	}
	return slices.DeleteFunc(a.Keys(), func(key registry.Key) bool { return slices.Contains(a.Unaccepted, key) })
}

// MayBeRegistered is false for a declaration of which the agent has accepted no version. Whatever
// holds its ID is then someone else's, unless the ID was free and a crash hid the agent's answer.
func (a Applied) MayBeRegistered() bool { return !a.Pending || a.Token != "" || a.Creates }
