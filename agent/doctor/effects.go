package doctor

import (
	"fmt"
	"slices"
	"time"

	"regkeep/registry"
)

// slowProbe is the interval from which one more is worth a warning.
const slowProbe = 15 * time.Second

// checkMoveEffects warns of what a move changes for the checks in scope, once for each kind.
func (e *checker) checkMoveEffects() {
	inScope := map[registry.Key]bool{}
	for _, entry := range e.Entries {
		inScope[entry.Key] = entry.InScope
	}
	for _, effect := range []struct {
		applies      func(registry.Probe) bool
		check        string
		text, remedy string
	}{
		{
			func(p registry.Probe) bool { return p.AliasNode != "" }, "unmovable",
			"has an AliasNode and is never moved, since that would stall the whole agent; it freezes when its token dies",
			"register it under a token that is not rotated, or use another kind of check",
		},
		{
			func(p registry.Probe) bool { return p.FailuresBeforeCritical > 1 }, "move-effects",
			"has failures_before_critical, which the first probe after each move bypasses: one failure at that moment makes it critical",
			"rotate less often, or -exclude its service and give that a token that is not rotated",
		},
		{
			func(p registry.Probe) bool { return p.SuccessBeforePassing > 1 }, "move-effects",
			"has success_before_passing; it is not moved while it is critical, but the first probe after a move bypasses the count",
			"",
		},
		{
			func(p registry.Probe) bool { return p.Interval >= slowProbe }, "move-effects",
			"is probed rarely, and after a move a failure can take two intervals to show",
			"shorten its interval if that is too long",
		},
	} {
		var ids []string
		for key, file := range e.files {
			if key.Kind == registry.KindCheck && effect.applies(file.Probe) && (inScope[key] || inScope[registry.ServiceKey(file.ServiceID)]) {
				ids = append(ids, key.ID)
			}
		}
		if len(ids) > 0 {
			e.add(Warning, effect.check, fmt.Sprintf("check %q (%d in all) %s", slices.Min(ids), len(ids), effect.text), effect.remedy)
		}
	}
}
