// Package setup has the plan that regkeep setup servers and regkeep setup node show and carry out.
//
// A plan lists only what differs from the settings, so a run that has nothing to do has an empty
// one. It is worked out from what exists now, and no state is kept between runs. That is how a run
// that was killed is finished by the next.
package setup

import "slices"

// Action is what a change does to its object.
type Action string

// The actions.
const (
	Create  Action = "create"
	Update  Action = "update"
	Delete  Action = "delete"
	Restart Action = "restart"
	// Leave marks an object that differs and that setup does not touch. The Detail says why, and what to do.
	Leave Action = "leave"
)

// Change is one difference. It never holds a secret.
type Change struct {
	Action Action `json:"action"`
	Kind   string `json:"kind"` // such as consul-policy or file
	Name   string `json:"name"`
	Detail string `json:"detail,omitempty"` // what differs, as a phrase
	Done   bool   `json:"done"`             // this run has carried it out
}

// Plan is the result of a run, with or without -apply.
type Plan struct {
	Changes []Change
	// Notes are whole sentences for the reader, such as the next step. They do not affect the exit code.
	Notes []string
}

// Changed reports whether the run has changed anything.
func (p Plan) Changed() bool {
	return slices.ContainsFunc(p.Changes, func(c Change) bool { return c.Done })
}

// Settled reports whether nothing differs any more.
func (p Plan) Settled() bool {
	return !slices.ContainsFunc(p.Changes, func(c Change) bool { return !c.Done })
}

// Tally counts a plan's changes by what became of them.
type Tally struct{ Done, Pending, Left int }

// Tally counts the changes.
func (p Plan) Tally() (t Tally) {
	for _, c := range p.Changes {
		switch {
		case c.Done:
			t.Done++
		case c.Action == Leave:
			t.Left++
		default:
			t.Pending++
		}
	}
	return t
}
