package config

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"path/filepath"
	"strconv"
	"strings"

	"regkeep/tokens/secret"
)

// maxSocketPath is the shortest limit among the systems regkeep runs on.
const maxSocketPath = 103

// Server is the way to reach Consul, Vault or Nomad.
type Server struct {
	Name, Title string // as in a flag, and as in a sentence
	Addr        string // without user and password
	Auth        secret.Token
	TLS         TLS
	SSL         bool // an address without a scheme is HTTPS
	GRPC        bool // it speaks only HTTP/2

	example     string
	needsScheme bool
}

// Address is where a server is.
type Address struct {
	URL    *url.URL // without credentials
	Socket string   // if set, the URL's host is a placeholder
	Auth   secret.Token
}

// IsLocal reports whether the server is on this machine.
func (a Address) IsLocal() bool { return loopback(a.URL.Hostname()) }

// Parse does not fail for settings that Load has returned, if the server has an address.
func (srv Server) Parse() (Address, error) {
	text := srv.Addr
	bad := func(why string) (Address, error) {
		return Address{}, fmt.Errorf("%q %s; give an address such as %s or unix:///path", withoutAuth(text), why, srv.example)
	}
	if socket, ok := strings.CutPrefix(text, "unix://"); ok {
		if socket == "" {
			return bad("names no socket")
		}
		return Address{URL: &url.URL{Scheme: "http", Host: "localhost"}, Socket: socket, Auth: srv.Auth}, nil
	}
	full, bare := text, !strings.Contains(text, "://")
	switch {
	case bare && srv.needsScheme:
		return bad("has no scheme")
	case bare && srv.SSL:
		full = "https://" + text
	case bare:
		full = "http://" + text
	}
	u, err := url.Parse(full)
	switch {
	case err != nil:
		return bad("is not an address")
	case u.Scheme != "http" && u.Scheme != "https":
		return bad("has an unknown scheme")
	case u.Hostname() == "":
		return bad("has no host")
	case strings.Contains(u.Hostname(), ":") && !strings.HasPrefix(u.Host, "["):
		return bad("has too many colons")
	case (bare || u.Port() != "" || strings.HasSuffix(u.Host, ":")) && !dialablePort(u.Port()):
		return bad("has no valid port")
	case u.RawQuery != "" || u.Fragment != "" || strings.Contains(u.Path, "@"):
		return bad("has more than a host and a path")
	}
	a := Address{URL: &url.URL{Scheme: u.Scheme, Host: u.Host, Path: strings.TrimRight(u.Path, "/")}, Auth: srv.Auth}
	if u.User != nil {
		password, _ := u.User.Password()
		a.Auth = secret.New(u.User.Username() + ":" + password)
	}
	return a, nil
}

// CheckServerAddress says why Load would refuse addr for Consul or Nomad, if it
// would. Vault's address must also have a scheme.
func CheckServerAddress(addr string) error {
	srv := defaults().Consul.Server
	srv.Addr = addr
	_, err := srv.Parse()
	return err
}

// withoutAuth drops what may be a credential, even from a malformed address.
func withoutAuth(text string) string {
	if strings.HasPrefix(text, "unix://") {
		return text
	}
	if at := strings.LastIndex(text, "@"); at >= 0 {
		scheme, _, ok := strings.Cut(text[:at], "://")
		text = text[at+1:]
		if ok {
			text = scheme + "://" + text
		}
	}
	text, _, _ = strings.Cut(text, "?")
	return text
}

func dialablePort(port string) bool {
	n, err := strconv.ParseUint(port, 10, 16)
	return err == nil && n > 0
}

func loopback(host string) bool {
	ip, err := netip.ParseAddr(host)
	return strings.EqualFold(host, "localhost") || err == nil && ip.IsLoopback()
}

// SplitListenAddress checks a host:port to listen at. The host may be empty, and the port 0.
func SplitListenAddress(addr string) (host string, port uint16, err error) {
	host, digits, splitErr := net.SplitHostPort(addr)
	n, portErr := strconv.ParseUint(digits, 10, 16)
	if splitErr != nil || portErr != nil || strings.ContainsAny(host, "/ @") {
		return "", 0, fmt.Errorf("%q is not a host and a port", withoutAuth(addr))
	}
	return host, uint16(n), nil
}

// CheckGatewayAddress accepts a unix socket, or a loopback host and a port.
func CheckGatewayAddress(addr string) error {
	if socket, ok := strings.CutPrefix(addr, "unix://"); ok {
		if !filepath.IsAbs(socket) {
			return errors.New("the socket's path is not absolute; write unix:///path, with three slashes")
		}
		if len(socket) > maxSocketPath {
			return fmt.Errorf("the socket's path is longer than %d bytes; choose a shorter one", maxSocketPath)
		}
		return nil
	}
	host, _, err := SplitListenAddress(addr)
	if err == nil && !loopback(host) {
		err = fmt.Errorf("%q is not a loopback address, and the gateway lends out a token", addr)
	}
	if err != nil {
		return fmt.Errorf("%w; give one such as 127.0.0.1:8599 or unix:///run/regkeep/consul.sock", err)
	}
	return nil
}
