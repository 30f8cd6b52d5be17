package agent

import (
	"slices"
	"testing"
	"time"

	"regkeep/agent/control"
	"regkeep/tokens/secret"
)

const adoptAll = fromVault + `adopt = "*"`

// wantLateWriteLeft has a withdrawn token register a service just before the agent refuses it.
func (r *rig) wantLateWriteLeft(token string) {
	r.t.Helper()
	r.Mint(token) // as the agent's cache has it
	r.register(token, "late")
	r.Revoke(token)
	time.Sleep(10 * time.Minute)
	left := r.EntriesOn(token)
	slices.Sort(left)
	if !slices.Equal(left, []string{"check/service:late", "service/late"}) {
		r.t.Errorf("on the withdrawn token are %v", left)
	}
}

func TestRevokeNowWithdrawsTheOldToken(t *testing.T) {
	withRig(t, adoptAll, func(r *rig) {
		r.register("lease-1", "web")
		r.rotate(control.RotateOptions{RevokeNow: true})
		r.wantLateWriteLeft("lease-1")
	})
}

func TestAnEvictionWithdrawsSomeoneElsesToken(t *testing.T) {
	withRig(t, adoptAll, func(r *rig) {
		r.register("owner", "web")
		time.Sleep(time.Minute)
		token := secret.New("owner")
		r.must(r.daemon.moveOff(r.t.Context(), &control.Eviction{Token: token.Fingerprint()}, nil, token, ""))
		r.wantLateWriteLeft("owner")
	})
}
