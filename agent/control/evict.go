package control

import (
	"context"
	"time"

	"regkeep/reconcile/report"
	"regkeep/tokens/secret"
)

// EvictOptions say which token to leave, and how.
type EvictOptions struct {
	Accessor string
	To       string // a name; if empty, the adoption rules choose
	// Vouch has the topics for which the operator has checked what regkeep cannot see.
	Vouch []Topic
}

// Eviction is what `regkeep evict -json` prints.
type Eviction struct {
	Accessor string             `json:"accessor"`
	Token    secret.Fingerprint `json:"token"` // empty if the node does not have it
	// Safe is set if no entry is left on it, and Holders and Unknown are empty.
	Safe bool `json:"safe"`
	// Revoked is set if the Consul leader does not know the token.
	Revoked bool `json:"revoked"`
	// Withheld is set if nothing was done, since regkeep would revoke the token under what may depend on it.
	Withheld bool                 `json:"withheld"`
	Moved    []report.EntryStatus `json:"moved"`
	Left     []report.EntryStatus `json:"left"`
	// Heartbeats has the IDs of the TTL checks whose heartbeats may be sent with it.
	Heartbeats []string `json:"heartbeats"`
	// Holders were seen to have it, and are no entries that regkeep could move.
	Holders []Dependent `json:"holders"`
	// Unknown may depend on it, which regkeep cannot see. Those that the operator vouched for are in Vouched.
	Unknown []Dependent `json:"unknown"`
	Vouched []Dependent `json:"vouched"`
}

// Topic is a kind of thing that can depend on a token.
type Topic string

// The topics. An operator can vouch for what regkeep cannot see of each.
const (
	TopicAccessor   Topic = "accessor"
	TopicAgent      Topic = "agent"
	TopicConfig     Topic = "config"
	TopicFiles      Topic = "files"
	TopicHeartbeats Topic = "heartbeats"
	TopicProxies    Topic = "proxies"
	TopicSlots      Topic = "slots"
)

// Topics lists every Topic.
func Topics() []Topic {
	return []Topic{TopicAccessor, TopicAgent, TopicConfig, TopicFiles, TopicHeartbeats, TopicProxies, TopicSlots}
}

// Dependent is something other than an entry that depends on a token, or may.
type Dependent struct {
	Topic  Topic  `json:"topic"`
	Reason string `json:"reason"`
	Next   string `json:"next"`
}

// Evict moves the entries off a token, and says what else may depend on it.
func (c Client) Evict(ctx context.Context, asked EvictOptions, timeout time.Duration) (*Eviction, error) {
	return ask[*Eviction](ctx, c, routeEvict, asked, timeout)
}
