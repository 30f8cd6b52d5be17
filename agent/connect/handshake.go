package connect

import (
	"bufio"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"regkeep/agent/config"
	"regkeep/tokens/secret"
)

// explainHandshake adds the setting to look at to a failed TLS handshake, whose
// own message names none. Other errors are returned as they are. unloaded is why
// the files on disk are not the ones in use, if they are not.
func explainHandshake(srv config.Server, err, unloaded error) error {
	hint := handshakeHint(srv, err)
	switch {
	case hint == "":
		return err
	case unloaded != nil:
		hint = fmt.Sprintf("the earlier TLS files for %s are still in use, because the new ones do not load: %v",
			srv.Title, unloaded)
	}
	return secret.Explained(fmt.Errorf("%w; %s", err, hint))
}

func handshakeHint(srv config.Server, err error) string {
	unverified, _ := errors.AsType[*tls.CertificateVerificationError](err)
	if _, ok := errors.AsType[x509.UnknownAuthorityError](err); ok {
		if srv.Name == "consul" && isFromConnectCA(unverified) {
			return "the agent has its certificate from Consul's Connect CA, as with auto_encrypt, and not from its " +
				"ca_file; set -consul-ca-file to a file with each RootCert that a server gives at /v1/connect/ca/roots"
		}
		return fmt.Sprintf("set -%s-ca-file to the CA that signed %s's certificate", srv.Name, srv.Title)
	}
	if _, ok := errors.AsType[x509.HostnameError](err); ok {
		return fmt.Sprintf("set -%s-tls-server-name to a name in %s's certificate", srv.Name, srv.Title)
	}
	if invalid, ok := errors.AsType[x509.CertificateInvalidError](err); ok && invalid.Reason == x509.Expired {
		return fmt.Sprintf("renew %s's certificate or its CA, or correct this machine's clock", srv.Title)
	}
	if unverified != nil {
		return fmt.Sprintf("give %s a certificate that is valid for a server, from the CA in -%s-ca-file", srv.Title, srv.Name)
	}
	if _, ok := errors.AsType[tls.RecordHeaderError](err); ok {
		return fmt.Sprintf("give -%s-addr the port on which %s serves HTTPS", srv.Name, srv.Title)
	}
	op, _ := errors.AsType[*net.OpError](err)
	switch {
	case op == nil:
	case op.Net == "unix" && errors.Is(err, fs.ErrPermission):
		return fmt.Sprintf("let this user write %s's socket", srv.Title)
	case op.Op != "remote error": // crypto/tls has no type for an alert from the peer
	case strings.Contains(op.Err.Error(), "certificate"):
		return fmt.Sprintf("set -%[1]s-cert-file and -%[1]s-key-file to a current client certificate from a CA that %[2]s trusts", srv.Name, srv.Title)
	default:
		return fmt.Sprintf("%s is up and has refused the TLS handshake; its log says why", srv.Title)
	}
	return ""
}

// isFromConnectCA reports whether the peer's certificate has the SPIFFE ID that Consul gives an agent.
func isFromConnectCA(unverified *tls.CertificateVerificationError) bool {
	if unverified == nil || len(unverified.UnverifiedCertificates) == 0 {
		return false
	}
	return slices.ContainsFunc(unverified.UnverifiedCertificates[0].URIs, func(id *url.URL) bool {
		return id.Scheme == "spiffe" && strings.Contains(id.Path, "/agent/client/")
	})
}

// wantsHTTPS is how a server written in Go answers plain HTTP on its TLS port.
const wantsHTTPS = "Client sent an HTTP request to an HTTPS server"

// checkScheme turns that answer into an error. As a status 400 it would look as
// if the server had refused a token or a definition, which it has never seen.
func checkScheme(srv config.Server, resp *http.Response) (*http.Response, error) {
	if resp.StatusCode != http.StatusBadRequest || resp.ProtoAtLeast(1, 1) {
		return resp, nil
	}
	body := bufio.NewReader(resp.Body)
	if start, _ := body.Peek(len(wantsHTTPS)); string(start) == wantsHTTPS {
		_ = resp.Body.Close()
		err := fmt.Errorf("%s expects TLS at this address; begin -%s-addr with https://", srv.Title, srv.Name)
		return nil, secret.Explained(err)
	}
	resp.Body = struct {
		io.Reader
		io.Closer
	}{body, resp.Body}
	return resp, nil
}
