package config

import (
	"net"
	"net/netip"
	"path/filepath"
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

// checkGRPCGateway keeps the gateway off addresses that something else needs.
func (s *Settings) checkGRPCGateway(from origins) error {
	_, port, _ := net.SplitHostPort(s.GatewayGRPC)
	switch {
	case s.GatewayGRPC == "":
	case port == "0":
		return from.errorf("gateway-grpc", "Envoy could not find a port that is chosen at random; give one such as 127.0.0.1:8598")
	case s.GatewayGRPC == s.HTTP, s.GatewayGRPC == "unix://"+filepath.Join(s.StateDir, "control.sock"):
		return from.errorf("gateway-grpc", "regkeep serves something else there; give one such as 127.0.0.1:8598")
	case (port == "8502" || port == "8503") && s.ConsulGRPCAddr == "":
		return from.errorf("gateway-grpc", "that is Consul's usual xDS port, and Consul does not start if it is taken; "+
			"give one such as 127.0.0.1:8598, or say with consul_grpc_addr where Consul has its own")
	}
	return nil
}

// NeedsStream reports whether a proxy that is registered on a name's tokens is at risk without a stream through
// the gateway. Consul does not show with which token a proxy connects. But where there is no such gateway,
// a token that only a key stands for cannot be in any Envoy.
func (s *Settings) NeedsStream(name string) bool {
	t := s.Token(name)
	knownOutside := !t.Leased() || t.TokenSink != ""
	return t.PerService() || t.Kind != nil && (knownOutside || s.GatewayGRPC != "")
}

// ProxyRemedy is the next step for a proxy that is at risk.
func (s *Settings) ProxyRemedy() string {
	if s.GatewayGRPC == "" {
		return "set gateway_grpc, and start its Envoy with that address and a gateway key"
	}
	return "see that its Envoy runs, with " + s.GatewayGRPC + " as its -grpc-addr, and with a key whose token may write its service"
}
