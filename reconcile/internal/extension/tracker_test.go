package extension

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"

	"regkeep/reconcile/internal/intentlog"
	"regkeep/reconcile/internal/tokenhealth"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/registry/nomad"
	"regkeep/tokens/secret"
)

// rig has the service web with a sidecar, on one token. It stands in for Consul too.
type rig struct {
	*Tracker
	t       *testing.T
	token   secret.Token
	service intent.WorkloadService
	sidecar *registry.Entry
	denied  string // the name on which the token has no right
	blocked bool   // the agent does not say what a token may do
	revoked bool   // the leader does not know the token, though the agent has it in its cache
}

func newRig(t *testing.T) *rig {
	t.Helper()
	r := &rig{t: t, token: secret.New("token"), service: intent.WorkloadService{ID: "web-1", Name: "web", Role: "s/web"}}
	r.sidecar = &registry.Entry{
		Key: registry.ServiceKey("web-1-sidecar-proxy"), Name: "web-sidecar-proxy", Token: r.token,
		Proxy: registry.Proxy{Kind: "connect-proxy", Upstreams: []string{"db"}},
	}
	client, err := consul.New(consul.Options{URL: &url.URL{Scheme: "http", Host: "consul"}, Transport: r})
	if err != nil {
		t.Fatal(err)
	}
	r.Tracker = NewTracker(client, intentlog.History{Log: intent.InMemory(), Logger: hclog.NewNullLogger()})
	return r
}

func (r *rig) RoundTrip(req *http.Request) (*http.Response, error) {
	status, body := http.StatusOK, []byte(`{}`)
	switch asksRights := strings.HasSuffix(req.URL.Path, "/authorize"); {
	case asksRights && r.blocked:
		status, body = http.StatusForbidden, []byte("Endpoint is blocked by agent configuration")
	case !asksRights && r.revoked:
		status, body = http.StatusForbidden, []byte("ACL not found")
	case asksRights:
		var asked []struct {
			Segment string
			Allow   bool
		}
		if err := json.NewDecoder(req.Body).Decode(&asked); err != nil {
			return nil, err
		}
		for i := range asked {
			asked[i].Allow = asked[i].Segment != r.denied
		}
		body, _ = json.Marshal(asked)
	}
	return &http.Response{StatusCode: status, Header: http.Header{}, Body: io.NopCloser(bytes.NewReader(body))}, nil
}

func (r *rig) agent() Agent {
	return Agent{Files: func(string) []*registry.Entry {
		return []*registry.Entry{{Key: registry.ServiceKey("web-1"), Name: "web", Token: r.token}, r.sidecar}
	}}
}

// expire follows the token through its minute, and calls between after the first question.
func (r *rig) expire(between func()) {
	r.Follow(r.token, tokenhealth.Status{Expires: time.Now().Add(time.Minute)}, r.service, r.agent())
	for !r.Next().IsZero() {
		<-time.After(time.Until(r.Next()))
		r.Decide(r.t.Context(), r.agent())
		if w, _ := r.history.Log.Workloads.Get(r.token.Fingerprint()); !w.Alive.IsZero() {
			between()
		}
	}
}

func (r *rig) moves() bool {
	return slices.Contains(r.Extended(r.agent())[r.token.Fingerprint()], r.service.ID)
}

func TestAServiceMovesOnlyIfItsTokenHadEveryRightAtTheEnd(t *testing.T) {
	for denied, want := range map[string]bool{"other": true, "web": false, "web-sidecar-proxy": false, "db": false} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(t)
			r.expire(func() { r.denied = denied })
			if r.moves() != want {
				t.Errorf("with no right on %s, it moves: %t", denied, r.moves())
			}
		})
	}
}

func TestATokenWhoseRightsAreUnknownIsNotExtended(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.blocked = true
		r.expire(func() {})
		if w, _ := r.history.Log.Workloads.Get(r.token.Fingerprint()); w.Extended || r.moves() {
			t.Errorf("the record is %+v", w)
		}
	})
}

func TestTheFirstAnswerServesIfThereIsNoSecond(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.expire(func() { r.blocked = true })
		if !r.moves() {
			t.Error("it does not move")
		}
	})
}

func TestAnUpstreamAddedAfterTheLastQuestionStopsTheMove(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.expire(func() {})
		r.sidecar.Proxy.Upstreams = []string{"db", "vault"}
		if r.moves() {
			t.Error("it moves")
		}
	})
}

func TestAnExtensionWithoutRecordedRightsKeepsWhatIsRegistered(t *testing.T) {
	r := newRig(t)
	r.history.Log.Workloads.Put(r.token.Fingerprint(),
		intent.Workload{Extended: true, Services: []intent.WorkloadService{r.service}})
	node := Node{
		Agent: r.agent(), Knows: func(registry.Key) bool { return true },
		ForeignToken: func(registry.Key) secret.Fingerprint { return "" },
	}

	r.Review(node)
	if !r.moves() {
		t.Error("its sidecar is lost")
	}

	r.sidecar.Proxy.Upstreams = []string{"db", "vault"}
	r.Review(node)
	if r.moves() {
		t.Error("it gains an upstream")
	}
}

func TestATokenThatIsRevokedInItsLastSecondsIsNotExtended(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.expire(func() { r.revoked = true })
		if w, _ := r.history.Log.Workloads.Get(r.token.Fingerprint()); !w.Revoked || w.Extended || r.moves() {
			t.Errorf("the record is %+v", w)
		}
	})
}

func TestAnExtensionEndsWithItsAllocationOrOnANewerToken(t *testing.T) {
	const allocation = "0b1c2d3e-0000-4000-8000-000000000000"
	for _, c := range []struct {
		status, token string
		goesOn        bool
	}{{nomad.Running, "token", true}, {nomad.Complete, "token", false}, {nomad.Running, "newer", false}} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(t)
			r.service.ID = "_nomad-task-" + allocation + "-app-web-"
			// A second service keeps the token's record.
			other := intent.WorkloadService{ID: "web-2", Name: "web"}
			r.Follow(r.token, tokenhealth.Status{Expires: time.Now().Add(time.Minute)}, other, r.agent())
			r.expire(func() {})
			on := map[string]secret.Token{r.service.ID: secret.New(c.token), other.ID: r.token}
			r.Review(Node{
				Agent: r.agent(), Knows: func(registry.Key) bool { return true },
				ForeignToken: func(key registry.Key) secret.Fingerprint { return on[key.ID].Fingerprint() },
				Nomad:        &nomad.NodeReport{Allocations: map[string]nomad.Answer{allocation: {Status: c.status}}},
			})
			if r.moves() != c.goesOn {
				t.Errorf("%+v: it moves: %t", c, r.moves())
			}
		})
	}
}
