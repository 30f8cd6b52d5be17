package orphan

import (
	"context"
	"crypto/rand"
	"slices"
	"strings"

	"regkeep/reconcile/report"
	"regkeep/registry/consul"
)

// reportHidden keeps a run from passing for complete if its token is shown only some services.
// Rules on services hold on every node, so one node is asked about.
func (w *sweep) reportHidden(ctx context.Context, names []string) {
	if slices.ContainsFunc(w.gaps, func(u Unchecked) bool { return u.Failure }) {
		return
	}
	if len(w.Select.Services) > 0 {
		w.reportHiddenSelection(ctx)
		return
	}
	gap := Unchecked{Count: len(names), Failure: true}
	level, err := w.Consul.SightOf(ctx, w.Cleanup, w.self, names[0])
	if w.Select.Force && level == consul.SeesAllUnlessDenied {
		// SightOf misses only a row whose ID is denied as a name too.
		var lacking []consul.Right
		byID := consul.ReadOn(w.Select.IDs[0])
		lacking, err = w.Consul.Lacks(ctx, w.Cleanup, byID)
		if len(lacking) > 0 {
			level = consul.SeesPart
		}
	}
	switch {
	case err != nil:
		gap.Reason = "it is not known whether ACLs hide services from the token: " + err.Error()
	case level == consul.SeesPart:
		gap.Reason = "ACLs may hide services from the token; give it " + report.Rule("service_prefix", "", "read") +
			" and no rule that denies a service"
		if !w.Select.Force {
			gap.Reason += ", or name the services to look at with -service"
		}
	default:
		return
	}
	w.report(gap)
}

// reportHiddenSelection is for a run that names its services, which may have a token for those alone.
// A pattern is tried with a name that nobody has thought of, which only a rule for its prefix covers.
func (w *sweep) reportHiddenSelection(ctx context.Context) {
	for _, pattern := range w.Select.Services {
		right := consul.ReadOn(pattern)
		rule := right.Rule()
		if prefix, _, isPattern := strings.Cut(pattern, "*"); isPattern {
			right.Segment, rule = prefix+rand.Text(), report.Rule("service_prefix", prefix, "read")
		}
		gap := Unchecked{Count: 1, Examples: []string{pattern}, Failure: true}
		switch lacking, err := w.Consul.Lacks(ctx, w.Cleanup, right); {
		case err != nil:
			gap.Reason = "it is not known whether ACLs hide services from the token: " + err.Error()
		case len(lacking) > 0:
			gap.Reason = "ACLs may hide what -service names from the token; give it " + rule
		default:
			continue
		}
		w.report(gap)
	}
}
