package integration

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// The agent's limit is lowered from 200, so that the test need not wait for several rounds of retries.
func TestStalledServersLeaveTheAgentsConnectionsToOthers(t *testing.T) {
	t.Parallel()
	const names = 50
	// Once gossip had found the server failed, the agent would answer at once.
	const config = `limits { http_max_conns_per_client = 40 }
gossip_lan { probe_interval = "1h" }`
	n := startNode(t, cluster.Options{Config: map[string]string{"client-1": config}}, cluster.RegistrationPolicy)
	policy := n.CreatePolicy(n.policy)
	mintAll := func() (tokens []cluster.Token) {
		for range names {
			var token cluster.Token
			n.Server().Must(http.MethodPut, "/v1/acl/token", object{"Policies": []object{{"Name": policy}}}, &token)
			n.Secret("a named token", token.Secret)
			tokens = append(tokens, token)
		}
		return tokens
	}
	supply := func(tokens []cluster.Token) {
		for i, token := range tokens {
			if err := os.WriteFile(n.Path(fmt.Sprint("token-", i)), []byte(token.Secret), 0o600); err != nil {
				t.Fatal(err)
			}
		}
	}
	var blocks strings.Builder
	for i := range names {
		fmt.Fprintf(&blocks, "token \"team%d\" { token_file = %q }\n", i, n.Path(fmt.Sprint("token-", i)))
	}
	supply(mintAll())
	d := n.Agent.NewDaemon(n.flags("-config", n.WriteFile("regkeep.hcl", blocks.String()))...)
	d.ConsulAddr = n.Agent.URL
	d.Start()
	d.WaitReady()
	next := mintAll()

	n.Server().Signal(syscall.SIGSTOP)
	defer n.Server().Signal(syscall.SIGCONT)
	supply(next)
	othersAreServed := func() error {
		// The agent answers this without the servers.
		resp, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}).Get(n.Agent.URL + "/")
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		if resp.StatusCode == http.StatusTooManyRequests {
			return errors.New(resp.Status)
		}
		return nil
	}
	cluster.Holds(t, 2*time.Second, "the agent serves others", othersAreServed)
	for reloads := range 6 {
		d.Signal(syscall.SIGHUP)
		cluster.Eventually(t, "regkeep has reloaded", func() error {
			if strings.Count(d.Stderr(), "settings reloaded") <= reloads {
				return errors.New("it has not")
			}
			return nil
		})
		cluster.Holds(t, 500*time.Millisecond, "the agent serves others after a reload", othersAreServed)
	}
	n.Server().Signal(syscall.SIGCONT)

	d.WaitStatus("every name has its new token", func(s cluster.Status) bool {
		for i, token := range next {
			if s.Current(fmt.Sprint("team", i)).Fingerprint != token.Fingerprint() {
				return false
			}
		}
		return true
	})
}
