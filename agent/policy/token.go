package policy

import (
	"slices"

	"regkeep/agent/config"
	"regkeep/agent/internal/slots"
	"regkeep/registry"
)

// AllowToken adds all that the settings say a token is for. It reads no services_dir.
// A block with a token for each service has no one policy: see AllowServiceIdentity.
func (p *Policy) AllowToken(s *config.Settings, t config.Token) error {
	if t.Name == registry.RegistrationRole {
		p.AllowRegistration()
	} else if err := p.AllowServices(t.Services, Patterns(t)); err != nil {
		return err
	}
	for _, slot := range t.AgentSlots {
		p.AllowSlot(slot)
	}
	if s.CleanupToken() == t.Name {
		p.AllowCleanup(len(s.SlotNames()) > 0, s.FleetPrefix)
	}
	return nil
}

// Patterns returns a token's adopt_services. If it names its services, those stand for each pattern that no rule
// can match.
func Patterns(t config.Token) []string {
	return slices.DeleteFunc(slices.Clone(t.AdoptServices), func(pattern string) bool {
		return len(t.Services) > 0 && hasInnerStar(pattern)
	})
}

// CheckSlots refuses a policy with which the daemon would keep the token out of one of its slots.
// defaultWriter is the setting default_slot_writer.
func (p *Policy) CheckSlots(t config.Token, defaultWriter string) error {
	found := slots.Writes{Known: true}
	for _, r := range p.Rules {
		if r.Access == "write" {
			found.Token = append(found.Token, r.Right)
		}
	}
	for _, slot := range t.AgentSlots {
		if err := (slots.Loan{Slot: slot, Name: t.Name, DefaultWriter: defaultWriter}).Judge(found); err != nil {
			return err
		}
	}
	return nil
}
