package agent

import (
	"testing"
	"time"

	"regkeep/agent/control"
	"regkeep/integration/cluster"
)

func (r *rig) evict(token, to string, vouch ...control.Topic) (*control.Eviction, error) {
	asked := control.EvictOptions{Accessor: cluster.StandInAccessor(token), To: to, Vouch: vouch}
	return r.daemon.Evict(r.within(30*time.Second), asked)
}

func (r *rig) mustEvict(token, to string, vouch ...control.Topic) *control.Eviction {
	r.t.Helper()
	eviction, err := r.evict(token, to, vouch...)
	if err != nil {
		r.t.Fatalf("evict: %v", err)
	}
	return eviction
}

func TestAnEvictionIsSafeOnlyOnceTheOperatorVouchesForWhatCannotBeSeen(t *testing.T) {
	withRig(t, fromVault, func(r *rig) {
		r.Mint("other")
		r.register("owner", "web")
		r.register("other", "bystander")
		time.Sleep(5 * time.Second)

		if e := r.mustEvict("owner", "Registration"); e.Safe || len(e.Moved) != 1 || len(e.Heartbeats) != 2 {
			t.Errorf("got %+v", e)
		}
		r.wantOn("web", "lease-1")
		r.wantOn("bystander", "other")
		if e := r.mustEvict("owner", "", control.Topics()...); !e.Safe || e.Revoked || len(e.Vouched) == 0 {
			t.Errorf("with the operator's word: %+v", e)
		}
		r.Revoke("owner")
		if e := r.mustEvict("owner", ""); !e.Safe || !e.Revoked {
			t.Errorf("after its revocation: %+v", e)
		}
	})
}

func TestAnEvictionIsNotSafeWhileAnExcludedEntryIsLeft(t *testing.T) {
	withRig(t, fromVault+`exclude = "legacy"`, func(r *rig) {
		r.register("owner", "legacy")
		time.Sleep(5 * time.Second)
		if e := r.mustEvict("owner", "registration", control.Topics()...); e.Safe || len(e.Left) != 1 {
			t.Errorf("got %+v", e)
		}
		r.wantOn("legacy", "owner")
	})
}

func TestALeaseInASinkIsEvictedOnlyOnTheOperatorsWord(t *testing.T) {
	withRig(t, fromVault+`token_sink = "DIR/sink"`, func(r *rig) {
		r.register("lease-1", "web")
		time.Sleep(5 * time.Second)
		if e := r.mustEvict("lease-1", ""); !e.Withheld || e.Safe {
			t.Errorf("got %+v", e)
		}
		r.wantOn("web", "lease-1")

		if e := r.mustEvict("lease-1", "", control.TopicHeartbeats); !e.Safe || !e.Revoked || len(e.Moved) != 1 {
			t.Errorf("with that word: %+v", e)
		}
		r.wantOn("web", "lease-2")
		r.wantRevoked("lease-1", true)
	})
}

func TestAnEvictionSaysWhyItCannotBeMade(t *testing.T) {
	withRig(t, fromVault, func(r *rig) {
		r.register("owner", "web")
		_, err := r.evict("owner", "nobody")
		r.wantError(err, "give -to one of registration")
		_, err = r.daemon.Evict(r.within(time.Minute), control.EvictOptions{Accessor: "owner"})
		r.wantError(err, "give its AccessorID, "+cluster.StandInAccessor("owner"))
		if e := r.mustEvict("never seen", ""); e.Safe || e.Unknown[0].Topic != control.TopicAccessor {
			t.Errorf("for a token that the node has not shown: %+v", e)
		}
		r.vault.Fail("/v1/consul/creds/", 403)
		_, err = r.evict("lease-1", "")
		r.wantError(err, "still the current one")
		r.wantOn("web", "owner")
		r.wantRevoked("lease-1", false)
	})
}
