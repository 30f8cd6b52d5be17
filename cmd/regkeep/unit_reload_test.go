package main

import (
	"regexp"
	"testing"
)

// systemd stops at the first ExecReload that fails, and status knows only what the daemon has refused.
func TestTheUnitSignalsTheDaemonBeforeItValidates(t *testing.T) {
	_, unit, _ := runPrinting(t, "init", "systemd", "-bin", "/usr/bin/regkeep")
	inOrder := regexp.MustCompile(`(?ms)^ExecReload=[^\n]*kill -HUP.*^ExecReload=/usr/bin/regkeep validate -reload`)
	if !inOrder.MatchString(unit) {
		t.Errorf("the unit is:\n%s", unit)
	}
}
