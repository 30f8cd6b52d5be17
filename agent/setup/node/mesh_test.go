package node

import (
	"strings"
	"testing"
)

func TestProxiesGoThroughTheGatewayWhereTheAgentHasAnXDSPort(t *testing.T) {
	const port = "ports { grpc = 8502 }"
	for name, c := range map[string]struct {
		consul, nomad, settings string
		inSettings, forNomad    bool
	}{
		"no port":         {"", "", "", false, false},
		"a port":          {port, "", "", true, true},
		"turned off":      {port, "", `gateway_grpc = ""`, false, false},
		"Nomad's own TLS": {port, `consul { grpc_ca_file = "/etc/ca.pem" }`, "", true, false},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.write("/etc/consul.d/mesh.hcl", c.consul)
			r.write("/etc/nomad.d/mesh.hcl", c.nomad)
			r.give(fromSettings, c.settings+fleetSettings)
			before := r.snapshot()
			r.run(everything)
			if strings.Contains(r.read(settingsFile), meshSocket) != c.inSettings || strings.Contains(r.read(nomadsPart), meshSocket) != c.forNomad {
				t.Errorf("regkeep has %s\nand Nomad has %s", r.read(settingsFile), r.read(nomadsPart))
			}
			r.wantChanges(r.run(everything))
			r.run("remove apply restart")
			r.wantFiles(before)
		})
	}
}
