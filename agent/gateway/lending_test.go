package gateway

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
)

func TestTheKeyIsSwappedWhereverItIs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, nil)
		for _, c := range []struct {
			path         string
			header       http.Header
			host, tokens string
		}{
			{"/v1/kv/a", withKey(), "own", testToken},
			{"/v1/kv/a?%74oken=" + testKey + "&token=&token=" + testKey, nil, "own", testToken},
			{"/v1/kv/a", http.Header{bearerHeader: {"bEaReR   " + testKey + " more"}}, "own", testToken},
			{"/v1/kv/a", http.Header{tokenHeader: {testKey + ", " + testKey}, "Connection": {tokenHeader}}, "own", testToken},
			{"/v1/kv/a?token=" + testKey, http.Header{tokenHeader: {"other", testKey}, bearerHeader: {"Bearer " + testKey}}, "own", testToken},
			{"/v1/kv/a?token=other&token=" + testKey, withKey(), "anonymous", "other"},
			{"/v1/kv/a", http.Header{tokenHeader: {"other"}, bearerHeader: {"Bearer " + testKey}}, "anonymous", "other"},
			{"/v1/kv/a", http.Header{tokenHeader: {testKey[1:]}}, "anonymous", testKey[1:]},
			{"/v1/kv/a", http.Header{"X-Forwarded-For": {"127.0.0.9"}, "Connection": {"Upgrade"}, "Upgrade": {"h2c"}}, "anonymous", ""},
			{"/v1/acl/token/self?token=" + testKey, withKey(), "anonymous", ""},
		} {
			answer, got := r.ask(t.Context(), http.MethodGet, c.path, c.header, ""), r.take()
			if answer.status != http.StatusOK || len(got) != 1 {
				t.Fatalf("%v: got %v, and Consul %v", c, answer, got)
			}
			req := got[0]
			if req.Host != c.host || strings.Join(presented(req.URL.Query(), req.Header), " ") != c.tokens ||
				strings.Contains(fmt.Sprint(req.URL, req.Header), testKey) || req.Header.Get("X-Forwarded-For")+req.Header.Get("Upgrade") != "" {
				t.Errorf("%v: Consul got %s %s %v", c, req.Host, req.URL, req.Header)
			}
		}
	})
}

func TestRefusalsNeverReachConsul(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, nil)
		const register = "/v1/agent/service/register"
		for _, c := range []struct {
			method, path, body string
			status             int
		}{
			{"GET", "/v1/kv/../acl/token/self", "", 403},
			{"GET", "/v1/kv/%2E%2E/acl/token/self", "", 403},
			{"GET", "/v1/kv/%252e%252e/acl/token/self", "", 403},
			{"GET", "/v1/kv//a", "", 403},
			{"GET", "/v1/%61cl/token/self", "", 403},
			{"GET", "/v1/agent/monitor", "", 403},
			{"GET", "/v1/query/a%2Fexecute", "", 403},
			{"GET", "/v1/kvx", "", 403},
			{"TRACE", "/v1/kv/a", "", 403},
			{"PUT", "/v1/agent/token/default", "{}", 403},
			{"PUT", register, `{"Port": 1e999, "Check": {"aRGs": ["x"]}, "Check": {}}`, 403},
			{"PUT", register, `{"Connect": {"SidecarService": {"Checks": [{"script_args": ["x"]}]}}}`, 403},
			{"PUT", "/v1/agent/check/register", `{"Arg\u017f": ["x"]}`, 403},
			{"PUT", register, `{"Connect": {"SidecarService": {"Token": "` + testKey + `"}}}`, 400},
			{"GET", "/v1/acl/info/" + testKey, "", 400},
			{"GET", "/v1/kv/a?other=" + testKey, "", 400},
			{"GET", "/v1/kv/a?a=1;token=other", "", 400},
			{"PUT", "/v1/kv/a", strings.Repeat("x", maxBody+1), 413},
		} {
			if answer, got := r.ask(t.Context(), c.method, c.path, withKey(), c.body), r.take(); answer.status != c.status || len(got) > 0 {
				t.Errorf("%s %s %.80s: got %v, and Consul %d requests", c.method, c.path, c.body, answer, len(got))
			}
		}
		if answer := r.ask(t.Context(), "PUT", register, withKey(), `{"Tags": ["args"], "Check": {"ScriptArgs": [], "Args": null}}`); answer.status != http.StatusOK {
			t.Errorf("a check that runs nothing: %v", answer)
		}
	})
}

func TestCallersGainNoWayIn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, nil)
		remote := httptest.NewRecorder() // NewRequest names a peer that is not on loopback
		r.handle(remote, httptest.NewRequest(http.MethodPut, "/v1/kv/a", nil))
		if remote.Code != http.StatusForbidden {
			t.Errorf("a caller that is not on loopback got %d", remote.Code)
		}
		backend := *r.backend.Load()
		backend.Anonymous.Address = "unix:///consul.sock"
		r.Use(backend)
		if answer := r.ask(t.Context(), http.MethodGet, "/v1/kv/a", nil, ""); answer.status != http.StatusForbidden || r.get("/v1/kv/a").status != http.StatusOK {
			t.Errorf("from a port to Consul's socket, without the key: %v", answer)
		}
	})
}

func TestEchoesAreScrubbedAndRedirectsNotFollowed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, func(w http.ResponseWriter, req *http.Request) {
			w.Header().Set("Location", "/v1/acl/token/self?token="+req.Header.Get(tokenHeader))
			w.WriteHeader(http.StatusTemporaryRedirect)
			_, _ = fmt.Fprint(w, req.Header)
		})
		answer := r.get("/v1/kv/a")
		if answer.status != http.StatusTemporaryRedirect || strings.Contains(fmt.Sprint(answer), testToken) || strings.Contains(answer.body, "gzip") || len(r.take()) != 1 {
			t.Errorf("got %v", answer)
		}
	})
}
