package plan

import (
	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/registry/intent"
)

// WithoutToken describes the entries from their files alone, while no token can read the
// agent. Those on regkeep's tokens or on dead ones are stranded; nothing is known of the others.
func WithoutToken(facts *Facts, files registry.Set, applied map[registry.Key]intent.Applied) (entries []report.EntryStatus) {
	for key, e := range files {
		if e.ServiceID != "" || e.Maintenance || facts.Policy.InPlace(e) || !facts.isHeld(e.Token) && !facts.Status(e.Token).Dead {
			continue
		}
		assignment := facts.Policy.Assign(&registry.Unit{Head: e})
		status := report.EntryStatus{
			Key: key, Name: e.Name, Origin: originOfStored(assignment.Whole), State: report.StateStranded, Token: e.Token.Fingerprint(), InScope: assignment.Whole,
			Detail: "its token is dead or unconfirmed, and " + facts.noToken(assignment.Role, "move it to"),
		}
		if assignment.Whole {
			status.Role = assignment.Role
		}
		if _, declared := applied[key]; declared {
			status.Origin = report.OriginDeclared
		}
		if assignment.Excluded {
			status.State = report.StateExcluded
		}
		entries = append(entries, status)
	}
	return entries
}
