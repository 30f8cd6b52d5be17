package agent

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"regkeep/agent/control"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/tokens"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

func dependent(topic control.Topic, reason, next string) control.Dependent {
	return control.Dependent{Topic: topic, Reason: reason, Next: next}
}

// tokenUse is all that the node shows of the use of one token.
type tokenUse struct {
	accessor string
	// token is zero if the node has not shown the secret, and shown is false if it has not shown the accessor either.
	token secret.Token
	shown bool
	dead  bool // the Consul leader does not know it
	// lacks has the rights that Consul said that it does not have. It is taken to have any other.
	lacks []consul.Right

	self   consul.Self
	files  datadir.Contents
	survey survey
	view   *registry.View
	// slots has the token that regkeep last put in each slot, and keptSlots the slots that it still sets.
	slots     map[string]secret.Fingerprint
	keptSlots map[string]string
	// unasked is why a question to Consul got no full answer.
	unasked error
}

// user is something on the node that works with a token which Consul does not show, and the right that it needs.
type user struct {
	name  string
	needs consul.Right
}

// lookAtUse gathers the facts about a token, which may be zero.
func (d *daemon) lookAtUse(ctx context.Context, accessor string, token secret.Token) (tokenUse, error) {
	files, err := d.dataDir.read()
	if err != nil {
		return tokenUse{}, err
	}
	u := tokenUse{
		accessor: accessor, token: token, self: d.reports.read().Self, files: files, survey: d.surveyAgent(ctx),
		slots: map[string]secret.Fingerprint{},
	}
	_, u.shown = d.surveys.evictedBefore(accessor)
	agentSlots := d.slots()
	for _, held := range agentSlots.List() {
		u.slots[held.Slot] = held.Token
	}
	if len(agentSlots.Problems()) == 0 {
		u.keptSlots = agentSlots.Names
	}
	var viewErr, tokenErr error
	u.view, viewErr = d.wholeAgentView(ctx)
	if !token.IsZero() {
		tokenErr = d.consul().Verify(ctx, token)
		u.dead = errors.Is(tokenErr, tokens.ErrDead)
	}
	if !token.IsZero() && tokenErr == nil {
		var rights []consul.Right
		for _, one := range slices.Concat(u.heartbeatSenders(), u.proxies(), u.configured(), u.hiddenSlots()) {
			rights = append(rights, one.needs)
		}
		u.lacks, tokenErr = d.consul().Lacks(ctx, token, slices.Compact(rights)...)
	}
	u.unasked = cmp.Or(u.survey.unasked, viewErr, tokenErr)
	return u, nil
}

// wholeAgentView returns an error, and an empty view, unless the lists are known to be unfiltered.
func (d *daemon) wholeAgentView(ctx context.Context) (*registry.View, error) {
	empty, reader := registry.NewView(nil, nil), d.keepers.Verified().Cleanup()
	if reader == nil {
		return empty, errors.New("there is no valid cleanup token to list the agent's services with")
	}
	lacking, err := d.consul().Lacks(ctx, *reader, consul.Right{Resource: "service", Access: "read"})
	if err != nil || len(lacking) > 0 {
		return empty, cmp.Or(err, errors.New("the cleanup token may not read every service"))
	}
	view, err := d.consul().AgentView(ctx, *reader)
	return cmp.Or(view, empty), err
}

func writeOn(resource, name string) consul.Right {
	return consul.Right{Resource: resource, Segment: name, Access: "write"}
}

// ownerOf returns the user that writes a check, which is the node's if it has no service.
func (u tokenUse) ownerOf(check *registry.Check) user {
	if check.ServiceID == "" {
		return user{check.ID, writeOn("node", u.self.Node)}
	}
	return user{check.ID, writeOn("service", check.ServiceName)}
}

// heartbeatSenders lists every TTL check, whatever token registered it.
func (u tokenUse) heartbeatSenders() (users []user) {
	for _, check := range u.view.Checks {
		if check.Type == "ttl" {
			users = append(users, u.ownerOf(check))
		}
	}
	return users
}

// proxies lists the proxies, gateways and native services of the mesh. Each has a token for its own connection.
func (u tokenUse) proxies() (users []user) {
	for _, service := range u.view.Services {
		var mesh struct {
			Kind    string
			Proxy   struct{ DestinationServiceName string }
			Connect struct{ Native bool }
		}
		if json.Unmarshal(service.Raw, &mesh) != nil || mesh.Kind != "" || mesh.Connect.Native {
			name := cmp.Or(mesh.Proxy.DestinationServiceName, service.Name)
			users = append(users, user{service.ID, writeOn("service", name)})
		}
	}
	return users
}

// configured lists the entries of Consul's own configuration, which are those without a stored file.
func (u tokenUse) configured() (users []user) {
	for _, service := range u.view.Services {
		if u.files.Entries[registry.ServiceKey(service.ID)] == nil {
			users = append(users, user{service.ID, writeOn("service", service.Name)})
		}
	}
	for _, check := range u.view.Checks {
		if u.files.Entries[registry.CheckKey(check.ID)] == nil {
			users = append(users, u.ownerOf(check))
		}
	}
	return users
}

// hiddenSlots lists the slots that regkeep does not set and cannot ask about.
func (u tokenUse) hiddenSlots() []user {
	users := []user{
		{consul.SlotAgent, writeOn("node", u.self.Node)},
		{consul.SlotReplication, consul.Right{Resource: "acl", Access: "read"}},
		{consul.SlotDNS, consul.Right{Resource: "node", Segment: u.self.Node, Access: "read"}},
	}
	for _, entry := range u.configured() {
		users = append(users, user{consul.SlotConfigFile, entry.needs})
	}
	return slices.DeleteFunc(users, func(slot user) bool {
		return u.self.CheckSlot(slot.name) != nil || u.keptSlots[slot.name] != ""
	})
}

// served returns the sorted names of the users for which the token has the right.
func (u tokenUse) served(users []user) []string {
	names := []string{}
	for _, one := range users {
		if !slices.Contains(u.lacks, one.needs) {
			names = append(names, one.name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// heartbeats returns the IDs of the TTL checks whose heartbeats may be sent with the token.
func (u tokenUse) heartbeats() []string {
	ids := u.served(u.heartbeatSenders())
	// Consul was not asked about the rights for a check that the agent did not list.
	for _, e := range slices.AppendSeq(slices.Clone(u.files.OtherNamespaces), maps.Values(u.files.Entries)) {
		unlisted := u.view.Check(e.ID) == nil || slices.Contains(u.files.OtherNamespaces, e)
		if e.TTL > 0 && unlisted {
			ids = append(ids, e.ID)
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

// howToReload has the steps after which the agent uses its files, and has lost no token.
func (u tokenUse) howToReload() string {
	if u.self.PersistsTokens {
		return "run consul reload"
	}
	return "run consul reload, and then set again any slot that was set only through the API, which a reload empties"
}

// holders lists what was seen to have the token, besides the entries that are registered under it.
func (u tokenUse) holders() []control.Dependent {
	found := []control.Dependent{}
	add := func(topic control.Topic, reason, next string) { found = append(found, dependent(topic, reason, next)) }
	if strings.EqualFold(u.survey.defaultToken, u.accessor) {
		add(control.TopicSlots, "it is the Consul agent's default token, "+
			"which serves DNS, requests without a token, and entries without one",
			"give the agent another: consul acl set-agent-token default TOKEN")
	}
	for _, where := range u.survey.inFiles[u.accessor] {
		add(control.TopicConfig, "it is in "+where,
			"put another token there and "+u.howToReload()+"; for acl-tokens.json, use consul acl set-agent-token")
	}
	if u.token.IsZero() {
		return found
	}
	for _, slot := range slices.Sorted(maps.Keys(u.slots)) {
		if u.slots[slot] == u.token.Fingerprint() {
			add(control.TopicSlots, "regkeep put it in the Consul agent's slot "+slot,
				"name that slot in a token's agent_slots, so that regkeep replaces it")
		}
	}
	for _, key := range slices.SortedFunc(maps.Keys(u.files.Entries), registry.Key.Compare) {
		if bytes.Contains(u.files.Entries[key].Definition, []byte(u.token.Reveal())) {
			add(control.TopicFiles, "it is in the definition of the "+key.String()+", as in a header",
				"have its owner register it with another token there")
		}
	}
	for _, e := range u.files.OtherNamespaces {
		if e.Token == u.token {
			add(control.TopicFiles, fmt.Sprintf("the %s of the namespace %s is on it", e.Key, e.Namespace),
				"run evict against that namespace's daemon, or register the entry under another token")
		}
	}
	return found
}

// holdersOfLease lists the holders that the revocation of a lease of regkeep's would lock out.
// If its name fills slots, regkeep replaces it there and in the files that have them.
func (u tokenUse) holdersOfLease(fillsSlots bool) []control.Dependent {
	return slices.DeleteFunc(u.holders(), func(d control.Dependent) bool {
		return u.dead || fillsSlots && d.Topic != control.TopicFiles
	})
}

// latecomers names the stored entries on the token. The controller's last report may be older than they are.
func (u tokenUse) latecomers() []control.Dependent {
	var names []string
	for key, e := range u.files.Entries {
		if !u.token.IsZero() && e.Token == u.token && !e.Maintenance {
			names = append(names, key.String())
		}
	}
	if len(names) == 0 {
		return nil
	}
	slices.Sort(names)
	return []control.Dependent{dependent(control.TopicFiles, "the agent has stored it for "+problem.Some(names),
		"find what registers with it, and run this again")}
}

// unknowns lists what may depend on the token, and cannot be seen. Nothing can depend on a dead one.
func (u tokenUse) unknowns() []control.Dependent {
	found := []control.Dependent{}
	if u.dead {
		return found
	}
	add := func(topic control.Topic, names []string, reason, next string) {
		if len(names) > 0 {
			found = append(found, dependent(topic, fmt.Sprintf(reason, problem.Some(names)), next))
		}
	}
	if !u.shown {
		found = append(found, dependent(control.TopicAccessor,
			"this node has not shown that token since the daemon started, so regkeep cannot ask what it may do",
			"check the accessor, and its rights, with consul acl token read -id "+u.accessor))
	}
	if u.unasked != nil {
		found = append(found, dependent(control.TopicAgent, u.unasked.Error(), "mend that, and run this again"))
	}
	add(control.TopicFiles, u.files.Broken, "an entry in a file that cannot be read may be on it: %s",
		"mend or remove the file, and run this again")
	add(control.TopicHeartbeats, u.heartbeats(),
		"it may send the heartbeats of %s, and Consul does not show which token does",
		"give whatever sends them another token, or those checks will lapse")
	add(control.TopicProxies, u.served(u.proxies()),
		"%s may connect to the agent with it, and Consul does not show with which token",
		"start them with another token, or they will get no more certificates or updates")
	if !u.self.PersistsTokens {
		add(control.TopicSlots, u.served(u.hiddenSlots()),
			"it may have been put in the slot %s through the API, and Consul does not show that",
			"if it was, give that slot another with consul acl set-agent-token; "+
				"with acl.enable_token_persistence regkeep can see them")
	}
	reload := u.howToReload() + "; after a restart of the agent regkeep can tell by itself"
	add(control.TopicConfig, u.survey.Unreadable, "it may be in Consul's configuration: %s",
		"look for it there yourself, or run regkeep beside the agent as its user")
	if former := u.survey.formerly[u.accessor]; len(former) > 0 {
		add(control.TopicConfig, former, "it was in %s, and Consul does not show whether it has reloaded since", reload)
	} else if len(u.served(slices.Concat(u.configured(), u.hiddenSlots()))) > 0 {
		add(control.TopicConfig, u.survey.Changed,
			"%s changed after the agent started, and Consul does not show whether it has reloaded", reload)
	}
	return found
}
