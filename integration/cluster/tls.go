package cluster

import (
	"crypto/x509"
	"fmt"
	"net/http"
)

// RequireTLS restarts the agent with an HTTPS port that admits only clients of
// ca, and returns its URL. The harness stays on the plain port. It replaces Config.
func (a *Agent) RequireTLS(ca *CA) string {
	a.t.Helper()
	pair := ca.issueServer(a.Host)
	files := fmt.Sprintf("ca_file = %q\ncert_file = %q\nkey_file = %q\n", ca.File, pair.CertFile, pair.KeyFile)
	a.Config = "ports { https = 18501 }\n"
	if a.c.Version.AtLeast("1.12") {
		a.Config += "tls {\nhttps {\nverify_incoming = true\n" + files + "}\n}\n"
	} else {
		a.Config += "verify_incoming_https = true\n" + files
	}
	a.restart()
	return "https://" + a.Host + ":18501"
}

// ServeXDS restarts the agent with an xDS port, and returns its address. With a ca, the port has TLS, and
// so has a port for HTTPS, without which Consul before 1.12 would not use the certificate. It replaces Config.
func (a *Agent) ServeXDS(ca *CA) string {
	a.t.Helper()
	a.Config = "ports { grpc = 18503 }\n"
	if ca != nil {
		pair := ca.issueServer(a.Host)
		files := fmt.Sprintf("ca_file = %q\ncert_file = %q\nkey_file = %q\n", ca.File, pair.CertFile, pair.KeyFile)
		a.Config = "ports { https = 18501, grpc = 18503 }\n" + files
		if a.c.Version.AtLeast("1.14") {
			a.Config = "ports { grpc_tls = 18503 }\ntls {\ngrpc {\n" + files + "}\n}\n"
		}
	}
	a.restart()
	return a.Host + ":18503"
}

// AutoEncrypt restarts every agent so that the clients get their certificates from the
// servers. A client then opens its API only once it has a living token. It adds to Config.
func (c *Cluster) AutoEncrypt() {
	c.t.Helper()
	ca := c.NewCA()
	for _, server := range c.Servers {
		_, _, pair := ca.sign(&x509.Certificate{
			DNSNames: []string{"server.dc1.consul"}, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
		}, "server")
		server.Config += fmt.Sprintf("\nca_file = %q\ncert_file = %q\nkey_file = %q\nauto_encrypt { allow_tls = true }\n", ca.File, pair.CertFile, pair.KeyFile)
		server.Stop()
		server.Start()
	}
	c.WaitForLeader()
	for _, client := range c.Clients {
		client.Config += fmt.Sprintf("\nca_file = %q\nverify_outgoing = true\nverify_server_hostname = true\nauto_encrypt { tls = true }\n", ca.File)
		client.restart()
	}
}

// ListenUnix restarts the agent with a unix socket beside its plain port, and
// returns the socket's address. It replaces Config.
func (a *Agent) ListenUnix() string {
	a.t.Helper()
	addr := "unix://" + a.c.Path(a.Node+".sock")
	a.Config = fmt.Sprintf("addresses { http = %q }\n", a.Host+" "+addr)
	a.restart()
	return addr
}

func (a *Agent) restart() {
	a.t.Helper()
	a.Stop()
	a.Start()
	a.WaitSynced()
}

// RequireTLS restarts Nomad so that it admits only clients of ca, the harness
// among them, and returns its URL. It replaces Options.Config.
func (n *Nomad) RequireTLS(ca *CA) string {
	n.t.Helper()
	n.Stop()
	pair := ca.issueServer(n.host)
	n.Options.Config = fmt.Sprintf(`
tls {
  http                = true
  verify_https_client = true
  ca_file             = %q
  cert_file           = %q
  key_file            = %q
}`, ca.File, pair.CertFile, pair.KeyFile)
	n.Client = n.c.newClient("https://"+n.host+":14646", n.tokenHeader, n.token)
	n.http.Transport.(*http.Transport).TLSClientConfig = ca.clientConfig()
	n.Start()
	return n.URL
}
