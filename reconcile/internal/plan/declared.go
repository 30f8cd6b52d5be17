package plan

import (
	"bytes"
	"cmp"
	"maps"
	"slices"
	"time"

	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/internal/tokenhealth"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/intent"
	"regkeep/tokens/problem"
)

// Declared is what the plans of units and their writes need to know of the services directory.
type Declared struct {
	// Wanted has the declared entries and their parts. Managed has those of them that the agent
	// has accepted and whose declaration -exclude does not match, with the name of each.
	Wanted  map[registry.Key]bool
	Managed map[registry.Key]string

	wantedBy map[nameAndKey]bool
	// registering has the declarations that are about to be sent, which takes the new
	// token along. One that the agent refuses does not, and the running version has to move.
	registering map[registry.Key]bool
	// Without a data directory, these say how each declared entry stands, and on which token.
	parts   map[registry.Key]part
	applied map[registry.Key]intent.Applied
}

type nameAndKey struct {
	role string
	key  registry.Key
}

// Keeps reports whether an entry that one of a name's declarations has dropped lives on in another
// declaration. That of another name counts only once the agent has accepted it.
func (d Declared) Keeps(key registry.Key, role string) bool {
	return d.wantedBy[nameAndKey{role, key}] || d.Managed[key] != ""
}

// noteConditions times the conditions that must last before they are acted on: a
// declared entry that the agent lacks, as it does in a reload, and a declaration
// that is gone, as it is while an editor saves.
func (p *nodePlanner) noteConditions(wanted map[registry.Key]declaration) {
	p.decision.since = map[task.Task]time.Time{}
	unknown := func(key registry.Key) bool { return !p.local.Knows(key) }
	for key, applied := range p.Applied {
		t := task.Task{Action: task.Register, Key: key}
		switch _, isWanted := wanted[key]; {
		case !isWanted && !p.hasDirectory(RoleOf(applied)):
			continue // without the setting, nothing says that it is no longer declared
		case !isWanted:
			t.Action = task.Deregister
		case !unknown(key) && !slices.ContainsFunc(applied.Parts, unknown):
			continue
		}
		p.decision.since[t] = cmp.Or(p.Last.since[t], p.Now)
	}
}

func (p *nodePlanner) planDeclared() {
	declared := Declared{
		Wanted: map[registry.Key]bool{}, Managed: map[registry.Key]string{}, registering: map[registry.Key]bool{},
		wantedBy: map[nameAndKey]bool{}, parts: p.parts, applied: p.Applied,
	}
	p.decision.Declared = declared
	for _, dir := range p.Directories {
		for _, message := range dir.Problems {
			p.problemOf(dir.Role, problem.ServicesDir, "%s", message)
		}
	}
	force := p.inForce(p.Facts)
	wanted := force.wanted
	p.decision.Problems = append(p.decision.Problems, force.problems...)
	p.noteConditions(wanted)
	// Those sent longest ago go first, so that none waits for ever under frequent rotation.
	oldestFirst := func(a, b registry.Key) int {
		return cmp.Or(p.Applied[a].Moved.Compare(p.Applied[b].Moved), a.Compare(b))
	}
	for _, key := range slices.SortedFunc(maps.Keys(wanted), oldestFirst) {
		d, excluded := wanted[key], p.Policy.Exclude.Match(key.ID)
		var accepted []registry.Key
		if applied, known := p.Applied[key]; known && RoleOf(applied) == d.role {
			accepted = applied.Accepted()
		}
		for _, part := range d.Keys() {
			declared.Wanted[part], declared.wantedBy[nameAndKey{d.role, part}] = true, true
			if !excluded && slices.Contains(accepted, part) {
				declared.Managed[part] = d.role
			}
		}
		if !excluded {
			p.planRegister(d)
		}
	}
	for _, key := range slices.SortedFunc(maps.Keys(p.Applied), registry.Key.Compare) {
		p.planDeregister(key)
	}
}

func (p *nodePlanner) planRegister(d declaration) {
	reason := p.whyRegister(d)
	if reason == "" {
		return
	}
	// Without the right to read its target, such a check can crash the agent.
	hasToken := p.Policy.Token(d.role) != nil
	if missing, _ := p.Rights.Missing(d.role, tokenhealth.ReadsOfDeclaration(d.Declaration)); missing != "" && hasToken {
		p.problemOf(d.role, problem.ServicesDir, "%s is not registered, since it has a check with alias_node and %s", d.Key, missing)
		return
	}
	t := task.Task{Action: task.Register, Key: d.Key}
	_, lost := p.decision.since[t]
	p.decision.Declared.registering[d.Key] = hasToken && p.Retries.Of(t).Err == nil
	p.planDeclaration(Step{Task: t, Role: d.role, Declaration: &d.Declaration, Reason: reason, Fought: lost && !p.Applied[d.Key].Pending})
}

func (p *nodePlanner) planDeregister(key registry.Key) {
	t := task.Task{Action: task.Deregister, Key: key}
	since, gone := p.decision.since[t]
	switch {
	case !gone || isExcluded(p.Facts, p.Applied[key]) || scope.Protects(p.Policy.Rules, key, p.agent):
	case !p.Reached(since.Add(scope.ShortGrace(p.Policy.Rules))):
	case !p.GC:
		p.problem(problem.ServicesDir, "%s is no longer declared, and stays registered because of -gc=false", key)
	default:
		p.planDeclaration(Step{Task: t, Role: RoleOf(p.Applied[key]), Reason: "it is no longer declared in " + p.Applied[key].File})
	}
}

// whyRegister compares a declaration with what was last applied, not with what
// Consul shows, so that fields added by others cause no rewrite.
func (p *nodePlanner) whyRegister(d declaration) string {
	applied, known := p.Applied[d.Key]
	since, missing := p.decision.since[task.Task{Action: task.Register, Key: d.Key}]
	if known && !p.HasFiles {
		p.count(applied.Token, 1, 0) // also while an edit is refused, which keeps the token alive
	}
	switch {
	case !known || applied.Pending || RoleOf(applied) != d.role:
		return "it is declared in " + d.File
	case !bytes.Equal(applied.Body, d.Body) || applied.File != d.File:
		return "its definition in " + d.File + " changed"
	case missing && p.Reached(since.Add(driftAfter)):
		return "it is declared in " + d.File + " and the agent has lost it"
	case slices.ContainsFunc(d.Keys(), p.isOverwritten):
		return "it is declared in " + d.File + " and a withdrawn token has overwritten it"
	case p.HasFiles: // from here on it moves like any other entry
		return ""
	}
	return p.whyMove(d)
}

// isOverwritten reports whether an entry's file was written under a withdrawn token.
func (p *nodePlanner) isOverwritten(key registry.Key) bool {
	e := p.local.Files[key]
	return e != nil && p.party(stored(e, p.local.Files[registry.ServiceKey(e.ServiceID)]), "").Withdrawn
}

// whyMove is for a node whose files cannot be read. The tokens of single checks are
// then unknown, so a declaration moves whole or not at all.
func (p *nodePlanner) whyMove(d declaration) string {
	applied, token := p.Applied[d.Key], p.Policy.Token(d.role)
	if token == nil {
		return ""
	}
	lacks, answered := p.Rights.Missing(d.role, tokenhealth.ReadsOfProxy(d.Proxy(), p.Self))
	if applied.Token == token.Fingerprint() {
		if lacks != "" && answered {
			p.problem(problem.Permission, "the proxy of %s reads the catalog with its token and gets only a part of it: %s", d.Key, lacks)
		}
		return ""
	}
	var worst stay
	for _, check := range d.Checks() {
		if why := p.stayOfProbe(check.ID, check.Probe, applied.Moved); why.kind > worst.kind {
			worst = why
		}
	}
	switch {
	case lacks != "":
		worst = stay{untilOwnerActs, "it stays on it, since its proxy reads the catalog with its token and " + lacks}
	case worst.kind != untilOwnerActs && d.Proxy().Kind != "":
		worst = stay{} // a proxy cannot wait: its configuration stops with its token
	}
	if worst.kind == notStaying {
		return "its token was replaced"
	}
	p.leaveKey(d.Key, applied.Token, "its token was replaced", worst)
	return ""
}

func (p *nodePlanner) planDeclaration(s Step) {
	retry, token := p.Retries.Of(s.Task), p.Policy.Token(s.Role)
	if retry.Stuck() {
		p.problemOf(s.Role, problem.ServicesDir, "%s: %s failed: %v", s.Key, s.Action, retry.Err)
	}
	applied, known := p.Applied[s.Key]
	if known {
		s.Applied = &applied
	}
	isNew := s.Declaration != nil && retry.Attempts > 0 && isNewAttempt(applied, *s.Declaration, s.Role)
	if (p.attempt(s.Task) || isNew) && token != nil {
		s.Token = *token
		p.decision.Steps = append(p.decision.Steps, s)
		if !retry.Stuck() {
			p.setBusy()
		}
	}
}

// isNewAttempt reports whether a definition gets a try at once although the last one under its
// ID failed: it has been edited since, or it is another name's and has not been sent before.
func isNewAttempt(applied intent.Applied, d registry.Declaration, role string) bool {
	if RoleOf(applied) == role {
		return !bytes.Equal(applied.Body, d.Body)
	}
	return !applied.SentEarlier(d.Body)
}
