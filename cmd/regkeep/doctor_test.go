package main

import (
	"bytes"
	"strings"
	"testing"

	"regkeep/agent/doctor"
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

func TestDoctorPrintsACauseOnceForAllItsTokens(t *testing.T) {
	report := &doctor.Report{}
	for _, f := range [][3]string{
		{"cleanup-token", "cleanup", "no secret ID"}, {"named-token", "agent", "no secret ID"},
		{"named-token", "web", "no secret ID"}, {"named-token", "db", "no role"},
	} {
		report.Findings = append(report.Findings,
			doctor.Finding{Level: doctor.Problem, Check: f[0], Role: f[1], Message: "the " + f[1] + " token: " + f[2]})
	}
	var out bytes.Buffer
	if err := show(console{&out, &out}, false, report, func(p printer, r *doctor.Report) {
		printDiagnosis(p, r, false)
	}); err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{
		"2 problems", "no secret ID", "the db token: no role",
		"cleanup-token, named-token (problem)\n  the cleanup, agent and web tokens: no secret ID",
	} {
		if strings.Count(out.String(), want) != 1 {
			t.Errorf("want %q once in:\n%s", want, &out)
		}
	}
}
