// Package doctor checks a node's set-up, and finds the entries that need help.
//
// It needs no daemon and changes no entry: its client refuses to. Entries are
// examined by the daemon's own full sync, in a dry run with a log in memory. It
// takes one token for each role that has them from Vault or a Consul login, and
// ends it again, since nothing else shows that those work.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/hashicorp/go-hclog"

	"regkeep/agent"
	"regkeep/agent/config"
	"regkeep/reconcile"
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
	Failed  Level = "failed" // a server gave no usable answer, so checks are missing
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
	Node     string                  `json:"node"`
	Findings []Finding               `json:"findings"`
	Entries  []reconcile.EntryStatus `json:"entries"`
	Orphans  []*reconcile.Orphan     `json:"orphans"`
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
	self     consul.Self
	dataDir  datadir.Dir // with an empty Path if it cannot be used
	files    registry.Set
}

// Run makes every check that it can. An error is one in the settings.
func Run(ctx context.Context, settings *config.Settings, logger hclog.Logger) (*Report, error) {
	e := &checker{settings: settings, logger: logger}
	e.Entries, e.Orphans = []reconcile.EntryStatus{}, []*reconcile.Orphan{}
	var err error
	e.consul, e.nomad, err = agent.Clients(settings, true)
	if err != nil {
		return nil, err
	}
	sources, err := settings.TokenSources(nil, logger)
	if err != nil {
		return nil, err
	}
	e.checkGateway(ctx)
	e.checkColdStart()
	if _, err := e.consul.NotPassing(ctx, secret.Token{}); err != nil && !errors.Is(err, tokens.ErrDead) {
		e.agentFailed(err, "start the Consul agent, or give its address with -consul-addr")
		return &e.Report, nil
	}
	e.obtainTokens(ctx, sources)
	if e.identify(ctx) {
		e.checkDataDir()
		e.checkEntries(ctx)
		e.checkRights(ctx)
		e.checkServiceTokens(ctx, sources.Vault)
		e.checkWorkloads(ctx)
		e.checkSlots()
		e.checkAgentToken(ctx)
		e.checkNomad(ctx)
	}
	for _, release := range slices.Backward(e.releases) {
		release()
	}
	return &e.Report, nil
}

func (e *checker) add(level Level, check, message, remedy string) {
	e.addFor("", level, check, message, remedy)
}

func (e *checker) addFor(role string, level Level, check, message, remedy string) {
	e.Findings = append(e.Findings, Finding{level, check, message, remedy, role})
}

// cleanup returns the token that serves as the cleanup token, or nil.
func (e *checker) cleanup() *secret.Token { return e.tokens[e.settings.CleanupToken()] }

// agentFailed gives the remedy, unless the agent is up and only past a limit.
func (e *checker) agentFailed(err error, remedy string) {
	if errors.Is(err, consul.ErrTooMany) {
		e.add(Failed, "consul-agent", reconcile.AgentDown(err).Message, "")
		return
	}
	e.add(Failed, "consul-agent", err.Error(), remedy)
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
		e.agentFailed(err, "check -consul-addr")
	}
	return false
}

// checkDataDir tries the directory that the agent names if none was given.
func (e *checker) checkDataDir() {
	dir := agent.DataDir(e.settings)
	given := dir.Path != ""
	if !given {
		dir.Path = e.self.DataDir
	}
	if dir.Path == "" {
		e.add(Warning, "data-dir", "the agent has no data directory, so nothing can be adopted or moved", "run Consul without -dev")
		return
	}
	var contents datadir.Contents
	err := dir.BelongsTo(e.self.NodeID, e.self.DataDir)
	if err == nil {
		contents, err = dir.Read()
	}
	switch {
	case err != nil && given:
		e.add(Problem, "data-dir", err.Error(), fmt.Sprintf("give -consul-data-dir %s, and run as the Consul agent's user", e.self.DataDir))
	case err != nil:
		e.add(Warning, "data-dir", "the entries' tokens were not checked: "+err.Error(), "run as the Consul agent's user, on its machine")
	default:
		e.dataDir, e.files = dir, contents.Entries
		e.add(OK, "data-dir", dir.Path+" is this agent's data directory", "")
	}
}

func (e *checker) checkNomad(ctx context.Context) {
	if e.nomad == nil {
		if slices.ContainsFunc(e.Entries, func(s reconcile.EntryStatus) bool { return nomad.AllocationOf(s.ID) != "" }) {
			e.add(Warning, "nomad", "this node has Nomad's services, but Nomad is not asked about them", "set -nomad-addr or NOMAD_ADDR to find those of dead allocations")
		}
		return
	}
	rules, err := e.nomad.Lacks(ctx)
	for _, rule := range rules {
		e.add(Problem, "permission", "the Nomad token lacks "+rule, "add the rule; regkeep init policy-nomad prints the policy")
	}
	var nodes []nomad.Node
	if err == nil && len(rules) == 0 {
		nodes, err = e.nomad.Nodes(ctx, e.self.Node, e.self.Datacenter)
	}
	switch {
	case err != nil:
		e.add(Failed, "nomad", err.Error(), "check -nomad-addr, and that Nomad is up")
	case len(rules) > 0:
	case len(nodes) == 0:
		e.add(Problem, "nomad", "no Nomad client names this Consul node as its own", "check that -nomad-addr is the cluster and region that runs this node")
	default:
		e.add(OK, "nomad", fmt.Sprintf("Nomad %s lists this node as %s", e.nomad.Version(ctx, nodes[0].ID), nodes[0].Status), "")
	}
}
