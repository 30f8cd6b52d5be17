package config

import (
	"net"
	"net/netip"
	"strings"

	"regkeep/registry/consul"
	"regkeep/tokens/secret"
)

// XDSServer returns the way to the agent's xDS port, with Consul's TLS settings. Its Addr is
// empty if consul_grpc_addr is not set and the agent has no such port.
func (s *Settings) XDSServer(ports consul.XDSPorts) Server {
	server := s.Consul.Server
	server.Addr, server.Auth, server.GRPC = s.ConsulGRPCAddr, secret.Token{}, true
	canVerify := strings.HasPrefix(s.Consul.Addr, "https://") || s.Consul.SSL || server.TLS.CAFile+server.TLS.CAPath != ""
	// Of two ports, the one with TLS is taken if the settings say how to verify the agent.
	server.SSL = ports.TLS != "" && (ports.Plain == "" || canVerify)
	switch {
	case server.Addr != "":
		// An address without a scheme has TLS if the agent says so of its port.
		_, asked, _ := net.SplitHostPort(server.Addr)
		server.SSL = asked != "" && strings.HasSuffix(ports.TLS, ":"+asked)
	case server.SSL:
		server.Addr = dialable(ports.TLS)
	default:
		server.Addr = dialable(ports.Plain)
	}
	return server
}

// dialable puts loopback in place of an address that stands for all.
func dialable(addr string) string {
	if at, err := netip.ParseAddrPort(addr); err == nil && at.Addr().IsUnspecified() {
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), at.Port()).String()
	}
	return addr
}

func (s *Settings) checkGRPCAddr(from origins) error {
	if s.ConsulGRPCAddr == "" {
		return nil
	}
	a, err := s.XDSServer(consul.XDSPorts{}).Parse()
	switch {
	case err != nil:
		return from.errorf("consul-grpc-addr", "%w", err)
	case !a.Auth.IsZero() || a.URL.Path != "":
		return from.errorf("consul-grpc-addr", "it has more than a host and a port; give one such as 127.0.0.1:8502")
	case s.GatewayGRPC == a.URL.Host || s.GatewayGRPC == "unix://"+a.Socket:
		return from.errorf("consul-grpc-addr", "it is the address of gateway_grpc; give the Consul agent's own")
	}
	return nil
}

// MayBeInEnvoy reports whether a name's tokens end, and are known outside regkeep. Consul does not show
// with which token a proxy connects. One that only a key stands for cannot be in any Envoy.
func (t Token) MayBeInEnvoy() bool {
	fromFile := t.Kind != nil && !t.Leased()
	return fromFile || t.Leased() && t.TokenSink != "" || t.PerService()
}
