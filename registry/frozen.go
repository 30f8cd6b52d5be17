package registry

import (
	"fmt"
	"regexp"
	"slices"
)

// When the agent cannot write a check's row, regkeep may put a worse status there. The
// row's output then begins with a note of the status that froze. So the catalog itself
// remembers what the row may return to, whatever becomes of regkeep's state, and the
// note ends with the agent's next write.
const frozenNote = "regkeep: this check is %s at its agent, which cannot update this row. " +
	"The row froze as %s, with this output: "

var frozenNotePattern = regexp.MustCompile(
	"^" + fmt.Sprintf(regexp.QuoteMeta(frozenNote), "(warning|critical)", "(passing|warning)"))

// Worse returns the worse of two statuses. One that is unknown counts as the best.
func Worse(a, b string) string {
	order := []string{Passing, Warning, Critical}
	if slices.Index(order, b) > slices.Index(order, a) {
		return b
	}
	return a
}

// Frozen returns the status and output that a catalog row had before regkeep made it
// worse. A status that someone else has written since then counts as the frozen one.
func (c *Check) Frozen() (status, output string) {
	output = c.Output()
	note := frozenNotePattern.FindStringSubmatch(output)
	if note == nil || note[1] != c.Status {
		return c.Status, output
	}
	return note[2], output[len(note[0]):]
}

// Worsened reports whether regkeep has made a catalog row worse than it froze.
func (c *Check) Worsened() bool {
	frozen, _ := c.Frozen()
	return frozen != c.Status
}

// NoBetterThanFrozen returns a catalog row with the worse of a status and the one that
// froze. Nothing else changes but for the note in its output.
func (c *Check) NoBetterThanFrozen(status string) *Check {
	frozen, output := c.Frozen()
	row := *c
	row.Status = Worse(frozen, status)
	if row.Status != frozen {
		output = fmt.Sprintf(frozenNote, row.Status, frozen) + output
	}
	fields := parseObject(c.Raw)
	fields.drop("CreateIndex", "ModifyIndex")
	fields["Status"], fields["Output"] = encode(row.Status), encode(output)
	row.Raw = encode(fields)
	return &row
}
