package main

import (
	"bytes"
	"strings"
	"testing"
)

func TestDoctorTakesTheNodesSettingsOnlyIfItIsGivenNoToken(t *testing.T) {
	s := newTerminal(t)
	installed, other := s.WriteFile("regkeep.hcl", "mistake = 1"), s.WriteFile("other.hcl", "")
	for name, c := range map[string]struct {
		path, variable string
		flags          []string
		isUsed         bool
	}{
		"nothing":         {path: installed, isUsed: true},
		"no such file":    {path: s.Path("absent.hcl")},
		"other settings":  {path: installed, flags: []string{"-config", other}},
		"a token":         {path: installed, variable: "CONSUL_HTTP_TOKEN"},
		"a token's file":  {path: installed, variable: "CONSUL_HTTP_TOKEN_FILE"},
		"a source":        {path: installed, flags: []string{"-vault-creds", "consul/creds/web"}},
		"a cleanup token": {path: installed, flags: []string{"-cleanup-token-file", other}},
	} {
		t.Run(name, func(t *testing.T) {
			if c.variable != "" {
				t.Setenv(c.variable, other)
			}
			var out bytes.Buffer
			// The bad value ends each run before it asks a server.
			args := append([]string{"doctor", "-grace", "never"}, c.flags...)
			err := doctorCommandFor(console{&out, &out}, c.path).Run(t.Context(), args)
			if err == nil || strings.Contains(err.Error(), "mistake") != c.isUsed ||
				strings.Contains(out.String(), c.path) != c.isUsed {
				t.Errorf("got %v, and the output %q", err, &out)
			}
		})
	}
}
