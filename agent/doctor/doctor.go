// Package doctor checks a node's set-up, and finds the entries that need help.
//
// It needs no daemon and changes no entry: its client refuses to. Entries are
// examined by the daemon's own full sync, in a dry run with a log in memory. It
// takes one token for each role that has them from Vault or a Consul login, and
// ends it again, since nothing else shows that those work.
//
// A finding is OK only for what was tried. A check that could not be made is Unknown.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/go-hclog"

	"regkeep/agent/config"
	"regkeep/agent/connect"
	"regkeep/reconcile/orphan"
	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/registry/nomad"
	"regkeep/tokens"
	"regkeep/tokens/secret"
)

// Level is how bad a finding is.
type Level string

// The levels.
const (
	OK      Level = "ok"
	Warning Level = "warning" // nothing is wrong yet
	Problem Level = "problem"
	Failed  Level = "failed"  // a server gave no usable answer, so checks are missing
	Unknown Level = "unknown" // the check could not be made; the message says why
)

// Finding is the outcome of one check.
type Finding struct {
	Level   Level  `json:"level"`
	Check   string `json:"check"` // a stable code
	Message string `json:"message"`
	Remedy  string `json:"remedy,omitempty"`
	Role    string `json:"role,omitempty"` // the name of the token that it is about, if it is about one
}

// Report is what `regkeep doctor -json` prints.
type Report struct {
	Node     string               `json:"node"`
	Findings []Finding            `json:"findings"`
	Entries  []report.EntryStatus `json:"entries"`
	Orphans  []*orphan.Orphan     `json:"orphans"`
}

// Count returns the number of findings at a level.
func (r *Report) Count(level Level) (n int) {
	for _, f := range r.Findings {
		if f.Level == level {
			n++
		}
	}
	return n
}

// The codes of checks that several files report on.
const (
	notChecked       = "not-checked"
	replicationCheck = "acl-replication"
)

const reachServers = "check that the agent reaches the Consul servers, and that they have a leader"

// checker is one run.
type checker struct {
	Report
	settings *config.Settings
	logger   hclog.Logger
	consul   *consul.Client
	nomad    *nomad.Client

	tokens   map[string]*secret.Token // by name; nil if there is no valid one
	releases []func()
	// sharesLogin is set if the daemon's Vault login stood in for the secret ID.
	sharesLogin bool
	// entriesListed is set if Entries has all of the node's entries.
	entriesListed bool

	self    consul.Self
	dataDir datadir.Dir // with an empty Path if it cannot be used
	files   registry.Set
}

// Run makes every check that it can. An error is one in the settings.
func Run(ctx context.Context, settings *config.Settings, logger hclog.Logger) (*Report, error) {
	e := &checker{settings: settings, logger: logger, tokens: map[string]*secret.Token{}}
	e.Entries, e.Orphans = []report.EntryStatus{}, []*orphan.Orphan{}
	var err error
	var network connect.Network
	e.consul, err = network.Consul(settings.Consul, true)
	if err != nil {
		return nil, err
	}
	e.nomad, err = network.Nomad(settings.Nomad)
	if err != nil {
		return nil, err
	}
	settings.LogWarnings(logger)
	sources, err := network.OneShotIssuers(settings, logger)
	if err != nil {
		return nil, err
	}
	e.checkGateway(ctx)
	e.checkColdStart()
	if _, err := e.consul.NotPassing(ctx, secret.Token{}); err != nil && !errors.Is(err, secret.ErrDead) {
		e.agentFailed(err)
		e.checkNodeName(ctx)
		e.rehearseColdStart(ctx, sources)
		e.checkDaemon(e.askDaemon(ctx))
	} else {
		e.checkNode(ctx, sources)
		e.checkXDSPort(ctx)
	}
	for _, release := range slices.Backward(e.releases) {
		release()
	}
	e.judgeColdStart()
	return &e.Report, nil
}

// checkNode makes the checks that need the agent.
func (e *checker) checkNode(ctx context.Context, sources tokens.Issuers) {
	replicationErr := e.checkReplication(ctx)
	e.obtainTokens(ctx, sources)
	if !e.checkNodeName(ctx) || !e.identify(ctx) {
		e.add(Unknown, notChecked, "the entries, the tokens' rights and Nomad were not checked, "+
			"since no token could read the agent as this node", "mend what the other findings name")
		e.checkDaemon(e.askDaemon(ctx))
		return
	}
	if replicationErr != nil && e.self.Secondary {
		e.add(Unknown, replicationCheck, replicationErr.Error(), "")
	}
	if err := e.self.CheckEndpoints(e.settings.EndpointUses()...); err != nil {
		e.add(Problem, "consul-agent", err.Error(), "")
	}
	e.checkDataDir()
	e.checkEntries(ctx)
	e.checkRights(ctx)
	e.checkServiceTokens(ctx, sources.Vault)
	e.checkWorkloads(ctx)
	e.checkSlots(ctx)
	e.checkAgentToken(ctx)
	e.checkNomad(ctx)
}

// checkReplication comes before the tokens, since it explains why a secondary datacenter does not know them.
func (e *checker) checkReplication(ctx context.Context) error {
	r, err := e.consul.Replication(ctx)
	switch {
	case r.Trouble != "":
		e.add(Problem, "consul-servers", r.Trouble, "")
	case r.Source != "":
		e.add(OK, replicationCheck, fmt.Sprintf("the servers last replicated ACLs from %s at %s, and report no error since",
			r.Source, r.LastSuccess.UTC().Format(time.RFC3339)), "")
	}
	return err
}

// has reports whether a check has a finding.
func (e *checker) has(check string) bool {
	return slices.ContainsFunc(e.Findings, func(f Finding) bool { return f.Check == check })
}

func (e *checker) add(level Level, check, message, remedy string) {
	e.addFor("", level, check, message, remedy)
}

func (e *checker) addFor(role string, level Level, check, message, remedy string) {
	e.Findings = append(e.Findings, Finding{level, check, message, remedy, role})
}

// cleanup returns the token that serves as the cleanup token, or nil.
func (e *checker) cleanup() *secret.Token { return e.tokens[e.settings.CleanupToken()] }

// agentFailed says to start the agent only if nothing listens at its address.
func (e *checker) agentFailed(err error) {
	switch {
	case errors.Is(err, consul.ErrTooMany), secret.IsExplained(err):
		e.add(Failed, "consul-agent", report.AgentDown(err).Message, "")
	case consul.NotListening(err):
		e.add(Failed, "consul-agent", err.Error(), "start the Consul agent, or give its address with -consul-addr. "+
			`If it runs but does not listen yet, see "Consul will not start" in the runbook`)
	default:
		e.add(Failed, "consul-agent", err.Error(), "check -consul-addr and the TLS settings, and see the Consul agent's log")
	}
}

// serversFailed reports a question to the servers that got no usable answer.
func (e *checker) serversFailed(err error) {
	switch {
	case errors.Is(err, consul.ErrBlocked):
		e.add(Failed, "consul-agent", err.Error(), "")
	case secret.IsExplained(err):
		e.add(Failed, "consul-servers", err.Error(), "")
	default:
		e.add(Failed, "consul-servers", err.Error(), reachServers)
	}
}

// identify asks the agent its name, under whichever token may.
func (e *checker) identify(ctx context.Context) bool {
	var err error
	for _, token := range []*secret.Token{e.cleanup(), e.tokens[registry.RegistrationRole]} {
		if token == nil {
			continue
		}
		e.self, err = e.consul.Self(ctx, *token)
		if err == nil {
			e.Node = e.self.Node
			e.add(OK, "consul-agent", fmt.Sprintf("Consul %s answers as node %s in %s", e.self.Version, e.self.Node, e.self.Datacenter), "")
			return true
		}
	}
	switch {
	case errors.Is(err, consul.ErrDenied):
		e.add(Problem, "permission", "no token may ask the agent its name, so nothing else can be checked",
			`give a token, by CONSUL_HTTP_TOKEN or -token-file, that has agent "NODE" { policy = "read" } or agent_prefix "" { policy = "read" }`)
	case err != nil:
		e.agentFailed(err)
	}
	return false
}

// checkDataDir tries the directory that the agent names if none was given.
func (e *checker) checkDataDir() {
	var contents datadir.Contents
	dir, err := e.settings.DataDir().Find(e.self.NodeID, e.self.DataDir, func(dir datadir.Dir) (err error) {
		contents, err = dir.Read()
		return err
	})
	switch {
	case errors.Is(err, datadir.ErrNone):
		e.add(Unknown, "data-dir", "the agent has no data directory, so the entries' tokens were not checked, "+
			"and nothing can be adopted or moved", "run Consul without -dev")
	case err != nil && e.settings.ConsulDataDir != "":
		e.add(Problem, "data-dir", err.Error(), fmt.Sprintf("give -consul-data-dir %s, and run as the Consul agent's user", e.self.DataDir))
	case err != nil:
		e.add(Unknown, "data-dir", "the entries' tokens were not checked: "+err.Error(), "run as the Consul agent's user, on its machine")
	default:
		e.dataDir, e.files = dir, contents.Entries
		e.add(OK, "data-dir", dir.Path+" is this agent's data directory", "")
	}
}

func (e *checker) checkNomad(ctx context.Context) {
	if e.nomad == nil {
		return // checkNomadUnasked has said what that leaves out
	}
	rules, err := e.nomad.Lacks(ctx)
	for _, rule := range rules {
		e.add(Problem, "permission", "the Nomad token lacks "+rule, "add the rule; regkeep init policy-nomad prints the policy")
	}
	var nodes []nomad.Node // the Nomad clients on this Consul agent
	if err == nil && len(rules) == 0 {
		nodes, err = e.nomad.Nodes(ctx, e.self.Node, e.self.Datacenter)
	}
	if err != nil {
		e.add(Failed, "nomad", err.Error(), "check -nomad-addr, and that Nomad is up")
		return
	}
	if len(rules) == 0 && len(nodes) == 0 {
		e.add(Problem, "nomad", "no Nomad client names this Consul node as its own",
			"check that -nomad-addr is the cluster and region that runs this node")
	}
	for _, node := range nodes {
		if node.Status == nomad.Ready {
			e.add(OK, "nomad", fmt.Sprintf("Nomad %s lists this node's client %s (%.8s) as ready",
				e.nomad.Version(ctx, node.ID), node.Name, node.ID), "")
			continue
		}
		e.add(Warning, "nomad", fmt.Sprintf("Nomad lists this node's client %s (%.8s) as %s, "+
			"so it does not know whether that client's allocations are serving", node.Name, node.ID, node.Status),
			"start that client; if it is gone for good, regkeep cleanup -include-lost lists what it left")
	}
}
