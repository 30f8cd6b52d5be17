package config

import (
	"testing"

	"regkeep/registry/consul"
)

func TestTheWayToTheAgentsXDSPort(t *testing.T) {
	both := consul.XDSPorts{Plain: "0.0.0.0:8502", TLS: "[::]:8503"}
	for _, c := range []struct {
		given, caFile string
		ports         consul.XDSPorts
		want          string
		wantTLS       bool
	}{
		{"", "", consul.XDSPorts{}, "", false},
		{"", "", both, "127.0.0.1:8502", false},
		{"", "ca.pem", both, "127.0.0.1:8503", true},
		{"", "", consul.XDSPorts{TLS: "10.0.0.1:8503"}, "10.0.0.1:8503", true},
		{"", "ca.pem", consul.XDSPorts{Plain: "unix:///run/xds.sock"}, "unix:///run/xds.sock", false},
		{"localhost:8503", "", both, "localhost:8503", true},
		{"localhost:8502", "ca.pem", both, "localhost:8502", false},
	} {
		s := &Settings{ConsulGRPCAddr: c.given}
		s.Consul.TLS.CAFile = c.caFile
		if got := s.XDSServer(c.ports); got.Addr != c.want || got.SSL != c.wantTLS {
			t.Errorf("%+v: got %s, with TLS: %t", c, got.Addr, got.SSL)
		}
	}
}

func TestTheGatewayForEnvoyKeepsOffAddressesThatOthersNeed(t *testing.T) {
	for address, refused := range map[string]bool{
		"127.0.0.1:8598": false, "127.0.0.1:0": true, "127.0.0.1:8502": true, "127.0.0.1:9180": true, "unix:///state/control.sock": true,
	} {
		s := &Settings{GatewayGRPC: address, HTTP: "127.0.0.1:9180", StateDir: "/state"}
		if err := s.checkGRPCGateway(origins{}); (err != nil) != refused {
			t.Errorf("%s: got %v", address, err)
		}
	}
}
