package connect

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"regkeep/tokens/secret"
)

// selfSigned returns a certificate for 127.0.0.1 and its key, as PEM.
func selfSigned(t *testing.T, name string) (cert, key string) {
	t.Helper()
	public, private, err := ed25519.GenerateKey(nil)
	must(t, err)
	template := &x509.Certificate{Subject: pkix.Name{CommonName: name}, NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	certDER, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	must(t, err)
	keyDER, err := x509.MarshalPKCS8PrivateKey(private)
	must(t, err)
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER})), string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}))
}

// whoAmI answers with the client's certificate name and user.
func whoAmI(w http.ResponseWriter, r *http.Request) {
	user, password, _ := r.BasicAuth()
	if r.TLS != nil && len(r.TLS.PeerCertificates) > 0 {
		fmt.Fprint(w, r.TLS.PeerCertificates[0].Subject.CommonName)
	}
	fmt.Fprintf(w, "/%s/%s", user, password)
}

func get(t *testing.T, e Endpoint) string {
	t.Helper()
	resp, err := httpClient(e.Transport).Get(e.URL.String())
	if err != nil {
		return "failed"
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	must(t, err)
	return string(body)
}

func TestMutualTLSFollowsItsFiles(t *testing.T) {
	t.Chdir(t.TempDir())
	serverCert, serverKey := selfSigned(t, "server")
	pair, err := tls.X509KeyPair([]byte(serverCert), []byte(serverKey))
	must(t, err)
	srv := httptest.NewUnstartedServer(http.HandlerFunc(whoAmI))
	srv.TLS = &tls.Config{Certificates: []tls.Certificate{pair}, ClientAuth: tls.RequestClientCert}
	srv.Config.ErrorLog = log.New(io.Discard, "", 0)
	srv.StartTLS()
	defer srv.Close()

	firstCert, firstKey := selfSigned(t, "first")
	secondCert, secondKey := selfSigned(t, "second-of-another-size")
	write(t, "ca", secondCert)
	write(t, "cert", firstCert)
	write(t, "key", firstKey)
	s := load(t, "-consul-ca-file ca -consul-cert-file cert -consul-key-file key -consul-addr "+srv.Listener.Addr().String(), env{"CONSUL_HTTP_AUTH": "u:p:q"})
	e := consulEndpoint(t, s)
	for _, step := range []struct{ name, file, content, want string }{
		{"wrong CA", "ca", secondCert, "failed"},
		{"right CA", "ca", serverCert, "first/u/p:q"},
		{"half a pair", "cert", secondCert, "first/u/p:q"},
		{"whole pair", "key", secondKey + "\n", "second-of-another-size/u/p:q"},
		{"empty CA", "ca", "", "second-of-another-size/u/p:q"},
		{"CA restored", "ca", serverCert, "second-of-another-size/u/p:q"},
	} {
		write(t, step.file, step.content)
		if got := get(t, e); got != step.want {
			t.Errorf("%s: %s, want %s", step.name, got, step.want)
		}
	}
	t.Log("files that have never loaded fail each request, until they do")
	write(t, "ca", "")
	late := consulEndpoint(t, s)
	_, err = httpClient(late.Transport).Get(late.URL.String()) //nolint:bodyclose // There is no answer.
	if !strings.Contains(fmt.Sprint(err), "TLS for Consul") {
		t.Errorf("without a CA: %v", err)
	}
	write(t, "ca", serverCert)
	if got := get(t, late); got != "second-of-another-size/u/p:q" {
		t.Errorf("once the CA is there: %s", got)
	}

	anonymous, err := Network{}.AnonymousEndpoint(s.Consul.Server)
	must(t, err)
	if got := get(t, anonymous); got != "//" {
		t.Errorf("the anonymous endpoint presented %s", got)
	}
}

func TestUnixSocket(t *testing.T) {
	t.Chdir(t.TempDir())
	listener, err := net.Listen("unix", "s")
	must(t, err)
	srv := &httptest.Server{Listener: listener, Config: &http.Server{Handler: http.HandlerFunc(whoAmI)}}
	srv.Start()
	defer srv.Close()
	e := consulEndpoint(t, load(t, "-consul-addr unix://s", env{"CONSUL_HTTP_AUTH": "u"}))
	if got := get(t, e); got != "/u/" {
		t.Fatalf("got %s", got)
	}
}

func TestNomadTokenComesFromItsFileAlone(t *testing.T) {
	t.Chdir(t.TempDir())
	t.Setenv("NOMAD_TOKEN", "env")
	srv := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, `"%s %s"`, r.URL.RequestURI(), r.Header.Get("X-Nomad-Token"))
	}))
	defer srv.Close()
	client, err := Network{}.nomadAPI(load(t, "-nomad-token-file t -nomad-region r -nomad-addr "+srv.URL+"/p", env{"NOMAD_TOKEN": "env"}).Nomad)
	must(t, err)
	if _, err := client.Status().Leader(); err == nil || !strings.Contains(err.Error(), "-nomad-token-file") {
		t.Errorf("without the file: %v", err)
	}
	for _, step := range [][2]string{{"one\n", "one"}, {"", "one"}, {"two", "two"}} {
		write(t, "t", step[0])
		if got, err := client.Status().Leader(); got != "/p/v1/status/leader?region=r "+step[1] {
			t.Errorf("file %q: %q, %v", step[0], got, err)
		}
	}
}

type anyToken struct{}

func (anyToken) Verify(context.Context, secret.Token) error { return nil }

func TestNoRequestGoesElsewhere(t *testing.T) {
	var strays, asked atomic.Int32
	elsewhere := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { strays.Add(1) }))
	defer elsewhere.Close()
	srv := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		asked.Add(1)
		http.Redirect(w, r, elsewhere.URL, http.StatusTemporaryRedirect)
	}))
	defer srv.Close()
	s := load(t, "-vault-creds consul/creds/web", env{"CONSUL_HTTP_ADDR": srv.URL, "VAULT_ADDR": srv.URL, "NOMAD_ADDR": srv.URL, "VAULT_TOKEN": "v"})

	nomad, err := Network{}.nomadAPI(s.Nomad)
	must(t, err)
	if _, err := nomad.Status().Leader(); err == nil || !strings.Contains(err.Error(), "307") {
		t.Errorf("Nomad: %v", err)
	}
	if _, err := borrowFirst(t, s); err == nil || !strings.Contains(err.Error(), "redirects are not followed") {
		t.Errorf("Vault: %v", err)
	}
	e := consulEndpoint(t, s)
	e.URL, err = url.Parse(elsewhere.URL)
	must(t, err)
	if got := get(t, e); got != "failed" || strays.Load() != 0 || asked.Load() != 2 {
		t.Errorf("%d requests went elsewhere and %d to the server", strays.Load(), asked.Load())
	}
}

func TestSources(t *testing.T) {
	t.Chdir(t.TempDir())
	write(t, "a", "from-flag")
	write(t, "b", "from-env-file")
	for _, c := range []struct {
		args string
		env  env
		want string
	}{
		{"", nil, ""},
		{"", env{"CONSUL_HTTP_TOKEN": " from-env\n"}, "from-env"},
		{"", env{"CONSUL_HTTP_TOKEN": "from-env", "CONSUL_HTTP_TOKEN_FILE": "b"}, "from-env-file"},
		{"-token-file a", env{"CONSUL_HTTP_TOKEN": "from-env", "CONSUL_HTTP_TOKEN_FILE": "b"}, "from-flag"},
	} {
		token, err := borrowFirst(t, load(t, c.args, c.env))
		if token.Reveal() != c.want || err != nil {
			t.Errorf("%s %v: %q, %v; want %q", c.args, c.env, token.Reveal(), err, c.want)
		}
	}
}
