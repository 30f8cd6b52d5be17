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

func TestValidateNeedsNoServerAndNoSecret(t *testing.T) {
	t.Parallel()
	s := cluster.NewSandbox(t)
	good := strings.NewReplacer("ABSENT", s.Path("absent"), "HOST", s.ClaimHost()).Replace(`
state_dir        = "ABSENT/state"
consul_addr      = "https://HOST:18501"
consul_data_dir  = "ABSENT/consul"
consul_ca_file   = "ABSENT/ca.pem"
consul_cert_file = "ABSENT/cert.pem"
consul_key_file  = "ABSENT/key.pem"
vault_addr       = "https://HOST:18200"
vault_creds      = "consul/creds/web"
token_sink       = "ABSENT/sink"
token_sink_group = "absent-group"
gateway          = "HOST:18502"
gateway_key_file = "ABSENT/gateway-key"
`)

	wantValidate(t, s, 0, "valid", "-config", s.WriteFile("good.hcl", good))
	if _, err := os.Stat(s.Path("absent")); err == nil {
		t.Error("validate has written something")
	}
	for mention, line := range map[string]string{
		"overlpa": `overlpa = "1m"`, "soon": `overlap = "soon"`,
		"no source": `token "a" {}`, "loud": `log_level = "loud"`,
	} {
		wantValidate(t, s, 2, mention, "-config", s.WriteFile("bad.hcl", good+line))
	}
	wantValidate(t, s, 2, "missing.hcl", "-config", s.Path("missing.hcl"))
	wantValidate(t, s, 2, "-config")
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
