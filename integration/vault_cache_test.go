package integration

import (
	"errors"
	"testing"
	"time"
)

func TestRotatesBehindACachingVaultProxy(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	cache, login := l.vault.StartCache(), l.appRoleLogin(l.vault.NewAppRole(time.Hour, time.Hour, "web"))
	first := l.start(append(login, "-vault-addr", cache)...)

	// With another state directory they cannot know what the daemon holds.
	for _, command := range []string{"doctor", "cleanup"} {
		result := l.startBeside(command, l.Path("no state"), cache, login).Result()
		if !l.Alive(first) || result.Code == 1 {
			t.Errorf("after %s the daemon's token is alive: %t; %s", command, l.Alive(first), result)
		}
	}
	l.daemon.Rotate("-revoke-now")

	next := l.ReadToken(l.sink)
	if next == first || !l.Alive(next) || l.Alive(first) {
		t.Errorf("a new token: %t; it is alive: %t; the old one is: %t", next != first, l.Alive(next), l.Alive(first))
	}
	if err := errors.Join(l.Agent.AllOn(next), l.tokensAreSound()); err != nil {
		t.Error(err)
	}
}
