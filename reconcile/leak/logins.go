package leak

import (
	"encoding/json"
	"strings"
	"time"

	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/nomad"
)

// Login is what Nomad has written in a token's description.
type Login struct {
	Name   string // of a service, or of a task
	OfTask bool
	NodeID string // empty before Nomad 2.0.5
}

// ParseLogin is false unless a login made the token, and said that it was Nomad's.
func ParseLogin(t *consul.Token) (Login, bool) {
	text, described := strings.CutPrefix(t.Description, "token created via login: ")
	var meta struct {
		RequestedBy string `json:"requested_by"`
		NodeID      string `json:"node_id"`
	}
	if t.AuthMethod == "" || !described || json.Unmarshal([]byte(text), &meta) != nil {
		return Login{}, false
	}
	service, ofService := strings.CutPrefix(meta.RequestedBy, "nomad_service_")
	task, ofTask := strings.CutPrefix(meta.RequestedBy, "nomad_task_")
	switch {
	case ofService && service != "":
		return Login{Name: service, NodeID: meta.NodeID}, true
	case ofTask && task != "":
		return Login{Name: task, OfTask: true, NodeID: meta.NodeID}, true
	}
	return Login{}, false
}

// Logins is the evidence on Nomad's logins.
type Logins struct {
	// Census has had its groups read.
	Census *nomad.Census
	// Methods is by name.
	Methods map[string]Method
	// Instances are the catalog's. Those that are not Nomad's may be left out.
	Instances []consul.Instance
	// Members is the Consul agents' gossip pool.
	Members map[string]consul.Member
}

// Method is what is known of an auth method.
type Method struct {
	// Ours is set if it trusts this Nomad and no other. Otherwise Gap says why not.
	Ours bool
	Gap  Gap
	// Vouched is set if the operator has said so.
	Vouched bool
	// Leeway is how far Nomad's clock can have been ahead of Consul's at a login.
	Leeway time.Duration
}

// holders has the creation time of the oldest allocation that has each name. The empty node stands for all.
type holders struct {
	exact    map[holder]time.Time
	patterns map[holder]time.Time
}

type holder struct {
	name, nodeID string
	ofTask       bool
}

func newHolders() holders { return holders{map[holder]time.Time{}, map[holder]time.Time{}} }

func (h holders) add(key holder, created time.Time) {
	key.name = strings.ToLower(key.name)
	oldest := h.exact
	if !key.ofTask && strings.Contains(key.name, "*") {
		// A pattern counts on every node, so that there are few to try.
		oldest, key.nodeID = h.patterns, ""
	}
	for _, key := range []holder{key, {key.name, "", key.ofTask}} {
		if known, has := oldest[key]; !has || created.Before(known) {
			oldest[key] = created
		}
	}
}

// before reports whether something with the login's name, and on its node, was created before a time.
func (h holders) before(login Login, at time.Time) bool {
	if created, has := h.exact[holder{strings.ToLower(login.Name), login.NodeID, login.OfTask}]; has && created.Before(at) {
		return true
	}
	for key, created := range h.patterns {
		if !login.OfTask && created.Before(at) && (scope.Globs{key.name}).Match(login.Name) {
			return true
		}
	}
	return false
}

type loginJudge struct {
	Facts
	allocations, rows holders
	// strangers is set if the catalog has a service of an allocation that Nomad does not know.
	strangers bool
	// silent is set if a Nomad client is out of touch, and its Consul agent may live.
	silent bool
}

func newLoginJudge(f Facts) loginJudge {
	j := loginJudge{Facts: f, allocations: newHolders(), rows: newHolders()}
	if f.Logins == nil {
		return j
	}
	for _, a := range f.Logins.Census.Allocations {
		if !a.Ended() && (a.ClientStatus != nomad.Lost || !f.Rules.IncludeLost) {
			j.addAllocation(a)
		}
	}
	for _, row := range f.Logins.Instances {
		j.addRow(row)
	}
	for _, client := range f.Logins.Census.Silent {
		member := f.Logins.Members[strings.ToLower(client.Attributes.ConsulNode)]
		agentMayLive := member.Alive || client.Attributes.ConsulNode == ""
		j.silent = j.silent || agentMayLive && !f.Rules.IncludeLost
	}
	return j
}

func (j *loginJudge) addAllocation(a *nomad.Allocation) {
	for _, task := range a.Group.Tasks {
		j.allocations.add(holder{task, a.NodeID, true}, a.Created())
	}
	for _, service := range a.Group.Services {
		j.allocations.add(holder{service.Pattern, a.NodeID, false}, a.Created())
	}
	for _, pattern := range a.Group.Former {
		j.allocations.add(holder{pattern, a.NodeID, false}, a.Created())
	}
}

func (j *loginJudge) addRow(row consul.Instance) {
	id := nomad.AllocationOf(row.ServiceID)
	if id == "" {
		return
	}
	var created time.Time // an unknown allocation may be of any age
	if a := j.Logins.Census.Allocations[id]; a != nil {
		created = a.Created()
	} else {
		j.strangers = true
	}
	// A sidecar is registered under its service's token.
	for _, name := range []string{row.ServiceName, strings.TrimSuffix(row.ServiceName, registry.SidecarID(""))} {
		j.rows.add(holder{name: name}, created)
	}
}

func (j loginJudge) judge(t *consul.Token, login Login) (Finding, string) {
	if j.Logins == nil {
		return j.NoLogins.verdict()
	}
	method := j.Logins.Methods[t.AuthMethod]
	// Each of the two times may be from another server than the one that took the login.
	created := t.Created.Add(2 * method.Leeway)
	switch {
	case !method.Ours:
		return method.Gap.verdict()
	case strings.Contains(login.Name, "${"):
		return MayBeInUse, "Nomad has left a variable in its name, so it is not known whose it is"
	case j.allocations.before(login, created):
		return MayBeInUse, "an older allocation that may be running could hold it"
	case !login.OfTask && j.rows.before(Login{Name: login.Name}, created):
		return MayBeInUse, "the catalog has its service, from an allocation that is older or that Nomad does not know; " +
			"if that is an orphan, remove it with regkeep cleanup -all-nodes"
	case !login.OfTask:
		return Leaked, "no older allocation that may be running has its service"
	case j.silent:
		return MayBeInUse, "a Nomad client that is out of touch may still run its task; -include-lost counts that as gone"
	case j.strangers && !method.Vouched:
		return MayBeInUse, "the catalog has services of allocations that Nomad does not know, so another cluster may run its task; " +
			"remove them if they are orphans, or name an auth method that only this Nomad has used with -auth-method"
	}
	return Leaked, "no older allocation that may be running has its task"
}
