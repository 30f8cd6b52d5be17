package apply

import (
	"errors"
	"sync/atomic"
	"testing"

	"regkeep/reconcile/internal/plan"
	"regkeep/registry"
	"regkeep/registry/rights"
	"regkeep/tokens/secret"
)

func TestTheRaceGuardAsksTheRuleOnLending(t *testing.T) {
	theirs := &registry.Entry{Key: registry.ServiceKey("web"), Name: "web", Token: secret.New("theirs")}
	var latest atomic.Pointer[plan.Facts]
	latest.Store(&plan.Facts{})
	g := Applier{Facts: latest.Load(), Latest: &latest}.Guard(secret.New("ours"))
	if _, err := g.Lend(theirs, nil); !errors.Is(err, rights.ErrNotGranted) {
		t.Errorf("a write that is out of scope got %v", err)
	}
}
