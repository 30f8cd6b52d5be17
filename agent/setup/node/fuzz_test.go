package node

import (
	"strings"
	"testing"
)

// Setup reads, as root, units and files of variables that it did not write.
func FuzzUnitsAndVariables(f *testing.F) {
	f.Add("[Service]\nUser=consul\nEnvironment=\"A=b c\" 'D=e'\nEnvironmentFile=-/etc/consul.d/env\n"+
		"ExecStart=/bin/sh -c \"/usr/bin/consul agent \\\n -config-dir=$DIR -node ${A}\"\n", "DIR=/etc/consul.d\r\n# note\nCONSUL_HTTP_TOKEN='x'\n")
	f.Add("\ufeff[Service]\nEnvironmentFile=/etc/consul.d/env\nWorkingDirectory=-/\nExecStart=consul -config-file", " \"A=\"\n=\n")
	f.Fuzz(func(t *testing.T, unit, variables string) {
		p := &planner{tree: newTree(t.TempDir()), planned: map[string]*file{
			"/etc/systemd/system/consul.service": {Text: []byte(unit)}, "/etc/consul.d/env": {Text: []byte(variables)},
		}}
		for _, s := range parseVariables("env", variables) {
			if s.Path == "" || strings.Contains(s.text(), "\n") || !strings.Contains(variables, s.text()) {
				t.Errorf("the variable %q is %q", s.Path, s.text())
			}
		}
		found, err := p.findProgram(t.Context(), consulUnit, "/etc/consul.d", "config-file", "config-dir")
		if err != nil {
			return
		}
		if found.user == "" || !found.hasUnit && len(found.sources) != 1 {
			t.Errorf("the program is %+v", found)
		}
	})
}
