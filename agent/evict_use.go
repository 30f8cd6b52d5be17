package agent

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"slices"

	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/tokens/secret"
)

// This file gathers the facts about a token. evict_dependents.go says what follows from them.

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
		u.dead = errors.Is(tokenErr, secret.ErrDead)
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
