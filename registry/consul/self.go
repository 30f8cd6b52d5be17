package consul

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"regkeep/tokens/secret"
)

// Self is what the agent says of itself.
type Self struct {
	Node, NodeID, Datacenter, Version, DataDir string
	Members                                    int // of its gossip pool
	Meta                                       map[string]string
	ScriptChecks                               bool // script checks may be registered over HTTP
	CentralConfig                              bool // proxies are merged with central service configuration
	PersistsTokens                             bool // a slot that is set through the API outlasts a reload and a restart
	DiscardsCheckOutput                        bool
	AutoEncrypt, AutoConfig                    bool
	Secondary                                  bool     // its datacenter gets its ACLs from another
	BlockedEndpoints                           []string // prefixes of the paths that it refuses
	XDS                                        XDSPorts
}

// Owner names the node for state that must not be used on another. The node ID is
// no part of it, since an agent that loses its data directory makes a new one.
func (s Self) Owner() string { return strings.ToLower(s.Node + "@" + s.Datacenter) }

func (s Self) atLeast(major, minor, patch int) bool {
	have := make([]int, 3)
	if _, err := fmt.Sscanf(s.Version, "%d.%d.%d", &have[0], &have[1], &have[2]); err != nil {
		return true // not a release, so probably a recent build
	}
	return slices.Compare(have, []int{major, minor, patch}) >= 0
}

// MarksSidecars reports whether the agent stores which sidecars are nested.
func (s Self) MarksSidecars() bool { return s.atLeast(1, 8, 5) }

// KeepsTombstones reports whether the agent retries a blocked deregistration
// under the dead token for ever.
func (s Self) KeepsTombstones() bool { return !s.atLeast(1, 15, 0) }

// HasMeshRules reports whether the agent knows the ACL rules mesh and peering. It is false for the zero Self.
func (s Self) HasMeshRules() bool { return s.Version != "" && s.atLeast(1, 13, 0) }

// Self asks the agent about itself. It needs agent:read. Whatever writes for a node asks this first, so a
// *WrongNodeError here keeps one node's tokens from another's entries.
func (c *Client) Self(ctx context.Context, token secret.Token) (Self, error) {
	const op = "ask the agent its name"
	answer, err := get[struct {
		Config struct{ NodeName, NodeID, Datacenter, Version string }
		Meta   map[string]string
		Stats  struct {
			Serf struct{ Members string } `json:"serf_lan"`
		}
		DebugConfig struct {
			xdsConfig
			DataDir, PrimaryDatacenter                           string
			HTTPBlockEndpoints                                   []string
			EnableRemoteScriptChecks, EnableCentralServiceConfig bool
			AutoEncryptTLS, DiscardCheckOutput                   bool
			AutoConfig                                           struct{ Enabled bool }
			ACLTokens                                            struct{ EnablePersistence bool }
			ACLEnableTokenPersistence                            bool // its name in old versions
		}
	}](ctx, c, token, op, "/v1/agent/self")
	if err == nil && answer.Config.NodeName == "" {
		err = explain(op, token, errNotConsul)
	}
	if wrong := CheckNode(c.node, cmp.Or(answer.Config.NodeName, nameInDenial(err))); wrong != nil {
		return Self{}, wrong
	}
	members, _ := strconv.Atoi(answer.Stats.Serf.Members) // it only paces repairs
	config, debug := answer.Config, answer.DebugConfig
	secondary := debug.PrimaryDatacenter != "" && debug.PrimaryDatacenter != config.Datacenter
	if err == nil {
		c.datacenter.note(secondary)
	}
	return Self{
		Node: config.NodeName, NodeID: config.NodeID, Datacenter: config.Datacenter, Version: config.Version, DataDir: debug.DataDir,
		Members: members, Meta: answer.Meta, ScriptChecks: debug.EnableRemoteScriptChecks, CentralConfig: debug.EnableCentralServiceConfig,
		PersistsTokens: debug.ACLTokens.EnablePersistence || debug.ACLEnableTokenPersistence, AutoEncrypt: debug.AutoEncryptTLS, AutoConfig: debug.AutoConfig.Enabled,
		DiscardsCheckOutput: debug.DiscardCheckOutput, Secondary: secondary, BlockedEndpoints: debug.HTTPBlockEndpoints,
		XDS: debug.ports(Self{Version: config.Version}),
	}, err
}
