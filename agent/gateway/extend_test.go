package gateway

import (
	"net/http"
	"testing"
	"testing/synctest"

	"regkeep/tokens/secret"
)

// extendsAll leaves every refusal to the gateway.
type extendsAll struct{}

func (extendsAll) Extend(*http.Request, []byte, secret.Token) Tokens { return fixedToken("lease") }

func TestOnlyAWriteToTheAgentUnderOneTokenIsExtended(t *testing.T) {
	const heartbeat, register = "/v1/agent/check/pass/ttl", "/v1/agent/check/register"
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, nil)
		r.UseExtender(extendsAll{})
		for _, c := range []struct{ method, path, body, want string }{
			{http.MethodPut, heartbeat, "", "lease"},
			{http.MethodPut, register, `{"TTL": "1h"}`, "lease"},
			{http.MethodPut, register, `{"Args": ["true"]}`, "expired"},
			{http.MethodPut, heartbeat + "?token=another", "", "expired"},
			{http.MethodGet, heartbeat, "", "expired"},
			{http.MethodPut, "/v1/kv/a", "", "expired"},
			{http.MethodPut, "/v1/agent/token/default", "", "expired"},
		} {
			answer := r.ask(t.Context(), c.method, c.path, http.Header{tokenHeader: {"expired"}}, c.body)
			if got := r.take(); len(got) != 1 || got[0].Header.Get(tokenHeader) != c.want {
				t.Errorf("%+v: Consul got %v, and the caller %v", c, got, answer)
			}
		}
	})
}
