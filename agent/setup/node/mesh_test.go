package node

import (
	"strings"
	"testing"
)

func TestProxiesGoThroughTheGatewayWhereTheAgentHasAnXDSPort(t *testing.T) {
	const port, current = "ports { grpc = 8502 }", "Consul v1.16.4\nProtocol 2 spoken by default"
	for name, c := range map[string]struct {
		version, consul, nomad, settings string
		inSettings, forNomad             bool
	}{
		"no port":         {current, "", "", "", false, false},
		"a port":          {current, port, "", "", true, true},
		"turned off":      {current, port, "", `gateway_grpc = ""`, false, false},
		"Nomad's own TLS": {current, port, `consul { grpc_ca_file = "/etc/ca.pem" }`, "", true, false},
		// There, a proxy behind the gateway would admit no connection while regkeep is down.
		"an old Consul":            {"Consul v1.8.19", port, "", "", false, false},
		"an unknown Consul":        {"", port, "", "", false, false},
		"an old Consul, by choice": {"Consul v1.7.3", port, "", `gateway_grpc = "` + meshSocket + `"`, true, true},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.consulVersion = c.version
			r.write("/etc/consul.d/mesh.hcl", c.consul)
			r.write("/etc/nomad.d/mesh.hcl", c.nomad)
			r.give(fromSettings, c.settings+"\n"+fleetSettings)
			before := r.snapshot()
			notes := strings.Join(r.run(everything).Notes, " ")
			if strings.Contains(notes, "adds gateway_grpc") != (c.inSettings && c.settings == "") ||
				strings.Contains(notes, "Restart each proxy") != c.forNomad {
				t.Errorf("the notes are %q", notes)
			}
			if strings.Contains(r.read(settingsFile), meshSocket) != c.inSettings || strings.Contains(r.read(nomadsPart), meshSocket) != c.forNomad {
				t.Errorf("regkeep has %s\nand Nomad has %s", r.read(settingsFile), r.read(nomadsPart))
			}
			again := r.run(everything)
			r.wantChanges(again)
			if notes := strings.Join(again.Notes, " "); strings.Contains(notes, meshSocket) && c.inSettings {
				t.Errorf("a run that changes nothing notes %q", notes)
			}
			r.run("remove apply restart")
			r.wantFiles(before)
		})
	}
}
