package main

import (
	"slices"
	"strings"
	"testing"
)

func TestSetupServersRefusesFlagsThatDoNotFit(t *testing.T) {
	for flags, want := range map[string]string{
		"-apply":                           "no node is named",
		"-node= -remove -apply":            "it is empty",
		"-node a -ttl soon":                "-ttl",
		"-node a -ttl 0":                   "-ttl",
		"-node a -format json":             "give -json",
		"-node a -format terraform -apply": "only prints",
		"-node a -new-secret-id":           "give -out",
		"-node a -shared":                  "add -remove",
		"-nodes-from no-such-file":         "-nodes-from: ",
		"-node a":                          "no-such.hcl",
	} {
		var out, message strings.Builder
		args := slices.Concat([]string{"setup", "servers", "-config", "no-such.hcl"}, strings.Fields(flags))
		code := run(t.Context(), args, console{&out, &message})
		if code != exitUsage || out.Len() > 0 || !strings.Contains(message.String(), want) {
			t.Errorf("%s: exit code %d and %q, want %q", flags, code, &message, want)
		}
	}
}
