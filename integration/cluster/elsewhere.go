package cluster

import (
	"encoding/json"
	"errors"
	"strings"
	"time"
)

// This file is for agents that something other than the harness runs, such as systemd in a container.

// InstallServers finds Consul, Vault and Nomad, and installs them if need be. A program
// calls it before it gives up the network.
func InstallServers() error {
	var errs []error
	for _, find := range []func() (tool, error){consulTool, vaultTool, nomadTool} {
		_, err := find()
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// HandOver stops the agent and revokes its token. It returns the JSON configuration with which
// another process can take its place, with no token and with the given data directory.
// [Agent.Config] has the rest. The methods that only send requests go on working.
func (a *Agent) HandOver(dataDir string) string {
	a.t.Helper()
	a.Stop()
	a.c.Revoke(a.Token)
	a.Token = Token{}
	var config JSON
	a.c.must(json.Unmarshal([]byte(a.c.ReadFile(a.c.Path(a.Node, "config", "base.json"))), &config))
	config["data_dir"], config["acl"] = dataDir, a.aclConfig()
	delete(config, "start_join")
	text, err := json.Marshal(config)
	a.c.must(err)
	return string(text)
}

// DescribeNomad returns the configuration of a Nomad that the caller will run, and a [Nomad]
// that can send it requests. That one cannot be started or stopped.
func (c *Cluster) DescribeNomad(opts NomadOptions, dataDir string) (n *Nomad, config string) {
	c.t.Helper()
	nomad, err := nomadTool()
	c.must(err)
	n = &Nomad{Options: opts, Version: nomad.version, c: c, name: c.unique("nomad"), host: c.ClaimHost()}
	n.Client = c.newClient("http://"+n.host+":14646", "X-Nomad-Token", "")
	return n, strings.Replace(n.config(), c.Path(n.name, "data"), dataDir, 1) + opts.Config
}

// WaitReady waits until the node can take jobs with Consul services.
func (n *Nomad) WaitReady() {
	n.t.Helper()
	Eventually(n.t, "Nomad's node is ready", func() error { return n.readySince(time.Unix(0, 0)) })
}
