package integration

import (
	"bytes"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// startRewriter starts a proxy that changes the body of each answer, and returns its URL.
func startRewriter(t *testing.T, target string, rewrite func(path string, body []byte) []byte) string {
	t.Helper()
	to, err := url.Parse(target)
	if err != nil {
		t.Fatal(err)
	}
	server := httptest.NewServer(&httputil.ReverseProxy{
		Rewrite:   func(r *httputil.ProxyRequest) { r.SetURL(to) },
		Transport: &http.Transport{DisableKeepAlives: true, DisableCompression: true},
		ErrorLog:  log.New(io.Discard, "", 0),
		ModifyResponse: func(answer *http.Response) error {
			body, err := io.ReadAll(answer.Body)
			_ = answer.Body.Close()
			answer.Body, answer.ContentLength = io.NopCloser(bytes.NewReader(rewrite(answer.Request.URL.Path, body))), -1
			answer.Header.Del("Content-Length")
			return err
		},
	})
	t.Cleanup(func() { server.CloseClientConnections(); server.Close() })
	return server.URL
}

// A real Vault stands in for OpenBao, whose tokens begin with "s." and which never says "invalid token".
func TestLoginsToOpenBao(t *testing.T) {
	t.Parallel()
	l := newLead(t, time.Hour, time.Hour)
	openBao := l.StartProxy(startRewriter(t, l.vault.URL, func(_ string, body []byte) []byte {
		return bytes.ReplaceAll(body, []byte("invalid token"), nil)
	}))
	roleID, secretID := l.vault.NewAppRole(time.Hour, time.Hour, "web")
	common := append(l.daemon.Flags, "-vault-addr", openBao.URL, "-cleanup-token-file", l.cleanupFile)
	start := func(t *testing.T, login ...string) *cluster.Daemon {
		d := l.Agent.NewDaemon(append(login, common...)...)
		d.Start()
		t.Cleanup(d.Stop)
		return d
	}

	t.Run("a wrapping token is not sent as a secret ID", func(t *testing.T) {
		d := start(t, l.appRoleLogin(roleID, "s."+strings.Repeat("Ab1", 8))...)
		if message := problemText(d.WaitProblem("vault"), "vault"); !strings.Contains(message, "holds a Vault token") {
			t.Error(message)
		}
		if err := sentExactly(openBao, "/v1/auth/approle/login", 0)(); err != nil {
			t.Error(err)
		}
	})

	t.Run("a dead token file is named", func(t *testing.T) {
		login := l.tokenLogin("web")
		l.vault.Put("/v1/auth/token/revoke", object{"token": l.ReadToken(login[1]).Secret})
		d := start(t, login...)
		message := problemText(d.WaitProblem("vault"), "vault")
		if !strings.Contains(message, "was revoked") || strings.Contains(d.Stderr(), "logged in") {
			t.Errorf("the problem is %q, and the log:\n%s", message, d.Stderr())
		}
	})

	t.Run("a login that a standby learned late is replaced when it dies", func(t *testing.T) {
		openBao.Answer("/v1/auth/token/lookup-self", http.StatusForbidden, `{"errors":["permission denied"]}`)
		d := start(t, l.appRoleLogin(roleID, secretID)...)
		d.WaitHealthy()
		openBao.Heal()
		l.vault.Put("/v1/sys/leases/revoke-prefix/auth/approle", object{"sync": true})
		cluster.Eventually(t, "a rotation works", func() error {
			if result := d.Run("rotate"); result.Code != 0 {
				return fmt.Errorf("%s", result)
			}
			return nil
		})
	})
}
