package node

import (
	"bytes"
	"cmp"
	"context"
	"slices"
	"strings"

	"regkeep/agent/internal/consulconf"
	"regkeep/agent/setup"
	"regkeep/reconcile/report"
)

// planStaticTokens names every token in Consul's and Nomad's configuration. One that regkeep replaces is a
// difference, which -force takes out. Any other is in use, and gets a note.
func (p *planner) planStaticTokens(context.Context) error {
	consul, consulErr := p.readConsul()
	nomad, nomadErr := p.readNomad(cmp.Or(p.fragment, p.madeFragment()))
	if err := cmp.Or(consulErr, nomadErr); err != nil {
		return err
	}
	var errs []error
	for _, s := range consul {
		switch overrides := p.overridesSlot(s); {
		case overrides, s.IsToken && slices.Contains(p.record.Slots, slotOf(s)), p.servesService(s, consul):
			errs = append(errs, p.planTakeOut(p.consul, s, overrides))
		case s.IsToken:
			p.note("%s is a static token that regkeep does not replace. %s", s, adviceOn(s))
		}
	}
	for _, s := range nomad {
		switch {
		case s.Path != "consul.token" && s.Path != tokenVariable:
		case p.fragment != "":
			overrides := !s.isVariable && p.nomad.position(s.file) > p.nomad.position(p.fragment)
			errs = append(errs, p.planTakeOut(p.nomad, s, overrides))
		default:
			p.note("%s is a static token, which Nomad needs until it is behind the gateway.", s)
		}
	}
	return cmp.Or(errs...)
}

// overridesSlot reports whether Consul prefers a setting to regkeep's token, as it does even an empty one.
func (p *planner) overridesSlot(s setting) bool {
	return slices.Contains(p.record.Slots, slotOf(s)) && strings.HasPrefix(s.Path, "acl.") &&
		p.consul.position(s.file) > p.consul.position(p.record.TokensFile)
}

// servesService reports whether s is the token of a service that can go on one of regkeep's slots. Only a
// running agent shows that it has the slot, and a proxy or an alias check keeps the token that it first had.
func (p *planner) servesService(s setting, all configuration) bool {
	slot := p.servesServices()
	keepsToken := func(other setting) bool {
		return other.Owner == s.Owner && slices.ContainsFunc(strings.Split(other.Path, "."), func(key string) bool {
			return key == "connect" || key == "proxy" || key == "alias_service"
		})
	}
	if !isServicesToken(s) || !slices.Contains(p.record.Slots, slot) || !p.consul.state.isUp() {
		return false
	}
	block := p.settings.Token(p.settings.SlotNames()[slot])
	return slices.Contains(block.Services, s.Owner) && !slices.ContainsFunc(all, keepsToken)
}

func adviceOn(s setting) string {
	switch {
	case slotOf(s) != "":
		return `For that, set agent_tokens_file, and give a token block agent_slots = ["` + slotOf(s) + `"].`
	case strings.HasPrefix(s.Path, "service") || strings.HasPrefix(s.Path, "check"):
		return "For that, move its definition to a token block's services_dir."
	}
	return "Take it out if nothing needs it."
}

func (p *planner) planTakeOut(g *program, s setting, overrides bool) error {
	effect := "regkeep replaces it"
	if overrides {
		effect = "it overrides regkeep's token"
	}
	if s.file == g.unit {
		p.leave(kindStaticToken, s.String(), effect+"; take it out of the unit")
		return nil
	}
	if !p.Force {
		p.leave(kindStaticToken, s.String(), effect+"; -force takes it out")
		return nil
	}
	have, err := p.read(s.file)
	if err != nil {
		return err
	}
	text, err := s.takeOutOf(have.Text)
	if err != nil {
		p.leave(kindStaticToken, s.String(), effect+", but "+err.Error()+"; take it out yourself")
		return nil
	}
	w := want{path: s.file, kind: kindStaticToken, file: file{Text: text, access: have.access},
		affects: []string{g.unit}}
	p.add(setup.Delete, kindStaticToken, s.String(), effect, append(p.replace(w, have), p.noteAccessor(s))...)
	return nil
}

func (s setting) takeOutOf(text []byte) ([]byte, error) {
	if !s.isVariable {
		return consulconf.Without(text, s.Key)
	}
	return assignment.ReplaceAllFunc(bytes.Clone(text), func(line []byte) []byte {
		if parseVariables(s.file, string(line))[0] == s {
			return nil
		}
		return line
	}), nil
}

// noteAccessor says how to end a token that was taken out, if Consul and regkeep can tell that this is safe.
func (p *planner) noteAccessor(s setting) operation {
	return func(ctx context.Context) error {
		if !s.IsToken {
			return nil
		}
		if p.isImage() {
			p.note("With -root, Consul is not asked, so the accessors of the tokens that were taken out " +
				"could not be looked up. Those tokens work until you delete them; see consul acl token list.")
			return nil
		}
		facts, _ := p.askAbout(ctx, s.Value) // without an answer there is no accessor
		if facts.Accessor == "" {
			return nil
		}
		status, err := p.Machine.Status(ctx, p.settings)
		if err != nil {
			return err
		}
		for _, e := range status.Entries {
			if e.Token == s.Value.Fingerprint() && !e.InScope && e.Origin != report.OriginConfig {
				p.note("Do not delete the token from %s yet: %s is registered with it, "+
					"and no adopt rule matches that. Add one, or run: regkeep evict -accessor %s -to NAME",
					s, e.ID, facts.Accessor)
				return nil
			}
		}
		p.note("The token from %s still works, and -remove puts it back. "+
			"When no node has it in its configuration, run: consul acl token delete -id %s", s, facts.Accessor)
		return nil
	}
}
