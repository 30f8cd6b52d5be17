package node

import (
	"bytes"
	"fmt"
	"regexp"

	"regkeep/agent/config"
)

// meshSocket is where the gateway serves Envoy, unless the settings name another address.
const meshSocket = "unix:///run/regkeep-grpc.sock"

// namesMesh also matches an empty value, which keeps the gateway for Envoy off.
var namesMesh = regexp.MustCompile(`(?m)(^|[{,])\s*"?gateway_grpc"?\s*[=:]`)

func hasXDSPort(consul configuration) bool {
	return portOf(consul, "grpc") > 0 || portOf(consul, "grpc_tls") > 0
}

// addMesh adds gateway_grpc to a fleet's settings on a node whose agent serves Envoy.
func (p *planner) addMesh(given *config.Settings, text []byte) ([]byte, error) {
	consul, err := p.readConfiguration(p.consul, "")
	if err != nil || !hasXDSPort(consul) || given.Gateway == "" || namesMesh.Match(text) || isJSON(text) {
		return text, err
	}
	const addition = "\n# Added by regkeep setup node, since Consul has an xDS port.\ngateway_grpc = %q\n"
	return fmt.Appendf(bytes.Clone(text), addition, meshSocket), nil
}

// proxiesAddress returns the grpc_address for Nomad: the gateway's, if Nomad's proxies can use that.
func (p *planner) proxiesAddress(nomad, consul configuration) string {
	switch {
	case !hasXDSPort(consul):
	case p.settings.GatewayGRPC == "":
		if !namesMesh.MatchString(p.settings.Files()[0].Text.Reveal()) {
			p.note("Consul has an xDS port, and Envoy keeps the token that it starts with. To carry proxies through rotations, "+
				"add gateway_grpc = %q to %s, and run this again.", meshSocket, p.Config)
		}
	case nomad.last("consul.grpc_ca_file", "CONSUL_GRPC_CACERT").text() != "":
		p.note("Nomad's proxies stay with the Consul agent, since its grpc_ca_file has them speak TLS. " +
			"The gateway does that for them; remove the setting, and run this again.")
	default:
		return p.settings.GatewayGRPC
	}
	return grpcAddress(nomad, consul)
}
