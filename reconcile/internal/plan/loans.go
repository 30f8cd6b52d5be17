package plan

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/tokenhealth"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/rights"
	"regkeep/tokens/secret"
)

// Scope says which entries regkeep answers for. This file gathers the facts from which
// rights.Check says whether one of regkeep's tokens may be used for such an entry.

// written is an entry with what is known of how it was registered.
type written struct {
	*registry.Entry
	// token registered it. An entry from the intent log does not carry its own.
	token secret.Fingerprint
	// service is the one that a check is attached to, if that is known, and serviceToken registered that.
	service      *registry.Entry
	serviceToken secret.Fingerprint
}

// stored describes an entry from the agent's files. service is nil unless it is a check of a stored service.
func stored(e, service *registry.Entry) written {
	w := written{Entry: e, token: e.Token.Fingerprint(), service: service}
	if service != nil {
		w.serviceToken = service.Token.Fingerprint()
	}
	return w
}

// serviceName is the name of the service that an entry's rows belong to at present.
func (w written) serviceName() string {
	switch {
	case w.Kind == registry.KindService:
		return w.Name
	case w.service != nil:
		return w.service.Name
	}
	return w.ServiceName
}

// rightToRows is what writing an entry's rows takes, if they are those of the named service.
func (f *Facts) rightToRows(w written, service string) []consul.Right {
	if w.Owner() == "" {
		return []consul.Right{{Resource: "node", Segment: f.Self.Node, Access: "write"}}
	}
	return []consul.Right{consul.WriteOn(service)}
}

func (f *Facts) party(w written, role string) rights.Party {
	// The agent accepted a check for the name that its service had then, which someone else may have changed.
	accepted := w.serviceName()
	if w.Kind == registry.KindCheck && w.token != w.serviceToken {
		accepted = cmp.Or(w.ServiceName, accepted)
	}
	seen, _ := f.Had(w.token)
	party := rights.Party{Name: f.Policy.Held[w.token].Role, Had: slices.Concat(f.rightToRows(w, accepted), seen)}
	if eviction := f.Policy.Evictions[w.Key]; party.Name != "" && eviction.Token == w.token && eviction.To != "" {
		party.Granted = []string{role} // the operator has handed the entries of one name to another
	}
	if withdrawal, withdrawn := f.Withdrawal(w.token); withdrawn {
		judged := w.Entry
		if w.Implied && w.service != nil {
			judged = w.service // the agent made it up for that sidecar
		}
		current := f.Policy.Token(party.Name)
		inUseAgain := current != nil && current.Fingerprint() == w.token
		party.Withdrawn = !inUseAgain && !withdrawal.Predates(judged)
	}
	return party
}

// lendForRows asks whether an entry's rows may be written to the catalog under a name's token.
func (f *Facts) lendForRows(w written, role string) error {
	return rights.Check(rights.Loan{
		Party: f.party(w, role), Lender: rights.Lender{Name: role, Lasting: true}, Uses: f.rightToRows(w, w.serviceName()),
	})
}

// lendForRegistration asks whether an entry may be registered under a name's token.
func (f *Facts) lendForRegistration(w written, role string) error {
	return rights.Check(rights.Loan{
		Party: f.party(w, role), Lender: rights.Lender{Name: role, Lasting: true}, Stored: true,
		Uses: append(f.rightToRows(w, w.serviceName()), tokenhealth.UsesOf(w.Entry, f.Self)...),
	})
}

// TokenToRepeat returns the token under which regkeep may repeat an owner's write that raced with one of its own:
// that of the entry's name, whichever token regkeep was writing with. service is as for stored. It may be called
// on a copy of the Facts from any goroutine.
func (f *Facts) TokenToRepeat(e, service *registry.Entry) (secret.Token, error) {
	u := &registry.Unit{Head: e}
	if service != nil {
		u = &registry.Unit{Head: service, Checks: []*registry.Entry{e}}
	}
	assignment := f.Policy.Assign(u)
	if !assignment.Covers(e.Key) {
		return secret.Token{}, rights.ErrNotGranted
	}
	role := assignment.RoleOf(e.Key)
	if err := f.lendForRegistration(stored(e, service), role); err != nil {
		return secret.Token{}, err
	}
	token := f.Policy.Token(role)
	if token == nil {
		return secret.Token{}, fmt.Errorf("there is no valid %s token", role)
	}
	return *token, nil
}

// whyRefused finishes a sentence about an entry for which a loan was refused.
func (f *Facts) whyRefused(w written, refusal error) string {
	lacks, isLack := errors.AsType[*rights.LacksError](refusal)
	switch {
	case errors.Is(refusal, rights.ErrWithdrawn):
		return "it was written after its token was withdrawn"
	case !isLack:
		return refusal.Error()
	case f.Unasked(w.token) != nil:
		return fmt.Sprintf("regkeep cannot tell whether it would gain a right: %v", f.Unasked(w.token))
	}
	return "it would gain " + tokenhealth.Spell(lacks.Right) + ", which its own token was not seen to have"
}

// asMerged returns a proxy with the mode that the agent gives it, which central configuration may set.
func asMerged(e *registry.Entry, agent *registry.View) *registry.Entry {
	if e.Proxy.Kind == "" {
		return e
	}
	merged := *e
	if service := agent.Service(e.ID); service != nil && service.Proxy.Mode == registry.TransparentMode {
		merged.Proxy.Unlisted = true
	}
	return &merged
}

func (p *unitPlanner) written(e *registry.Entry) written {
	return stored(asMerged(e, p.agent), p.files[registry.ServiceKey(e.ServiceID)])
}

// refusal is the stay of an entry that would gain a right by its move.
func (p *unitPlanner) refusal(e *registry.Entry) stay {
	w := p.written(e)
	if err := p.lendForRegistration(w, p.parts[e.Key].role); err != nil {
		return stay{untilOwnerActs, fmt.Sprintf(
			"%s stays on it, since %s; have its owner register it again", e.Key, p.whyRefused(w, err))}
	}
	return stay{}
}

// whyNotAdopted finishes a sentence about the trouble of one part of a unit. It suggests no rule that would not help.
func (p *unitPlanner) whyNotAdopted(head, e *registry.Entry, role string) string {
	if p.withheld[head.Key] {
		return "it may have been revoked, so it is not adopted: just before its expiry it was not seen alive " +
			"with every right that the service uses, or its allocation has ended (see regkeep log); " +
			"have its owner log in again, as Nomad does for a new allocation"
	}
	w := p.written(e)
	if err := p.lendForRegistration(w, role); err != nil {
		return "it is out of scope; no rule would move it, since " + p.whyRefused(w, err) +
			"; have its owner register it again"
	}
	return fmt.Sprintf("it is out of scope; %s would move it, so add that to the daemon's flags or settings, and reload",
		p.Policy.AdoptionRule(head))
}

// Questions has what must have been asked about the tokens of others before a plan.
type Questions map[secret.Token]tokenhealth.Question

// AddUnit adds what a unit's entries would do with one of regkeep's tokens.
func (q Questions) AddUnit(now time.Time, facts *Facts, u *node.Unit) {
	for _, e := range u.Files {
		if e.Proxy.Kind == "" && e.Probe.AliasNode == "" || e.Token.IsZero() || facts.isHeld(e.Token) {
			continue
		}
		uses := tokenhealth.UsesOf(asMerged(e, registry.NewView(u.Services, nil)), facts.Self)
		status, question := facts.Status(e.Token), q[e.Token]
		expiring := !status.Expires.IsZero() && !now.Before(status.Expires.Add(-expiringWithin))
		question.Rights, question.Dead = append(question.Rights, uses...), status.Dead
		question.Leaving = question.Leaving || expiring || facts.Policy.Evicted(e)
		q[e.Token] = question
	}
}
