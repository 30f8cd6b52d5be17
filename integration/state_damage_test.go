package integration

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

func TestStateThatIsDamagedUnderTheDaemonIsWrittenAnew(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{})
	vault := c.StartVault()
	vault.AddRole("web", cluster.RegistrationPolicy(c.Agent.Node), time.Hour, time.Hour)
	sink := c.Path("sink")
	d := c.Agent.StartDaemon("-vault-addr", vault.URL, "-vault-creds", "consul/creds/web", "-token-sink", sink,
		"-vault-token-file", c.WriteFile("login", vault.NewToken(time.Hour, "web")))
	c.Agent.RegisterPassing(c.ReadToken(sink), "web-1")
	in := func(name string) string { return filepath.Join(d.StateDir, name) }
	waitRecorded := func(token cluster.Token) {
		cluster.Eventually(t, "the state directory is whole", func() error {
			if !strings.Contains(c.ReadFile(in("leases.json")), token.Secret) {
				return errors.New("the lease is missing")
			}
			if log := c.ReadFile(in("intent.db")); !strings.Contains(log, token.Fingerprint()) || !containsID(log, "web-1") {
				return errors.New("the token or the entry is missing in the log")
			}
			_, lockErr := os.Stat(in("lock"))
			_, socketErr := os.Stat(in("control.sock"))
			return errors.Join(lockErr, socketErr)
		})
	}

	for _, damage := range []struct {
		name string
		do   func() error
	}{
		{"the log is emptied", func() error { return os.Truncate(in("intent.db"), 0) }},
		{"the leases are overwritten", func() error { return os.WriteFile(in("leases.json"), []byte("{"), 0o600) }},
		{"the directory is taken away", func() error { return os.Rename(d.StateDir, d.StateDir+".old") }},
	} {
		t.Log(damage.name)
		token := c.ReadToken(sink)
		waitRecorded(token)
		if err := damage.do(); err != nil {
			t.Fatal(err)
		}
		waitRecorded(token)
		d.WaitProblem("state")

		d.Kill()
		d.Start()
		if current := d.WaitHealthy().Current("registration"); current.Fingerprint != token.Fingerprint() {
			t.Errorf("after a kill the token is %s, and was %s", current.Fingerprint, token.Fingerprint())
		}
		d.Rotate()
		c.Agent.WaitAllOn(c.ReadToken(sink))
	}

	t.Log("a write to a log that was just cut short goes on, and so does a stop")
	if err := os.Truncate(in("intent.db"), 8192); err != nil {
		t.Fatal(err)
	}
	d.Rotate()
	d.Stop()
	if aside := fmt.Sprint(d.Events("set-aside")); !strings.Contains(aside, "intent.db.damaged-") {
		t.Errorf("the history has %s", aside)
	}
}
