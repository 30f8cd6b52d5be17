package apply

import (
	"errors"
	"testing"

	"regkeep/reconcile/internal/plan"
	"regkeep/registry"
	"regkeep/registry/rights"
	"regkeep/tokens/secret"
)

func TestTheRaceGuardAsksTheRuleOnLending(t *testing.T) {
	theirs := &registry.Entry{Key: registry.ServiceKey("web"), Name: "web", Token: secret.New("theirs")}
	g := Applier{Facts: &plan.Facts{}}.Guard(secret.New("ours"))
	if err := g.MayLend(theirs, nil); !errors.Is(err, rights.ErrNotGranted) {
		t.Errorf("a write that is out of scope got %v", err)
	}
}
