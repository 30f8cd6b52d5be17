package agent

import (
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"regkeep/agent/control"
)

func TestOneNameThatFailsHoldsUpNoOthersRotation(t *testing.T) {
	withRig(t, fromVault+"token \"b\" {\nvault_creds = \"consul/creds/b\"\n}", func(r *rig) {
		old := r.current()
		r.register(old, "web")
		_, err := r.daemon.Rotate(r.within(time.Minute), control.RotateOptions{Name: "c"})
		r.wantError(err, `no token named "c"`)

		r.vault.Fail("/v1/consul/creds/b", http.StatusForbidden)
		_, err = r.daemon.Rotate(r.within(time.Minute), control.RotateOptions{RevokeNow: true})
		r.wantError(err, "1 of 2 names were rotated")
		r.wantOn("web", "lease-3")
		r.wantRevoked(old, true)
	})
}

func TestARotationThatRunsOutOfTimeSaysSoAndGoesOn(t *testing.T) {
	withRig(t, fromVault, func(r *rig) {
		r.register("lease-1", "web")
		r.vault.Fail("/v1/sys/leases/revoke", http.StatusForbidden)
		_, err := r.daemon.Rotate(r.within(10*time.Second), control.RotateOptions{RevokeNow: true})
		r.wantError(err, "time ran out waiting for the old token to be revoked")
		r.vault.Fail("/v1/sys/leases/revoke", 0)
		time.Sleep(2 * time.Minute)
		r.wantRevoked("lease-1", true)
	})
}

// startsAgent has a token that the Consul agent needs for its start.
const startsAgent = fromVault + "agent_slots = [\"agent\"]\nagent_tokens_file = \"DIR/tokens.json\"\n"

func TestWhileTheAgentIsDownARotationReachesItsFileAndKeepsTheOldLease(t *testing.T) {
	withRig(t, startsAgent, func(r *rig) {
		r.register("lease-1", "web")
		r.agentDown.Store(true)
		rotation := r.rotate(control.RotateOptions{RevokeNow: true})
		file := r.readFile("tokens.json")
		if !rotation.AgentDown || len(rotation.Kept) != 1 || !strings.Contains(file, "lease-2") {
			t.Errorf("got %+v, and the file has %s", rotation, file)
		}
		r.wantRevoked("lease-1", false)
	})
}

func TestWaitEndsWithALivingTokenInTheFile(t *testing.T) {
	withRig(t, startsAgent, func(r *rig) {
		for _, c := range []struct {
			before       func()
			token, basis string
		}{
			{func() {}, "lease-1", control.BasisConsul},
			{func() { r.writeFile("tokens.json", "{") }, "lease-1", control.BasisConsul},
			{func() { r.Revoke("lease-1") }, "lease-2", control.BasisConsul},
			{func() { r.Revoke("lease-2"); r.agentDown.Store(true) }, "lease-3", control.BasisLease},
		} {
			time.Sleep(time.Minute)
			c.before()
			answer := r.daemon.AwaitAgentTokens(r.within(time.Minute))
			file := r.readFile("tokens.json")
			if len(answer.Tokens) != 1 || answer.Tokens[0].Basis != c.basis || !strings.Contains(file, c.token) {
				t.Errorf("for %s the answer is %+v, and the file has %s", c.token, answer, file)
			}
		}
		time.Sleep(time.Minute)
		r.must(os.Remove(r.path("tokens.json")))
		r.must(os.Mkdir(r.path("tokens.json"), 0o700))
		if answer := r.daemon.AwaitAgentTokens(r.within(5 * time.Second)); answer.Waiting == "" {
			t.Errorf("with a file that cannot be written: %+v", answer)
		}
	})
}
