package consul

import "strings"

// XDSPorts has an address at which the agent serves Envoy in the clear, and one with TLS. Each is
// host:port or unix:///path, and is empty if there is none.
type XDSPorts struct{ Plain, TLS string }

// xdsConfig is the part of an agent's DebugConfig that describes them.
type xdsConfig struct {
	GRPCAddrs, GRPCTLSAddrs []string
	HTTPSPort               int
	TLS                     struct{ GRPC struct{ CertFile string } }
}

func (c xdsConfig) ports(self Self) XDSPorts {
	first := func(addrs []string) string {
		if len(addrs) == 0 {
			return ""
		}
		return strings.TrimPrefix(addrs[0], "tcp://")
	}
	// Before 1.14 there is one port, which has TLS if the agent has a certificate for it.
	if !self.atLeast(1, 14, 0) && (c.HTTPSPort > 0 || c.TLS.GRPC.CertFile != "") {
		return XDSPorts{TLS: first(c.GRPCAddrs)}
	}
	return XDSPorts{Plain: first(c.GRPCAddrs), TLS: first(c.GRPCTLSAddrs)}
}
