package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"

	"regkeep/reconcile"
	"regkeep/reconcile/orphan"
	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/registry/definitions"
	"regkeep/registry/intent"
	"regkeep/registry/nomad"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

const (
	// watchFor is long enough for a difference to count as drift.
	watchFor    = 1300 * time.Millisecond
	watchAtMost = 20 * time.Second
	passEvery   = 150 * time.Millisecond
)

// observe runs dry passes until drift and orphans have lasted long enough to be reported.
func (e *checker) observe(ctx context.Context) reconcile.Report {
	rules := e.settings.Rules
	rules.Grace = time.Second // nothing is deleted on this evidence
	r := reconcile.New(reconcile.Options{
		Consul: e.consul, Nomad: e.nomad, DataDir: e.dataDir, Log: intent.InMemory(), Logger: hclog.NewNullLogger(),
		Rules: rules, DryRun: true, ProbeAll: true, Wake: func() {},
	})
	defer r.Close()
	in := reconcile.Input{Cleanup: cmp.Or(e.cleanup(), e.tokens[registry.RegistrationRole])}
	for _, t := range e.settings.Tokens() {
		name := reconcile.Name{Role: t.Name, Current: e.tokens[t.Name], AdoptServices: t.AdoptServices, Slots: t.AgentSlots}
		name.PerService, name.ExtendWorkloads = t.PerService(), t.ExtendWorkloads
		if name.Current != nil {
			name.Held = []secret.Token{*name.Current}
		}
		if t.ServicesDir != "" {
			name.Declared = definitions.Load(t.ServicesDir)
		}
		if t.Name != registry.CleanupRole {
			in.Names = append(in.Names, name)
		}
	}

	start := time.Now()
	var since time.Time // of the first whole reading
	for {
		step := r.Pass(ctx, in)
		if step.Complete && since.IsZero() {
			since = time.Now()
		}
		waiting := slices.ContainsFunc(step.Orphans, func(o *orphan.Orphan) bool { return o.Result == orphan.Waiting })
		// A missing rule, or trouble with Nomad, is no reason to stop waiting for the catalog's first answer.
		unread := problem.ConsulServers.In(step.Problems) || problem.ConsulAgent.In(step.Problems) ||
			!step.Observed && len(step.Problems) > 0
		failing := !step.Complete && unread && time.Since(start) > watchFor
		if failing || step.Complete && !waiting && time.Since(since) > watchFor || time.Since(start) > watchAtMost {
			return step
		}
		if !wait.Sleep(ctx, passEvery) {
			return step
		}
	}
}

func (e *checker) checkEntries(ctx context.Context) {
	step := e.observe(ctx)
	running := e.askDaemon(ctx)
	before := len(e.Findings)
	for _, p := range step.Problems {
		switch p.Code {
		case problem.Permission, problem.Nomad: // they are checked on their own, rule by rule
			e.addFor(p.Role, Unknown, "entries", "not every entry could be judged: "+p.Message, "")
		case problem.ConsulAgent, problem.ConsulServers:
			e.add(Failed, string(p.Code), p.Message, "")
		default:
			e.addFor(p.Role, Problem, string(p.Code), p.Message, "")
		}
	}
	if !step.Complete && e.Count(Failed) == 0 {
		e.add(Failed, "consul-servers", "the catalog could not be read", reachServers)
	}
	handled, roles := handledEntries(running), rolesOf(running)
	nodeIsWell := !problem.Node.In(step.Problems)
	for _, entry := range step.Entries {
		known, isHandled := handled[entry.Key]
		if isHandled && known.Token == entry.Token && (known.Withdrawn || !entry.Drift && entry.State != report.StateOK) {
			if known.Withdrawn {
				e.add(Problem, "stranded", known.String()+": "+known.Detail, "deregister it, or have its owner register it again under another token")
			}
			e.Entries = append(e.Entries, known)
			continue
		}
		if isHandled && entry.Origin == report.OriginConfig {
			entry.Origin = known.Origin
		}
		e.checkEntry(entry, nodeIsWell)
		if role := roles[entry.Token]; role != "" {
			entry.InScope, entry.Role = true, role
			if entry.Origin == report.OriginAPI {
				entry.Origin = report.OriginAdopted
			}
		}
		e.Entries = append(e.Entries, entry)
	}
	for _, o := range step.Orphans {
		if o.Result == orphan.Waiting {
			e.add(Unknown, "orphan", fmt.Sprintf("%s may be an orphan: %s", cmp.Or(o.ServiceID, o.CheckID), o.Evidence),
				"regkeep cleanup watches it for long enough to tell")
		} else {
			e.Orphans = append(e.Orphans, o)
			e.add(Problem, "orphan", fmt.Sprintf("%s is an orphan: %s", cmp.Or(o.ServiceID, o.CheckID), o.Evidence), "regkeep cleanup lists it, and removes it with -apply")
		}
	}
	unasked := 0
	for _, u := range step.Unchecked {
		if u.Reason == orphan.NomadUnasked {
			unasked += u.Count
			continue
		}
		e.add(Unknown, "orphan", fmt.Sprintf("%s may or may not be an orphan (%d in all): %s",
			strings.Join(u.Examples, ", "), u.Count, u.Reason), "")
	}
	e.entriesListed = step.Complete
	e.checkNomadUnasked(unasked, roles)
	e.checkTokensAnswered(ctx)
	if step.Complete && len(e.Findings) == before {
		troubles := "stranded or frozen"
		if e.dataDir.Path == "" {
			troubles = "frozen" // their tokens are unknown
		}
		e.add(OK, "entries", fmt.Sprintf("no entry is %s (%d checked), and no orphan was found", troubles, len(step.Entries)), "")
	}
	e.checkProxies(running)
	e.checkDaemon(running)
	e.checkMoveEffects()
}

// checkNomadUnasked says once what is left out without Nomad's address. unasked is the number of entries that only
// Nomad could have judged, and roles has the daemon's tokens.
func (e *checker) checkNomadUnasked(unasked int, roles map[secret.Fingerprint]string) {
	ofAllocations, allKept := 0, e.entriesListed
	for _, entry := range e.Entries {
		if nomad.AllocationOf(entry.ID) != "" {
			ofAllocations++
		}
		isKept := entry.State == report.StateOK && !entry.Drift && entry.Token != "" && roles[entry.Token] != ""
		allKept = allKept && (isKept || !nomad.Owns(entry.ID))
	}
	if e.nomad != nil || ofAllocations+unasked == 0 {
		return
	}
	level := Unknown
	if allKept && unasked <= ofAllocations {
		level = Warning
	}
	e.add(level, "nomad", "this node has Nomad's services, but without nomad_addr Nomad is not asked about them, "+
		"so the services of dead allocations are not looked for",
		"set nomad_addr in the settings, or give -nomad-addr or NOMAD_ADDR")
}

// checkTokensAnswered looks for an entry whose token the servers say nothing of. The dry
// passes take such a token for alive.
func (e *checker) checkTokensAnswered(ctx context.Context) {
	asked := map[secret.Token]bool{}
	for _, file := range e.files {
		if !e.entriesListed || file.Token.IsZero() || asked[file.Token] {
			continue
		}
		asked[file.Token] = true
		if err := e.consul.Verify(ctx, file.Token); err != nil && !errors.Is(err, secret.ErrDead) {
			e.add(Unknown, "entries", fmt.Sprintf("it is unknown whether the token of %s is alive: %v", file.Key, err), "")
			return
		}
	}
}

func (e *checker) checkEntry(entry report.EntryStatus, nodeIsWell bool) {
	daemon := "regkeep agent, with these settings" // which does what the dry passes planned
	if e.settings.DryRun {
		daemon += " but without -dry-run"
	}
	message := entry.String() + ": " + entry.Detail
	if entry.Drift && entry.State != report.StateDrift {
		message += "; the catalog is already out of date"
	}
	switch {
	case entry.Drift && !nodeIsWell:
		e.add(Problem, "frozen", message, "mend the node first; nothing can be repaired until then")
	case entry.State == report.StateMoving:
		e.add(Problem, "stranded", message, daemon+", will move it")
	case entry.State == report.StateStranded && entry.InScope:
		e.add(Problem, "unmovable", message, "remove that obstacle, or have its owner register it again under a live token")
	case entry.State == report.StateStranded && entry.Role != "": // its block awaited an extension
		e.addFor(entry.Role, Problem, "stranded", message, "")
	case entry.State == report.StateStranded:
		e.add(Problem, "stranded", message, "add that rule to those of "+daemon+"; or have its owner register it again under a live token")
	case entry.State == report.StateDrift && entry.InScope:
		remedy := daemon + ", will repair it"
		if strings.Contains(entry.Detail, "; ") { // the rest of it says why not
			remedy = ""
		}
		e.add(Problem, "frozen", message, remedy)
	case entry.State == report.StateDrift:
		e.add(Problem, "frozen", message, "")
	case entry.State == report.StateExcluded && entry.Detail != "":
		e.add(Warning, "stranded", message+", and -exclude matches it", "have its owner register it again under a live token")
	case entry.Origin == report.OriginConfig && !entry.InScope:
		e.add(Warning, "unmovable", entry.String()+" comes from Consul's own configuration, and will freeze if its token dies",
			"move its file to regkeep's -services-dir, without the token; or have a token with agent_slots serve it")
	case !e.self.ScriptChecks && e.hasScript(entry.Key):
		e.add(Warning, "unmovable", entry.String()+" has a script check that the agent would refuse in a move", "set enable_script_checks, or use another kind of check")
	}
}

func (e *checker) hasScript(key registry.Key) bool {
	for _, file := range e.files {
		if file.Script && (file.Key == key || key == registry.ServiceKey(file.ServiceID)) {
			return true
		}
	}
	return false
}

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
