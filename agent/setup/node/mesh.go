package node

import (
	"bytes"
	"context"
	"fmt"
	"path"
	"regexp"
	"slices"

	"github.com/hashicorp/go-version"

	"regkeep/agent/config"
)

// meshSocket is where the gateway serves Envoy, unless the settings name another address.
const meshSocket = "unix:///run/regkeep-grpc.sock"

// namesMesh also matches an empty value, which keeps the gateway for Envoy off.
var namesMesh = regexp.MustCompile(`(?m)(^|[{,])\s*"?gateway_grpc"?\s*[=:]`)

var consulVersion = regexp.MustCompile(`\d+\.\d+`)

func hasXDSPort(consul configuration) bool {
	return portOf(consul, "grpc") > 0 || portOf(consul, "grpc_tls") > 0
}

// checksAtTheProxy reports whether Consul is known to be 1.9 or later. Earlier ones have Envoy ask the agent about
// each new connection, so behind the gateway a proxy would admit none while regkeep is down.
func (p *planner) checksAtTheProxy(ctx context.Context) bool {
	if p.isImage() {
		return false
	}
	program := "consul"
	if i := slices.IndexFunc(p.consul.args, func(arg string) bool { return path.IsAbs(arg) && path.Base(arg) == program }); i >= 0 {
		program = p.consul.args[i]
	}
	printed, err := p.Machine.Version(ctx, program, p.user.uid, p.user.gid)
	if err != nil {
		return false
	}
	v, err := version.NewVersion(consulVersion.FindString(printed))
	return err == nil && v.GreaterThanOrEqual(version.Must(version.NewVersion("1.9")))
}

// addMesh adds gateway_grpc to a fleet's settings on a node whose agent serves Envoy.
func (p *planner) addMesh(ctx context.Context, given *config.Settings, text []byte) ([]byte, error) {
	consul, err := p.readConfiguration(p.consul, "")
	if err != nil || !hasXDSPort(consul) || given.Gateway == "" || namesMesh.Match(text) || isJSON(text) || !p.checksAtTheProxy(ctx) {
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
			p.note("Consul has an xDS port, and Envoy keeps the token that it starts with. To carry proxies through rotations "+
				"on Consul 1.9 or later, add gateway_grpc = %q to %s, and run this again.", meshSocket, p.Config)
		}
	case nomad.last("consul.grpc_ca_file", "CONSUL_GRPC_CACERT").text() != "":
		p.note("Nomad's proxies stay with the Consul agent, since its grpc_ca_file has them speak TLS. " +
			"The gateway does that for them; remove the setting, and run this again.")
	default:
		return p.settings.GatewayGRPC
	}
	return grpcAddress(nomad, consul)
}
