package report

import (
	"errors"
	"strings"
	"testing"
)

func TestTheStepForASilentAgentCoversOneThatRuns(t *testing.T) {
	message := AgentDown(errors.New("connection refused")).Message
	step := message[strings.LastIndex(message, "; "):] // status shows the last clause as the step
	for _, want := range []string{"start the Consul agent", "journalctl -u consul", "Consul will not start"} {
		if !strings.Contains(step, want) {
			t.Errorf("%q lacks %q", step, want)
		}
	}
}
