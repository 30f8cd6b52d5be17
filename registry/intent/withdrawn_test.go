package intent

import (
	"fmt"
	"testing"

	"regkeep/registry"
	"regkeep/tokens/secret"
)

func webOn(t *testing.T, token string, port int) *registry.Entry {
	t.Helper()
	content := fmt.Appendf(nil, `{"Token":%q,"Service":{"ID":"web","Service":"web","Port":%d}}`, token, port)
	e, err := registry.ParseEntry(registry.KindService, content)
	if err != nil {
		t.Fatal(err)
	}
	return e
}

func TestALaterWithdrawalDoesNotCoverALateWrite(t *testing.T) {
	first, second := secret.New("first").Fingerprint(), secret.New("second").Fingerprint()
	before, late := webOn(t, "first", 80), webOn(t, "first", 666)
	for _, again := range []secret.Fingerprint{first, second} {
		l := InMemory()
		l.Hold(first, "team")
		l.Hold(second, "team")
		if err := l.Withdraw(registry.Set{before.Key: before}, first); err != nil {
			t.Fatal(err)
		}
		if err := l.Withdraw(registry.Set{late.Key: late}, again); err != nil {
			t.Fatal(err)
		}
		if w, _ := l.Withdrawn.Get(again); w.Predates(late) {
			t.Errorf("the withdrawal of %s takes it for an earlier write", again)
		}
		if w, _ := l.Withdrawn.Get(first); !w.Predates(before) {
			t.Errorf("after the withdrawal of %s, the earlier definition is forgotten", again)
		}
	}
}
