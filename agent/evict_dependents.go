package agent

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"strings"

	"regkeep/agent/control"
	"regkeep/registry"
	"regkeep/tokens/problem"
)

func dependent(topic control.Topic, reason, next string) control.Dependent {
	return control.Dependent{Topic: topic, Reason: reason, Next: next}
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
