package reconcile

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"time"

	"regkeep/reconcile/guard"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/definitions"
	"regkeep/registry/intent"
)

// wanted returns the declarations in force: those in the files, and those that a
// fault in the files may be hiding, as they were last applied.
func (s *snapshot) wanted() map[registry.Key]registry.Declaration {
	wanted := map[registry.Key]registry.Declaration{}
	if s.declared == nil {
		return wanted
	}
	for key, applied := range s.applied {
		if s.declared.MayStillDeclare(applied.Declaration) {
			wanted[key] = applied.Declaration
		}
	}
	for _, d := range s.declared.Items {
		wanted[d.Key] = d
	}
	return wanted
}

// noteDeclared times the conditions that must last before they are acted on: a
// declared entry that the agent lacks, as it does in a reload, and a declaration
// that is gone, as it is while an editor saves.
func noteDeclared(s *snapshot, old, next sinceMap) {
	if s.declared == nil {
		return
	}
	wanted := s.wanted()
	for key, applied := range s.applied {
		if _, ok := wanted[key]; !ok {
			old.carry(next, task{actDeregister, key}, s.now)
		} else if !s.local.knows(key) || slices.ContainsFunc(applied.Parts, func(part registry.Key) bool { return !s.local.knows(part) }) {
			old.carry(next, task{actRegister, key}, s.now)
		}
	}
}

func (pl *planner) planDeclared() {
	if pl.declared == nil {
		return
	}
	for _, message := range pl.declared.Problems {
		pl.problem(codeDeclared, "%s", message)
	}
	wanted := pl.wanted()
	for _, key := range slices.SortedFunc(maps.Keys(wanted), registry.Key.Compare) {
		d := wanted[key]
		if pl.rules.Exclude.Match(key.ID) {
			continue
		}
		pl.ours[key] = true
		for _, part := range d.Parts {
			pl.ours[part] = true
		}
		reason := pl.whyRegister(d)
		if reason == "" {
			continue
		}
		// Without the right to read its target, such a check can crash the agent.
		if missing, _ := pl.rights.missing(readsOfDeclaration(d)); missing != "" && pl.current != nil {
			pl.problem(codeDeclared, "%s is not registered, since it has a check with alias_node and %s", key, missing)
			continue
		}
		t := task{actRegister, key}
		_, lost := pl.since[t]
		pl.planDeclaration(step{task: t, declaration: &d, reason: reason, fought: lost && !pl.applied[key].Pending})
	}
	for _, key := range slices.SortedFunc(maps.Keys(pl.applied), registry.Key.Compare) {
		t := task{actDeregister, key}
		since, gone := pl.since[t]
		switch {
		case !gone || pl.rules.protects(key, pl.local.agent) || !pl.reached(since.Add(pl.rules.grace(CatalogOnly))):
		case !pl.gc:
			pl.problem(codeDeclared, "%s is no longer declared, and stays registered because of -gc=false", key)
		default:
			pl.planDeclaration(step{task: t, reason: "it is no longer declared in " + pl.applied[key].File})
		}
	}
}

// whyRegister compares a declaration with what was last applied, not with what
// Consul shows, so that fields added by others cause no rewrite.
func (pl *planner) whyRegister(d registry.Declaration) string {
	applied, known := pl.applied[d.Key]
	since, missing := pl.since[task{actRegister, d.Key}]
	if known && pl.local.files == nil {
		pl.onToken[applied.Token]++ // also while an edit is refused, which keeps the token alive
	}
	switch {
	case !known || applied.Pending:
		return "it is declared in " + d.File
	case !bytes.Equal(applied.Body, d.Body) || applied.File != d.File:
		return "its definition in " + d.File + " changed"
	case missing && pl.reached(since.Add(driftAfter)):
		return "it is declared in " + d.File + " and the agent has lost it"
	case pl.local.files != nil: // from here on it moves like any other entry
		return ""
	}
	if pl.current == nil {
		return ""
	}
	lacks, answered := pl.rights.missing(pl.readsOfDeclaredProxy(d))
	if applied.Token == pl.fingerprint(*pl.current) {
		if lacks != "" && answered {
			pl.problem(codePermission, "the proxy of %s reads the catalog with its token and gets only a part of it: %s", d.Key, lacks)
		}
		return ""
	}
	// Without the files, the tokens of single checks are unknown, so it moves whole or not at all.
	var worst stay
	for _, check := range d.Checks() {
		if why := pl.stayOfProbe(check.ID, check.Probe, applied.Moved); why.kind > worst.kind {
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
	pl.leaveKey(d.Key, applied.Token, "its token was replaced", worst)
	return ""
}

func (pl *planner) planDeclaration(s step) {
	b := pl.setbacks[s.task]
	if b.stuck() {
		pl.problem(codeDeclared, "%s: %s failed: %v", s.key, s.action, b.err)
	}
	// A definition that has been edited since it was refused gets a try at once.
	edited := s.declaration != nil && b.attempts > 0 && !bytes.Equal(pl.applied[s.key].Body, s.declaration.Body)
	if (pl.attempt(s.task) || edited) && pl.current != nil {
		pl.declares = append(pl.declares, s)
		pl.busy = pl.busy || !b.stuck() && !pl.dryRun
	}
}

// acceptedWithoutToken stands for the token in a pending record when ACLs are
// off. No token there means that no version of the definition was accepted.
const acceptedWithoutToken = "none"

// maxEarlier bounds the bodies that a pending record keeps.
const maxEarlier = 4

// intend records a declaration before it is sent. Until that is known to have
// worked, the record lists the parts of both the old and the new definition.
func (p *pass) intend(d registry.Declaration) {
	old, known := p.snap.applied[d.Key]
	if known && !old.Pending && old.Token == "" {
		old.Token = acceptedWithoutToken
	}
	earlier := old.Earlier
	if known && !slices.ContainsFunc(earlier, func(body json.RawMessage) bool { return bytes.Equal(body, old.Body) }) {
		// The accepted body stays first, however many edits follow it.
		earlier = append(slices.Clone(earlier[:min(len(earlier), maxEarlier-1)]), old.Body)
	}
	creates := old.Creates || !known && !p.snap.local.knows(d.Key)
	d.Parts = slices.Concat(d.Parts, old.Parts)
	slices.SortFunc(d.Parts, registry.Key.Compare)
	d.Parts = slices.Compact(d.Parts)
	if !old.Pending || !bytes.Equal(old.Body, d.Body) {
		p.Log.Declared.Put(d.Key, intent.Applied{Declaration: d, Token: old.Token, Pending: true, Earlier: earlier, Creates: creates})
	}
}

func (p *pass) declare(ctx context.Context, g *guard.Guard, s step) error {
	old := p.snap.applied[s.key]
	missingRule := func(err error) error {
		return needs(err, "registration", "write access to "+s.key.String()+" (service_prefix, or node for a node-level check)")
	}
	if s.declaration == nil {
		// A definition that was never accepted does not own what holds its ID, unless
		// the ID was free and a crash hid the agent's answer.
		if old.Token != "" || !old.Pending || old.Creates {
			if err := p.deregister(ctx, s.key); err != nil {
				return missingRule(err)
			}
		}
		p.Log.Declared.Delete(s.key)
		return nil
	}
	d, body := *s.declaration, s.declaration.Body
	pending, _ := p.Log.Declared.Get(s.key)
	running := p.runningAliases(pending.Earlier, d)
	if s.key.Kind == registry.KindService {
		body = d.BodyWithout(running)
	} else if p.snap.local.agent.Has(s.key) {
		status, err := g.Status(ctx, s.key.ID)
		if err != nil {
			return err
		}
		body = d.BodyWithStatus(status)
	}
	if s.key.Kind == registry.KindService || len(running) == 0 {
		err := p.Consul.Register(ctx, g.Token, s.key.Kind, body)
		if lasting(err) && pending.Creates {
			pending.Creates = false
			p.Log.Declared.Put(s.key, pending)
		}
		if err != nil {
			return missingRule(err)
		}
	}
	if err := p.renewRetyped(ctx, g, pending.Earlier, d, d.BodyWithout(running)); err != nil {
		return missingRule(err)
	}
	// Parts go one by one: replace-existing-checks would end maintenance mode too.
	for _, part := range old.Parts {
		if !slices.Contains(d.Parts, part) && !p.declaredElsewhere(part) && p.snap.local.knows(part) && !p.Rules.Exclude.Match(part.ID) {
			if err := p.deregister(ctx, part); err != nil {
				return missingRule(err)
			}
		}
	}
	p.Log.Declared.Put(s.key, intent.Applied{Declaration: d, Token: g.Token.Fingerprint(), Moved: time.Now()})
	p.touch(time.Now(), append([]registry.Key{s.key}, d.Parts...)...)
	return nil
}

// runningAliases lists the checks with alias_node that the agent runs already, just
// as they are declared. To send one again would stall the agent. Without the files
// nothing would tell that such a check is still on its old token, so it is sent.
func (p *pass) runningAliases(earlier []json.RawMessage, d registry.Declaration) (ids []string) {
	for _, check := range d.RemoteAliases() {
		differs := func(body json.RawMessage) bool {
			return !slices.ContainsFunc(registry.Declaration{Key: d.Key, Body: body}.RemoteAliases(), func(old registry.DeclaredCheck) bool {
				return old.ID == check.ID && bytes.Equal(old.Body, check.Body)
			})
		}
		if p.snap.local.files[registry.CheckKey(check.ID)] != nil && len(earlier) > 0 && !slices.ContainsFunc(earlier, differs) {
			ids = append(ids, check.ID)
		}
	}
	return ids
}

// renewRetyped ends the old probes of checks that changed type, which only their
// removal does. It runs once the agent has accepted the new definition, so that
// a refused edit cannot leave a service without its check.
func (p *pass) renewRetyped(ctx context.Context, g *guard.Guard, earlier []json.RawMessage, next registry.Declaration, body json.RawMessage) error {
	var keys []registry.Key
	for _, old := range earlier {
		keys = append(keys, definitions.Retyped(registry.Declaration{Key: next.Key, Body: old}, next)...)
	}
	slices.SortFunc(keys, registry.Key.Compare)
	keys = slices.DeleteFunc(slices.Compact(keys), func(key registry.Key) bool { return p.Rules.Exclude.Match(key.ID) })
	if len(keys) == 0 {
		return nil
	}
	var failures []error
	for _, key := range keys {
		if err := p.Consul.Deregister(ctx, g.Token, key); !errors.Is(err, consul.ErrUnknownID) {
			failures = append(failures, err)
		}
	}
	return errors.Join(append(failures, p.Consul.Register(ctx, g.Token, next.Kind, body))...)
}

func (p *pass) declaredElsewhere(key registry.Key) bool {
	for _, d := range p.snap.wanted() {
		if d.Key == key || slices.Contains(d.Parts, key) {
			return true
		}
	}
	return false
}

func (p *pass) deregister(ctx context.Context, key registry.Key) error {
	if p.declaredElsewhere(key) || p.takenOver(key) {
		return nil
	}
	if err := p.Consul.Deregister(ctx, *p.in.Registration, key); !errors.Is(err, consul.ErrUnknownID) {
		return err
	}
	return nil
}

// takenOver reports whether what now holds an ID is not regkeep's registration:
// the file went back to Consul's configuration, or another owner took the ID.
func (p *pass) takenOver(key registry.Key) bool {
	if p.snap.local.files == nil {
		return false
	}
	e := p.snap.local.files[key]
	if e == nil {
		return true
	}
	_, held := p.snap.held[e.Token.Fingerprint()]
	return !held && e.Token != *p.in.Registration
}
