package gateway

import (
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"

	"regkeep/agent/connect"
	"regkeep/tokens/secret"
)

func withMesh(t *testing.T, test func(*testing.T, *meshRig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { test(t, newMeshRig(t)) })
}

func wantEnd(t *testing.T, s *proxyStream, code, text string) {
	t.Helper()
	synctest.Wait()
	if status := s.status.Load(); status == nil {
		t.Errorf("the stream is open, and should have ended with %s %s", code, text)
	} else if !strings.HasPrefix(*status, code+" ") || !strings.Contains(*status, text) {
		t.Errorf("the stream ended with %s, not %s %s", *status, code, text)
	}
}

func countEnded(streams []*proxyStream) int {
	synctest.Wait()
	return len(slices.DeleteFunc(slices.Clone(streams), func(s *proxyStream) bool { return !s.ended() }))
}

func TestAKeyOpensOnlyTheDiscoveryMethods(t *testing.T) {
	withMesh(t, func(t *testing.T, m *meshRig) {
		m.connect(testKey, "web")
		if got := m.reached(); got != testToken {
			t.Errorf("the agent got %s", got)
		}
		for _, method := range []string{check, "/hashicorp.consul.acl.ACLService/Logout", discover + "/", "/x/.." + discover, strings.ToLower(discover)} {
			wantEnd(t, m.call(method, testKey, firstRequest("web")), permissionDenied, "lent only to")
			if got := m.reached(); got != "nothing" {
				t.Errorf("%s reached the agent with %s", method, got)
			}
			m.call(method, "its-own", firstRequest("web"))
			if got := m.reached(); got != "its-own" {
				t.Errorf("%s with a token of its own reached the agent with %s", method, got)
			}
		}
	})
}

func TestAProxyIsNeverSentTheLentTokenButAKeyForChecks(t *testing.T) {
	withMesh(t, func(t *testing.T, m *meshRig) {
		const token = "01234567-89ab-4def-8123-456789abcdef"
		m.setToken(token)
		checkKey := strings.Trim(<-m.connect(testKey, "web").answers, "<>")
		if m.reached() != token || checkKey == token || len(checkKey) != len(token) {
			t.Fatalf("the proxy was sent %s", checkKey)
		}
		for method, want := range map[string]string{check: token, discover: checkKey} {
			m.call(method, checkKey, firstRequest("web"))
			if got := m.reached(); got != want {
				t.Errorf("%s reached the agent with %s", method, got)
			}
		}
		m.UseNamed([]Named{m.team, {"other", m.team.KeyFile, fixedToken("another's")}})
		m.call(check, checkKey, firstRequest("web"))
		if got := m.reached(); got != checkKey {
			t.Errorf("that of a key which two names share reached the agent with %s", got)
		}
		m.UseNamed([]Named{m.team})
		writeKeys(t, m.team.KeyFile, "another-key-0123456789")
		time.Sleep(rereadAfter + rewriteTakes)
		m.call(check, checkKey, firstRequest("web"))
		if got := m.reached(); got != checkKey {
			t.Errorf("that of a withdrawn key reached the agent with %s", got)
		}
	})
}

func TestAWithdrawnKeyLosesItsStreams(t *testing.T) {
	withMesh(t, func(t *testing.T, m *meshRig) {
		keyed, other := m.connect(testKey, "web"), m.connect("its-own", "api")
		m.reached()
		m.reached()
		writeKeys(t, m.team.KeyFile, "another-key-0123456789")
		time.Sleep(rereadAfter + rewriteTakes + 2*reviewEvery)
		wantEnd(t, keyed, permissionDenied, "not in its key file")
		wantEnd(t, m.connect(testKey, "web"), permissionDenied, "not in its key file")
		if got := m.reached(); got != "nothing" || other.ended() {
			t.Errorf("the agent got %s, and the other stream has ended: %t", got, other.ended())
		}
	})
}

func TestAnExtendedStreamEndsWithItsExtension(t *testing.T) {
	withMesh(t, func(t *testing.T, m *meshRig) {
		m.extended.Store(true)
		own := m.connect("expired", "own")
		if got, sent := m.reached(), <-own.answers; got != "a-lease" || sent != "<expired>" {
			t.Errorf("the agent got %s, and the proxy %s", got, sent)
		}
		for method, proxy := range map[string]string{discover: "other", "/another.Service/Method": "own"} {
			m.call(method, "expired", firstRequest(proxy))
			if got := m.reached(); got != "expired" {
				t.Errorf("%s for %s reached the agent with %s", method, proxy, got)
			}
		}
		m.extended.Store(false)
		time.Sleep(2 * reviewEvery)
		wantEnd(t, own, permissionDenied, "no longer extended")
	})
}

func TestStreamsLeaveAReplacedTokenSpreadOutAndAfterTheirRegistration(t *testing.T) {
	withMesh(t, func(t *testing.T, m *meshRig) {
		var streams []*proxyStream
		for i := range 100 {
			streams = append(streams, m.connect(testKey, fmt.Sprint("web-", i)))
		}
		m.registered.Store(m.token.Load())
		m.setToken("the-next-token")
		time.Sleep(5 * time.Second)
		if n := countEnded(streams); n > 0 {
			t.Errorf("%d streams have left before their registration", n)
		}
		m.registered.Store(m.token.Load())
		fresh := m.connect(testKey, "fresh")
		for range 50 { // The rig's token has a minute left.
			before := countEnded(streams)
			time.Sleep(time.Second)
			if n := countEnded(streams) - before; n > 6 {
				t.Errorf("%d streams left in one second", n)
			}
		}
		for _, s := range streams {
			wantEnd(t, s, grpcUnavailable, "connect again")
		}
		if fresh.ended() {
			t.Error("a stream on the current token has ended")
		}
	})
}

func TestNoStreamOutlastsItsTokenOrRegkeep(t *testing.T) {
	withMesh(t, func(t *testing.T, m *meshRig) {
		old, passed := m.connect(testKey, "web"), m.connect("its-own", "api")
		m.EndStreamsOn(secret.Token{})
		m.EndStreamsOn(secret.New(testToken))
		wantEnd(t, old, grpcUnavailable, "connect again")
		if passed.ended() {
			t.Error("a stream on another token has ended")
		}
		m.stop()
		wantEnd(t, passed, grpcUnavailable, "restarting")
	})
}

func TestAProxyThatDoesNotReadHoldsUpNoOther(t *testing.T) {
	withMesh(t, func(t *testing.T, m *meshRig) {
		m.dial(discover, testKey, firstRequest("flooded"))
		synctest.Wait()
		began := time.Now()
		<-m.connect(testKey, "web").answers
		if waited := time.Since(began); waited > 0 {
			t.Errorf("the other waited %s", waited)
		}
		time.Sleep(stallLimit + time.Second)
		if open := m.Streams(); len(open) != 1 || open[0].Proxy != "web" {
			t.Errorf("the open streams are %v", open)
		}
	})
}

func TestStreamsPastALimitAreRefusedAtOnce(t *testing.T) {
	withMesh(t, func(t *testing.T, m *meshRig) {
		began := time.Now()
		wantEnd(t, m.call(discover, testKey, []byte{0, 0, 0x40, 0, 1}), resourceExhausted, "first request is over")
		wantEnd(t, m.call(discover, testKey, []byte{1, 0, 0, 0, 0}), invalidArgument, "compressed")
		req, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, "http://gateway"+discover, nil)
		req.Header = http.Header{"Content-Type": {"application/grpc"}, "Large": {strings.Repeat("x", 2*maxStreamHeader)}}
		if resp, err := m.envoy.RoundTrip(req); err == nil {
			t.Errorf("large headers got %s %v", resp.Status, resp.Body.Close())
		}
		for range maxPassedStreams {
			m.dial(discover, "its-own", firstRequest("api"))
		}
		wantEnd(t, m.connect("its-own", "api"), resourceExhausted, "the limit of")
		for range maxStreams - maxPassedStreams {
			m.dial(discover, testKey, firstRequest("web"))
		}
		wantEnd(t, m.connect(testKey, "web"), resourceExhausted, "the limit of")
		if waited := time.Since(began); waited > 0 || len(m.Streams()) != maxStreams || len(m.LimitsReached()) == 0 {
			t.Errorf("after %s there are %d streams, and the limits reached are %v", waited, len(m.Streams()), m.LimitsReached())
		}
	})
}

func TestACallThatSendsNothingIsEnded(t *testing.T) {
	withMesh(t, func(t *testing.T, m *meshRig) {
		quiet := m.connect(testKey, "web")
		wantEnd(t, m.call(discover, testKey, nil), invalidArgument, "did not arrive")
		time.Sleep(time.Hour)
		if quiet.ended() {
			t.Error("a stream that is only quiet has ended")
		}
	})
}

func TestTheGatewayNeverTakesTheAgentsXDSPort(t *testing.T) {
	m := &meshRig{backend: Backend{Own: connect.Endpoint{URL: &url.URL{Host: "127.0.0.1:0"}}}}
	g := New(m.backend, hclog.NewNullLogger())
	g.UseMesh(m)
	if _, err := g.listen("127.0.0.1:0", nil); err == nil || !strings.Contains(err.Error(), "agent's own") {
		t.Errorf("got %v", err)
	}
}
