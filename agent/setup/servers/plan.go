package servers

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"

	"regkeep/agent/setup"
	"regkeep/agent/setup/model"
	"regkeep/tokens/secret"
)

// step is one line of a plan, with the way to carry it out.
type step struct {
	setup.Change
	do func(context.Context) error // nil for what is left
	// blocks marks a name that is taken. Nothing is applied then, since the rest would lend out that object's rights.
	blocks bool

	writesConsul bool
	needs        []capability // in Vault
}

func change(action setup.Action, o *object, detail string) setup.Change {
	return setup.Change{Action: action, Kind: o.kind.String(), Name: o.name(), Detail: detail}
}

// plan returns the steps in the order in which they are made.
func (r *run) plan(ctx context.Context) ([]*step, error) {
	if len(r.model.ConsulTokens)+len(r.model.Engines) > 0 {
		if err := r.listTokens(ctx); err != nil {
			return nil, err
		}
	}
	r.want()
	if err := r.findWanted(ctx); err != nil {
		return nil, err
	}
	if r.Removing {
		return r.planRemoval(ctx)
	}
	if err := r.checkGiven(); err != nil {
		return nil, err
	}
	r.notes = append(r.notes, r.model.Notes...)
	// These go before Vault's policies change, since a policy is what says that a node once had a role.
	deletes, err := r.planDropped(ctx)
	if err != nil {
		return nil, err
	}
	var early, late []*step
	for _, wanted := range r.wanted.sorted() {
		switch s := r.stepTowards(wanted); {
		case s == nil:
		case wanted.kind < vaultPolicy:
			early = append(early, s)
		default:
			late = append(late, s)
		}
	}
	folders, err := r.planFolders(ctx)
	if err != nil {
		return nil, err
	}
	steps := slices.Concat(early, r.planTrials(), deletes, late, folders)
	if slices.ContainsFunc(steps, func(s *step) bool { return s.blocks }) {
		r.note("While a name is taken, -apply changes nothing.")
	}
	return steps, nil
}

// whyTaken is "" if a found object is setup's for the same node as the wanted one.
func whyTaken(found, wanted *object) string {
	switch {
	case !found.ours:
		return "setup did not make it"
	case found.node != "" && found.node != wanted.node:
		return "setup made it for the node " + found.node
	}
	return ""
}

// stepTowards returns nil if the object is as wanted.
func (r *run) stepTowards(wanted *object) *step {
	found := r.found[wanted.ref]
	if found == nil {
		return r.write(change(setup.Create, wanted, whereTo(wanted)), wanted, wanted.path)
	}
	differs := cmp.Or(differences(found, wanted), wanted.flaw)
	switch taken := whyTaken(found, wanted); {
	case differs == "":
		return nil
	case taken != "" && !r.Force:
		detail := taken + ", and it differs; choose another name in the settings, or give -force to replace it"
		return &step{Change: change(setup.Leave, wanted, detail), blocks: true}
	case taken != "":
		differs += " (" + taken + ")"
	}
	return r.write(change(setup.Update, wanted, differs), wanted, found.path)
}

// whereTo shows where Vault will send a token that can make others.
func whereTo(wanted *object) string {
	if wanted.kind != engineConfig {
		return ""
	}
	access := bodyOf[accessBody](wanted)
	return fmt.Sprintf("Vault reaches Consul at %s://%s; -engine-consul-addr gives another address",
		access.Scheme, access.Address)
}

func (r *run) write(c setup.Change, wanted *object, path string) *step {
	s := &step{Change: c, writesConsul: !wanted.kind.inVault()}
	if wanted.kind.inVault() {
		s.needs = toWrite(wanted, c.Action)
	}
	write := request{method: http.MethodPut, path: path, body: wanted.body, hide: r.Reviewer}
	s.do = func(ctx context.Context) (err error) {
		switch wanted.kind {
		case consulToken:
			return r.writeToken(ctx, wanted.ref, write)
		case engineConfig:
			return r.writeAccess(ctx, wanted)
		}
		_, err = r.apiOf(wanted.kind).send(ctx, write)
		return err
	}
	return s
}

type tokenAnswer struct{ AccessorID, SecretID string }

func (r *run) writeToken(ctx context.Context, id ref, write request) error {
	answer, err := ask[tokenAnswer](ctx, r.consul, write)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.tokens[id] = answer
	return err
}

// written is the zero value for a token that this run has not written.
func (r *run) written(id ref) tokenAnswer {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.tokens[id]
}

// secretOf returns the secret of a token that exists. Consul shows it again, so an earlier run may have made it.
func (r *run) secretOf(ctx context.Context, id ref) (secret.Token, error) {
	token, found := secret.New(r.written(id).SecretID), r.lookUp(id)
	if !token.IsZero() || found == nil {
		return token, nil
	}
	answer, err := get[tokenAnswer](ctx, r.consul, found.path)
	if answer.SecretID == "<hidden>" {
		return token, errNoACLWrite
	}
	return secret.New(answer.SecretID), err
}

// planDropped deletes the roles and Consul policies that the settings once gave these nodes. A node may still
// run on its old settings, so a role with living leases stays, and stays in the node's Vault policy.
func (r *run) planDropped(ctx context.Context) (steps []*step, err error) {
	if len(r.beneath(r.foundOfWanted())) == 0 {
		return nil, nil
	}
	if err := r.findEverything(ctx); err != nil {
		return nil, err
	}
	candidates := r.beneath(r.foundOfWanted())
	if err := r.countAlive(ctx, candidates); err != nil {
		return nil, err
	}
	r.keepLeasedRoles(candidates)
	after := objects{}
	after.add(r.found.sorted()...)
	after.add(r.wanted.sorted()...)
	kept := sweep{all: after, candidates: candidates}.kept()
	var staying []string
	for _, o := range candidates.sorted() {
		if why, stays := kept[o.ref]; stays {
			staying = append(staying, "The settings no longer need "+o.title()+". It stays, since "+why+".")
		} else {
			steps = append(steps, r.delete(o, "the settings no longer need it"))
		}
	}
	r.noteSome(staying)
	return steps, nil
}

func (r *run) keepLeasedRoles(candidates objects) {
	for _, p := range r.model.VaultPolicies {
		id := ref{vaultPolicy, p.Name}
		found := r.found[id]
		if found == nil || !found.ours || r.Force {
			continue
		}
		var paths []string
		for _, role := range r.wanted[id].uses {
			paths = append(paths, credsOf(role))
		}
		needed := len(paths)
		for _, used := range found.uses {
			if role := candidates[used]; role != nil && role.alive > 0 {
				paths = append(paths, credsOf(used))
			}
		}
		if len(paths) > needed {
			slices.Sort(paths)
			r.wanted.add(vaultPolicyBody{model.VaultPolicyRules(p.Node, paths)}.object(p.Name))
		}
	}
}

// noteSome keeps a fleet's notes from burying the plan.
func (r *run) noteSome(sentences []string) {
	const most = 5
	if len(sentences) > most+1 {
		sentences = append(sentences[:most:most], fmt.Sprintf("%d more objects stay.", len(sentences)-most))
	}
	r.notes = append(r.notes, sentences...)
}
