package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"

	"regkeep/agent/setup"
	"regkeep/registry/consul"
	"regkeep/tokens/secret"
)

// wayBack lists the stages that plan a removal.
func (p *planner) wayBack() []operation {
	return []operation{p.planRelease, p.planUninstall}
}

// planRelease gets Consul and Nomad off regkeep's tokens while regkeep still runs, and then stops it.
func (p *planner) planRelease(ctx context.Context) error {
	if p.record.asRead == nil || p.record.Stopped {
		return nil
	}
	err := inTurn(ctx, p.findPrograms, p.loadSettings, p.readStatus, p.planStaticTokensBack,
		p.checkConsulsWayBack, p.planHandOver, p.planLetGo, p.planRestarts)
	if err != nil {
		return err
	}
	if p.waitsForRestart {
		p.note("regkeep runs until then, and keeps their tokens alive. Afterwards run this again.")
		return nil
	}
	if p.handsOver {
		p.add(await, "entries", serviceUnit, "until none is on a lease after the restarts", p.awaitHandOver)
	}
	stopped := p.remember(func(r *record) { r.Stopped = true })
	switch last := len(p.steps) - 1; {
	case !p.isImage():
		p.add(stop, kindUnit, serviceUnit, "with its socket", p.stopRegkeep, stopped)
	case last >= 0:
		p.steps[last].operations = append(p.steps[last].operations, stopped)
	default:
		p.record.Stopped = true
	}
	return nil
}

// lasts reports whether a static token will still work without regkeep. In an image, that it is there must do.
func (p *planner) lasts(ctx context.Context, s setting) (bool, error) {
	if !s.IsToken {
		return false, nil
	}
	if p.isImage() {
		p.note("With -root, Consul is not asked, so the static tokens that Consul and Nomad go back to " +
			"were not checked. Make sure that they still work before the image starts.")
		return true, nil
	}
	if p.isLease(s.Value.Fingerprint()) {
		return false, nil
	}
	switch _, err := p.askAbout(ctx, s.Value); {
	case errors.Is(err, secret.ErrDead):
		return false, nil
	case err != nil:
		return false, fmt.Errorf("it is unknown whether the token in %s works: %w; "+
			"run this again when Consul answers", s, err)
	}
	return true, nil
}

// planStaticTokensBack puts back each file that setup took tokens out of, unless one of them has ended since.
func (p *planner) planStaticTokensBack(ctx context.Context) error {
	for _, name := range slices.Sorted(maps.Keys(p.record.Files)) {
		entry := p.record.Files[name]
		if entry.Kind != kindStaticToken {
			continue
		}
		have, err := p.read(name)
		if err != nil {
			return err
		}
		if sameText(have, entry.Earlier) {
			continue
		}
		if !entry.wrote(have) { // what the operator has put there since counts
			for _, unit := range entry.Affects {
				p.edited[unit] = append(p.edited[unit], name)
			}
			continue
		}
		alive, err := p.takenTokensLast(ctx, name, have, entry.Earlier)
		if err != nil {
			return err
		}
		if !alive {
			p.note("%s stays as it is, since a token that setup took out of it has been deleted.", name)
			continue
		}
		if _, err := p.undo(name); err != nil {
			return err
		}
	}
	return nil
}

// whyNotBack ends a refusal with the edits that keep a program's files from being put back, if there are any.
func (p *planner) whyNotBack(unit string) (why string) {
	for _, name := range p.edited[unit] {
		why += fmt.Sprintf(". %s has been edited since setup took tokens out of it, so it is not put back; "+
			"the old file is kept in %s, in base64", name, path.Join(p.Root, recordFile))
	}
	return why
}

func (p *planner) takenTokensLast(ctx context.Context, name string, have, earlier *file) (bool, error) {
	isVariables := slices.Contains(p.nomad.envFiles, name)
	still, stillErr := parseFile(name, have.Text, isVariables)
	before, beforeErr := parseFile(name, earlier.Text, isVariables)
	if err := cmp.Or(stillErr, beforeErr); err != nil {
		return false, err
	}
	for _, s := range before {
		if !s.IsToken || slices.Contains(still, s) {
			continue
		}
		if lasts, err := p.lasts(ctx, s); !lasts {
			return false, err
		}
	}
	return true, nil
}

// checkConsulsWayBack refuses unless each slot that is needed will have a token that lasts.
func (p *planner) checkConsulsWayBack(ctx context.Context) error {
	if p.record.TokensFile == "" || !p.consul.hasUnit && !p.isImage() {
		return nil
	}
	all, allErr := p.readConsul()
	kept, keptErr := p.readKeys(p.record.TokensFile)
	if err := cmp.Or(allErr, keptErr); err != nil {
		return err
	}
	tookOver := p.record.Served || len(kept) > 0
	for _, slot := range consul.Slots() {
		isOurs := slices.Contains(p.record.Slots, slot)
		servesServices := slot == p.servesServices() && all.serviceWithoutToken() != ""
		inUse := isOurs && tookOver && (slot == consul.SlotAgent || servesServices)
		hadStatic := slices.Contains(p.record.HadStatic, slot) && (tookOver || p.isImage())
		onlyInFile := !isOurs && kept.inSlot(slot).IsToken
		if !inUse && !hadStatic && !onlyInFile {
			continue
		}
		next := all.inSlot(slot)
		if slot != consul.SlotReplication { // Consul falls back on the slot default
			next = cmp.Or(next, all.inSlot(consul.SlotDefault))
		}
		switch lasts, err := p.lasts(ctx, next); {
		case err != nil:
			return err
		case !lasts:
			return fmt.Errorf("without regkeep, Consul would have no living token in its slot %s; "+
				"put one in Consul's configuration as acl.tokens.%[1]s, then run this again%s", slot,
				p.whyNotBack(consulUnit))
		}
	}
	return nil
}

// planLetGo takes away what has Consul and Nomad use regkeep.
func (p *planner) planLetGo(context.Context) error {
	if name := p.record.TokensFile; name != "" {
		have, err := p.read(name)
		if err != nil {
			return err
		}
		// Until the hand-over, regkeep may still write it.
		if have != nil || p.startsHandOver {
			p.add(setup.Delete, kindTokensFile, name, "", p.expect(consulUnit),
				func(context.Context) error { return p.tree.remove(name) })
		}
	}
	all, err := p.undoAll(func(name string, entry made) bool { return entry.Kind == kindNomad || name == consulDropIn })
	if err != nil || all {
		return err
	}
	return fmt.Errorf("%s has changed since setup wrote it, and would go on using regkeep; remove it, or give -force",
		p.steps[slices.IndexFunc(p.steps, func(s step) bool { return s.Action == setup.Leave })].Name)
}

// planUninstall takes away the rest, once regkeep has stopped.
func (p *planner) planUninstall(context.Context) error {
	if p.record.asRead == nil || p.waitsForRestart {
		return nil
	}
	if err := cmp.Or(p.planEnabled(serviceUnit, false), p.planEnabled(socketUnit, false)); err != nil {
		return err
	}
	all, err := p.undoAll(func(_ string, entry made) bool { return entry.Kind != kindStaticToken })
	if err != nil {
		return err
	}
	p.planReload()
	p.planDirectoriesBack()
	if all {
		p.add(setup.Delete, kindRecord, recordFile, "",
			func(context.Context) error { return p.tree.remove(recordFile) })
		p.note("regkeep's state directory stays, with its history. Its leases end by themselves.")
	}
	return nil
}

func (p *planner) planDirectoriesBack() {
	for _, name := range slices.Sorted(maps.Keys(p.record.GivenDirs)) {
		p.add(setup.Update, kindDirectory, name, "its earlier owner gets it back",
			p.setDir(name, p.record.GivenDirs[name]),
			p.remember(func(r *record) { delete(r.GivenDirs, name) }))
	}
	for _, name := range slices.Backward(slices.Clone(p.record.Dirs)) {
		if name != "/var" && name != path.Dir(recordDir) {
			p.planDirectoryBack(name)
		}
	}
}

func (p *planner) planDirectoryBack(name string) {
	p.add(setup.Delete, kindDirectory, name, "if it is empty",
		func(context.Context) error { return p.tree.removeIfEmpty(name) },
		p.remember(func(r *record) { r.Dirs = without(r.Dirs, name) }))
}
