package cluster

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
)

// Agent is a Consul server or client agent. Its [Client] has the management token.
type Agent struct {
	Client
	Node    string
	Host    string
	DataDir string
	// Token is the agent's own token. A change takes effect at the next Start.
	Token Token
	// Config is extra HCL. A change takes effect at the next Start or Reload.
	Config string

	c       *Cluster
	consul  tool
	rpcHost string // where it listens for RPC and dials from; Host, unless a relay stands there
	nodeID  string
	startID string
	process *Process
}

func (c *Cluster) newAgent(node string, opts Options) *Agent {
	c.t.Helper()
	host := c.ClaimHost()
	c.showOnFailure(node + ".log")
	find := consulTool
	if slices.Contains(opts.Pinned, node) {
		find = pinnedConsul
	}
	consul, err := find()
	c.must(err)
	return &Agent{
		Client:  c.newClient("http://"+host+":18500", "X-Consul-Token", c.Root),
		Node:    node,
		Host:    host,
		DataDir: c.Path(node, "data"),
		Config:  opts.Config[node],
		c:       c,
		consul:  consul,
		rpcHost: host,
		nodeID:  UUID(),
	}
}

// ConfigDir is the agent's -config-dir. The harness writes base.json and extra.hcl in it.
func (a *Agent) ConfigDir() string { return a.c.Path(a.Node, "config") }

// Launch starts a stopped agent without waiting for it.
func (a *Agent) Launch() {
	a.t.Helper()
	a.startID = UUID()
	a.writeConfig()
	a.process = a.c.spawnLogged(a.c.serverCommand(a.consul.path, "agent", "-config-dir", a.ConfigDir()), a.Node+".log")
}

// Start starts a stopped agent and waits until its API answers.
func (a *Agent) Start() {
	a.t.Helper()
	var logged int
	spawn := func() {
		logged = len(a.Log())
		a.Launch()
	}
	spawn()
	Eventually(a.t, a.Node+" answers", func() error {
		if !a.process.Running() {
			// Consul 1.7.3 starts this goroutine before it has set the field that it
			// reads, and on a busy machine now and then loses that race.
			if log := a.Log()[logged:]; !strings.Contains(log, "nil pointer") || !strings.Contains(log, "(*Client).monitorACLMode") {
				a.t.Fatalf("%s ended at its start: %s", a.Node, a.process.cmd.ProcessState)
			}
			spawn()
		}
		// Any status will do: without servers the agent cannot resolve a token.
		err := a.As("").Do(http.MethodGet, "/", nil, nil)
		if _, answered := errors.AsType[*StatusError](err); answered {
			return nil
		}
		return err
	})
}

// Stop kills the agent. It does not leave the cluster, so its rows stay in the catalog.
func (a *Agent) Stop() { a.process.Kill() }

// Fail stops the agent, and waits until the catalog and every running agent
// have it as failed. They learn it by gossip, each at its own time.
func (a *Agent) Fail() {
	a.t.Helper()
	a.Stop()
	a.WaitCheck("serfHealth", "critical")
	type member struct {
		Name   string
		Status int
	}
	const failed = 4
	for _, other := range slices.Concat(a.c.Servers, a.c.Clients) {
		if !other.Running() {
			continue
		}
		other.process.eventually(other.Node+" has "+a.Node+" as failed", func() error {
			var members []member
			if err := other.Do(http.MethodGet, "/v1/agent/members", nil, &members); err != nil {
				return err
			}
			if !slices.Contains(members, member{a.Node, failed}) {
				return fmt.Errorf("its members are %v", members)
			}
			return nil
		})
	}
}

// Signal sends the agent a signal.
func (a *Agent) Signal(sig os.Signal) { a.process.Signal(sig) }

// Upgrade has an agent of [Options.Pinned] run the cluster's Consul from its next start.
func (a *Agent) Upgrade() { a.consul = a.c.Servers[0].consul }

// Running reports whether the agent's process is there.
func (a *Agent) Running() bool { return a.process != nil && a.process.Running() }

// Reload does what `consul reload` does, and returns when that is done.
func (a *Agent) Reload() {
	a.t.Helper()
	a.writeConfig()
	a.Put("/v1/agent/reload", nil)
}

// Wipe stops the agent and deletes its data directory. It keeps its node ID.
func (a *Agent) Wipe() {
	a.t.Helper()
	a.Stop()
	a.c.must(os.RemoveAll(a.DataDir))
}

// Log returns all that the agent has printed, over all its starts.
func (a *Agent) Log() string { return a.c.ReadFile(a.c.Path(a.Node + ".log")) }

// WaitSynced waits until the agent has finished a full sync since its start,
// and the catalog has it as alive. Before that, it sends no changes.
func (a *Agent) WaitSynced() {
	a.t.Helper()
	a.process.eventually(a.Node+" is in the catalog", func() error {
		var catalog struct {
			Node struct{ Meta map[string]string }
		}
		if err := a.Do(http.MethodGet, "/v1/catalog/node/"+a.Node, nil, &catalog); err != nil {
			return err
		}
		if catalog.Node.Meta[startKey] != a.startID {
			return errors.New("the agent has not synced its node")
		}
		return errors.Join(a.CheckIs("serfHealth", "passing"), a.leftLegacyACLs())
	})
}

// leftLegacyACLs is for Consul 1.7, whose agents begin in a legacy mode with a token cache
// of its own. A token that was cached then is not cached a moment later.
func (a *Agent) leftLegacyACLs() error {
	var self struct {
		Stats struct{ Consul struct{ ACL string } }
	}
	err := a.Do(http.MethodGet, "/v1/agent/self", nil, &self)
	if err == nil && self.Stats.Consul.ACL == "legacy" {
		return errors.New("its ACLs are still in the legacy mode")
	}
	return err
}

// startKey is a node meta key whose value differs at each start.
const startKey = "harness-start"

func (a *Agent) writeConfig() {
	a.t.Helper()
	ports := JSON{"http": 18500, "serf_lan": 18301, "server": 18300, "serf_wan": -1, "dns": -1, "grpc": -1}
	if a.consul.version.AtLeast("1.14") {
		ports["grpc_tls"] = -1
	}
	config := JSON{
		"node_name":            a.Node,
		"node_id":              a.nodeID,
		"node_meta":            JSON{startKey: a.startID},
		"data_dir":             a.DataDir,
		"bind_addr":            a.Host,
		"client_addr":          a.Host,
		"ports":                ports,
		"disable_update_check": true,
		"disable_coordinates":  true,
		"connect":              JSON{"enabled": true},
		"performance":          JSON{"raft_multiplier": 1},
	}
	if slices.Contains(a.c.Servers, a) {
		config["server"], config["bootstrap_expect"] = true, len(a.c.Servers)
	}
	if a.rpcHost != a.Host {
		config["bind_addr"], config["serf_lan"], config["advertise_addr"] = a.rpcHost, a.Host, a.Host
	}
	if a.c.Root != "" {
		config["primary_datacenter"], config["acl"] = "dc1", a.aclConfig()
	}
	var all, running []string
	for _, server := range a.c.Servers {
		if server == a {
			continue
		}
		all = append(all, server.Host)
		if server.Running() {
			running = append(running, server.Host)
		}
	}
	// An agent that joins before its first sync is spared a retry seconds later.
	config["start_join"], config["retry_join"], config["retry_interval"] = running, all, "500ms"

	text, err := json.Marshal(config)
	a.c.must(err)
	a.c.WriteFile(a.c.Path(a.Node, "config", "base.json"), string(text))
	a.c.WriteFile(a.c.Path(a.Node, "config", "extra.hcl"), a.Config)
}

func (a *Agent) aclConfig() JSON {
	tokens := JSON{}
	if a.Token.Secret != "" {
		tokens["agent"] = a.Token.Secret
	}
	if slices.Contains(a.c.Servers, a) {
		key := "master"
		if a.consul.version.AtLeast("1.11") {
			key = "initial_management"
		}
		tokens[key] = a.c.Root
	}
	return JSON{"enabled": true, "default_policy": "deny", "tokens": tokens}
}
