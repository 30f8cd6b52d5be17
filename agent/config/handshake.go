package config

import (
	"bufio"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
)

// explainHandshake adds the setting to look at to a failed TLS handshake, whose
// own message names none. Other errors are returned as they are. unloaded is why
// the files on disk are not the ones in use, if they are not.
func (srv server) explainHandshake(err, unloaded error) error {
	hint := srv.handshakeHint(err)
	switch {
	case hint == "":
		return err
	case unloaded != nil:
		return fmt.Errorf("%w; the earlier TLS files for %s are still in use, because the new ones do not load: %s", err, srv.title, unloaded.Error())
	}
	return fmt.Errorf("%w; %s", err, hint)
}

func (srv server) handshakeHint(err error) string {
	if _, ok := errors.AsType[x509.UnknownAuthorityError](err); ok {
		return fmt.Sprintf("set -%s-ca-file to the CA that signed %s's certificate", srv.name, srv.title)
	}
	if _, ok := errors.AsType[x509.HostnameError](err); ok {
		return fmt.Sprintf("set -%s-tls-server-name to a name in %s's certificate", srv.name, srv.title)
	}
	if _, ok := errors.AsType[tls.RecordHeaderError](err); ok {
		return fmt.Sprintf("give -%s-addr the port on which %s serves HTTPS", srv.name, srv.title)
	}
	// crypto/tls has no type for an alert from the peer.
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Op == "remote error" && strings.Contains(op.Err.Error(), "certificate") {
		return fmt.Sprintf("set -%[1]s-cert-file and -%[1]s-key-file to a current client certificate from a CA that %[2]s trusts", srv.name, srv.title)
	}
	return ""
}

// wantsHTTPS is how a server written in Go answers plain HTTP on its TLS port.
const wantsHTTPS = "Client sent an HTTP request to an HTTPS server"

// checkScheme turns that answer into an error. As a status 400 it would look as
// if the server had refused a token or a definition, which it has never seen.
func (srv server) checkScheme(resp *http.Response) (*http.Response, error) {
	if resp.StatusCode != http.StatusBadRequest || resp.ProtoAtLeast(1, 1) {
		return resp, nil
	}
	body := bufio.NewReader(resp.Body)
	if start, _ := body.Peek(len(wantsHTTPS)); string(start) == wantsHTTPS {
		_ = resp.Body.Close()
		return nil, fmt.Errorf("%s expects TLS at this address; begin -%s-addr with https://", srv.title, srv.name)
	}
	resp.Body = struct {
		io.Reader
		io.Closer
	}{body, resp.Body}
	return resp, nil
}
