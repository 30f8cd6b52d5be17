package integration

import (
	"errors"
	"os"
	"strconv"
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

func wantValidate(t *testing.T, s *cluster.Sandbox, code int, mention string, flags ...string) {
	t.Helper()
	result := s.Regkeep(append([]string{"validate"}, flags...)...)
	if result.Code != code || !strings.Contains(result.Stdout+result.Stderr, mention) {
		t.Errorf("validate %q: want exit code %d and %q, got %s", flags, code, mention, result)
	}
}

func TestValidateChecksWhatARunningDaemonWouldRead(t *testing.T) {
	t.Parallel()
	s := cluster.NewSandbox(t)
	const login = "vault_token_file = \"absent\"\n"
	const creds = "vault_creds = \"consul/creds/web\"\n"
	file := s.WriteFile("regkeep.hcl", login+creds)
	// Only the daemon's environment has Vault's address.
	daemon := s.StartRegkeep([]string{"VAULT_ADDR=http://" + s.ClaimHost() + ":18200"},
		"agent", "-config", "regkeep.hcl", "-state-dir", s.Path("state"), "-consul-addr", s.ClaimHost()+":18500")
	cluster.Eventually(t, "the daemon has started", func() error {
		if result := s.Regkeep("status", "-state-dir", s.Path("state")); result.Code != 3 {
			return errors.New(result.String())
		}
		return nil
	})
	pid := strconv.Itoa(daemon.PID())

	wantValidate(t, s, 0, "valid", "-daemon", pid)
	wantValidate(t, s, 0, "valid", "-daemon", pid, "-reload")
	s.WriteFile(file, login+creds+"log_json = true")
	wantValidate(t, s, 0, "valid", "-daemon", pid)
	wantValidate(t, s, 2, "restart", "-daemon", pid, "-reload")
	wantValidate(t, s, 2, "needs -daemon", "-config", file, "-reload")
	s.WriteFile(file, creds)
	wantValidate(t, s, 2, "no Vault login", "-daemon", pid)
	s.WriteFile(file, "# managed by ansible\n")
	wantValidate(t, s, 2, "no token a source", "-daemon", pid)
	wantValidate(t, s, 2, "no token a source", "-daemon", pid, "-reload")
	wantValidate(t, s, 2, "no others", "-daemon", pid, "-config", file)
	wantValidate(t, s, 2, "not regkeep agent", "-daemon", strconv.Itoa(os.Getpid()))
	wantValidate(t, s, 2, "running regkeep agent", "-daemon", "0")
}
