package cluster

import (
	"encoding/json"
	"net/http"
	"strings"
)

// HideDataDir has the daemon start as one that cannot see the agent's files, as in another
// container: it is given no data directory, and the one that the agent names does not exist.
func (d *Daemon) HideDataDir() {
	d.agent.t.Helper()
	var self json.RawMessage
	d.agent.Get("/v1/agent/self", &self)
	d.Consul.Answer("/v1/agent/self", http.StatusOK, strings.ReplaceAll(string(self), d.agent.DataDir, d.agent.c.Path("not-mounted")))
	d.Flags = append(d.Flags, "-consul-data-dir=")
}
