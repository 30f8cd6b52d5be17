package connect

import (
	"crypto/tls"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

func TestFailedHandshakeNamesTheSetting(t *testing.T) {
	t.Chdir(t.TempDir())
	cert, key := selfSigned(t, "server")
	otherCert, _ := selfSigned(t, "other")
	pair, err := tls.X509KeyPair([]byte(cert), []byte(key))
	must(t, err)
	secure := httptest.NewUnstartedServer(http.HandlerFunc(whoAmI))
	// Under TLS 1.3 a refused client may see a closed connection before the alert.
	secure.TLS = &tls.Config{Certificates: []tls.Certificate{pair}, ClientAuth: tls.RequireAndVerifyClientCert, MaxVersion: tls.VersionTLS12}
	secure.Config.ErrorLog = log.New(io.Discard, "", 0)
	secure.StartTLS()
	defer secure.Close()
	plain := httptest.NewServer(http.HandlerFunc(whoAmI))
	defer plain.Close()
	write(t, "ca", cert)
	write(t, "other", otherCert)
	write(t, "key", key)

	for _, tc := range []struct{ name, args, certLater, want string }{
		{"wrong CA", "-consul-ca-file other", cert, "set -consul-ca-file"},
		{"wrong name", "-consul-tls-server-name elsewhere", cert, "set -consul-tls-server-name"},
		{"no TLS there", "-consul-addr https://" + plain.Listener.Addr().String(), cert, "give -consul-addr"},
		{"TLS there", "-consul-addr http://" + secure.Listener.Addr().String(), cert, "begin -consul-addr with https://"},
		{"untrusted client", "", cert, "set -consul-cert-file"},
		{"half a new pair", "", otherCert + "\n", "the new ones do not load"},
	} {
		write(t, "cert", cert)
		e := consulEndpoint(t, load(t, "-consul-ca-file ca -consul-cert-file cert -consul-key-file key -consul-addr "+secure.URL+" "+tc.args, nil))
		write(t, "cert", tc.certLater)
		resp, err := httpClient(e.Transport).Get(e.URL.String())
		if err == nil {
			resp.Body.Close()
		}
		if err == nil || !strings.Contains(err.Error(), tc.want) {
			t.Errorf("%s: %v, want %q", tc.name, err, tc.want)
		}
	}
}
