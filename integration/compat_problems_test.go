package integration

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"

	"regkeep/integration/cluster"
)

// problemCause starts a daemon and gives it a reason to report one problem.
type problemCause struct {
	code  string
	start func(n *node) *cluster.Daemon
}

// launchWith starts a daemon that may never be ready.
func launchWith(n *node, flags ...string) *cluster.Daemon {
	d := n.Agent.NewDaemon(n.flags(flags...)...)
	d.Start()
	return d
}

// launchFailing starts a daemon whose requests under the paths get a 500.
func launchFailing(n *node, paths ...string) *cluster.Daemon {
	d := n.Agent.NewDaemon(n.flags("-grace", "10ms")...)
	for _, path := range paths {
		d.Consul.Answer(path, http.StatusInternalServerError, "No cluster leader")
	}
	d.Start()
	return d
}

// The causes share a node, in this order.
func problemCauses() []problemCause {
	return []problemCause{
		{"consul-agent", func(n *node) *cluster.Daemon {
			d := n.startDaemon()
			d.Consul.Cut()
			return d
		}},
		{"consul-servers", func(n *node) *cluster.Daemon { return launchFailing(n, "/v1/catalog/", "/v1/health/") }},
		{"token-unverified", func(n *node) *cluster.Daemon { return launchFailing(n, "/v1/acl/") }},
		{"token-file", func(n *node) *cluster.Daemon { return launchWith(n, "-token-file", n.Path("absent")) }},
		{"token-invalid", func(n *node) *cluster.Daemon {
			return launchWith(n, "-token-file", n.WriteFile("unknown", cluster.UUID()))
		}},
		{"token-dead", func(n *node) *cluster.Daemon {
			token := n.Mint(n.policy)
			d := n.startDaemon("-token-file", n.WriteFile("short-lived", token.Secret))
			n.Agent.RegisterPassing(token, "short-lived")
			n.Revoke(token)
			n.Agent.SetCheck(cluster.CheckID("short-lived"), "critical")
			return d
		}},
		{"permission", func(n *node) *cluster.Daemon {
			weak := n.WriteFile("weak", n.Mint(`service_prefix "" { policy = "write" }`).Secret)
			return launchWith(n, "-token-file", weak, "-cleanup-token-file", weak)
		}},
		{"vault", func(n *node) *cluster.Daemon {
			d := n.Agent.NewDaemon("-vault-creds", "consul/creds/web", "-vault-addr", "http://"+n.ClaimHost()+":1",
				"-vault-token-file", n.WriteFile("vault-token", cluster.UUID()))
			d.Start()
			return d
		}},
		{"nomad", func(n *node) *cluster.Daemon {
			n.Agent.RegisterPassing(n.token, workloadID("web"))
			return launchWith(n, "-nomad-addr", "http://"+n.ClaimHost()+":1")
		}},
		{"token-sink", func(n *node) *cluster.Daemon { return launchWith(n, "-token-sink", n.Path("absent", "sink")) }},
		{"on-rotate", func(n *node) *cluster.Daemon {
			return launchWith(n, "-token-sink", n.Path("sink"), "-on-rotate", "false")
		}},
		{"services-dir", func(n *node) *cluster.Daemon {
			return launchWith(n, "-services-dir", filepath.Dir(n.WriteFile("services/broken.hcl", "service {")))
		}},
		{"config", func(n *node) *cluster.Daemon {
			d := n.startDaemon("-config", n.WriteFile("regkeep.hcl", "gc = false"))
			n.WriteFile("regkeep.hcl", "gc = ")
			d.Signal(syscall.SIGHUP)
			return d
		}},
		{"gateway-key", func(n *node) *cluster.Daemon {
			d := n.startDaemon("-gateway", n.ClaimHost()+":18502", "-gateway-key-file", n.WriteFile("key", cluster.UUID()))
			n.WriteFile("key", "")
			return d
		}},
		{"state", func(n *node) *cluster.Daemon {
			d := n.startDaemon()
			leases := filepath.Join(d.StateDir, "leases.json")
			cluster.Eventually(n.t, "a directory is in the place of the leases file", func() error {
				_ = os.Remove(leases) // The daemon may write it again before the next line.
				return os.Mkdir(leases, 0o700)
			})
			n.replaceToken()
			return d
		}},
		{"token-shared", func(n *node) *cluster.Daemon {
			return launchWith(n, "-config",
				n.WriteFile("shared.hcl",
					fmt.Sprintf(`token "team" { token_file = %q }`, n.WriteFile("copy", n.token.Secret))))
		}},
		{"consul-login", func(n *node) *cluster.Daemon {
			d := n.Agent.NewDaemon("-consul-login-method", "machines", "-consul-bearer-token-file", n.Path("absent"))
			d.Start()
			return d
		}},
		{"race", causeLostRace},
		{"max-deletes", func(n *node) *cluster.Daemon {
			// With no right to see services, Nomad leaves those of absent allocations alone.
			nomad := n.StartNomad(cluster.NomadOptions{ConsulToken: n.Mint(cluster.BlindCleanupPolicy(n.Agent.Node)).Secret})
			n.Agent.RegisterPassing(n.token, workloadID("a"), workloadID("b"))
			return launchWith(n, "-nomad-addr", nomad.URL, "-max-deletes", "1", "-grace", "10ms")
		}},
		{"orphan", func(n *node) *cluster.Daemon {
			n.plantOrphan("orphan")
			return launchFailing(n, "/v1/catalog/deregister")
		}},
		{"restore", func(n *node) *cluster.Daemon {
			n.Agent.Register(n.token, object{"Name": "unchecked"})
			d := n.startDaemon()
			d.WaitStatus("the service is known", func(s cluster.Status) bool { return s.Entry("unchecked").ID != "" })
			d.Stop()
			n.Agent.Wipe()
			n.Agent.Start()
			d.Start()
			return d
		}},
		{"data-dir", func(n *node) *cluster.Daemon {
			n.WriteFile(filepath.Join(n.Agent.DataDir, "services", "junk"), "{")
			return launchWith(n)
		}},
	}
}

// causeLostRace has an owner write just before a move, and refuses the repair.
func causeLostRace(n *node) *cluster.Daemon {
	const register = "/v1/agent/service/register"
	owner := n.token
	n.Agent.Register(owner, object{"Name": "raced", "Port": 1})
	d := n.startDaemon("-exclude", "_nomad-*")
	d.WaitStatus("the service is known", func(s cluster.Status) bool { return s.Entry("raced").InScope })
	var once sync.Once
	d.Consul.Before(register, func(cluster.Request) {
		once.Do(func() {
			if err := n.Agent.As(owner.Secret).Do(http.MethodPut, register, object{"Name": "raced", "Port": 2}, nil); err != nil {
				n.t.Error(err)
			}
			d.Consul.Answer(register, http.StatusForbidden, "Permission denied")
		})
	})
	n.replaceToken()
	return d
}

func TestCompatibleProblemCodes(t *testing.T) {
	t.Parallel()
	n, seen := newOrphanNode(t, 1), observed{}
	for _, cause := range problemCauses() {
		d := cause.start(n)
		d.WaitProblem(cause.code)
		d.Kill()
		seen.add("%s", cause.code)
	}
	seen.coversRecord(t, "problems.txt")
}
