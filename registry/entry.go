// Package registry is the model of what is registered with a Consul agent.
//
// An Entry is one service or check as the agent stored it, with the token that
// registered it. Its definition stays the agent's own JSON, so that fields
// unknown to regkeep survive a replay; only the few fields that decisions need
// are parsed. A Unit is the set of entries that must be replayed together. A
// View is what the agent's API, or the catalog, shows of a node.
//
// This package does no I/O. Its subpackages read and write these types.
package registry

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"strings"
	"time"
	"unicode"

	"regkeep/tokens/secret"
)

// Kind tells services from checks, whose IDs are separate name spaces.
type Kind string

// The kinds of entry.
const (
	KindService Kind = "service"
	KindCheck   Kind = "check"
)

// Key names an entry on one node.
type Key struct {
	Kind Kind   `json:"kind"`
	ID   string `json:"id"`
}

// ServiceKey names a service.
func ServiceKey(id string) Key { return Key{KindService, id} }

// CheckKey names a check.
func CheckKey(id string) Key { return Key{KindCheck, id} }

func (k Key) String() string { return string(k.Kind) + " " + k.ID }

// Folded is the key as the catalog compares it: without regard to case.
func (k Key) Folded() Key { return Key{k.Kind, strings.ToLower(k.ID)} }

// Compare orders services before checks, then by ID.
func (k Key) Compare(other Key) int {
	return cmp.Or(cmp.Compare(other.Kind, k.Kind), cmp.Compare(k.ID, other.ID))
}

// Addressable reports whether an ID can be used in the path of an agent request.
// The agent redirects a path with "//", "." or ".." to another ID, and refuses
// one with a character that is not printable.
func Addressable(id string) bool {
	printable := !strings.ContainsFunc(id, func(r rune) bool { return !unicode.IsPrint(r) })
	return id != "" && printable && !strings.Contains(id, "//") && path.Clean("/"+id) == "/"+strings.TrimSuffix(id, "/")
}

// Entry is a service or check from the agent's data directory. It is never
// changed once parsed.
type Entry struct {
	Key
	Token secret.Token
	// Definition is the stored file without its token. It may hold check
	// headers, and so must not be printed.
	Definition json.RawMessage
	File       string    // base name in the data directory; empty if there is no file
	Written    time.Time // when the agent wrote the file

	Name      string
	Namespace string // empty outside Consul Enterprise

	// Of a service:
	Mesh        bool   // a proxy or gateway, whose registration the agent may repeat by itself
	ProxyFor    string // the ID of the service that this is a proxy for
	Nested      bool   // the agent recorded it as registered inside its parent
	TagOverride bool
	Proxy       Proxy
	parentName  string // of a sidecar

	// Of a check:
	ServiceID   string // empty for a node-level check
	ServiceName string // at registration, not now
	Status      string // at registration, not now
	Notes       string
	TTL         time.Duration
	Script      bool
	Probe       Probe
	AliasOf     string // the ID of the service that an alias check follows
	Maintenance bool   // has no definition that could be replayed
	Implied     bool   // a nested sidecar's default check, of which the agent keeps no file
	// SentCritical is set if the registration itself asked for "critical", as
	// every replay of an embedded check does.
	SentCritical bool
}

// OwnerName returns a service's name, or for a sidecar that of its parent.
// Registering a sidecar takes service:write on both names.
func (e *Entry) OwnerName() string { return cmp.Or(e.parentName, e.Name) }

// Proxy says what a proxy or gateway reads with the token that registered it.
type Proxy struct {
	Kind      string   // such as connect-proxy; empty for a plain service
	Upstreams []string // the names of the services that it calls
	// Unlisted is set if it also reads services that it does not name: it is
	// transparent, or has a prepared query for an upstream.
	Unlisted bool
}

// TransparentMode is the mode of a proxy whose upstreams follow from intentions.
const TransparentMode = "transparent"

type upstream struct{ DestinationType, DestinationName, DestinationPeer string }

func newProxy(kind string, upstreams []upstream) Proxy {
	proxy := Proxy{Kind: kind}
	for _, u := range upstreams {
		proxy.Unlisted = proxy.Unlisted || u.DestinationType == "prepared_query"
		if u.DestinationType != "prepared_query" && u.DestinationPeer == "" && u.DestinationName != "*" {
			proxy.Upstreams = append(proxy.Upstreams, u.DestinationName)
		}
	}
	return proxy
}

// Probe has the settings of a check that decide what restarting it costs.
type Probe struct {
	Interval  time.Duration // zero if the agent runs no probe
	ReapAfter time.Duration // deregister_critical_service_after
	AliasNode string
	// Blocks is set for the kinds whose running probe the agent waits for when it
	// restarts the check.
	Blocks                                       bool
	SuccessBeforePassing, FailuresBeforeCritical int
}

// Heartbeat is the agent's record of the last update of a TTL check.
type Heartbeat struct {
	// At is zero if there is no record. That does not show that no heartbeat came: the
	// agent takes one even if it cannot write the record.
	At     time.Time
	Status string
}

// SameNamespace compares two Consul Enterprise namespaces; "" is the default one.
func SameNamespace(a, b string) bool {
	return strings.EqualFold(cmp.Or(a, "default"), cmp.Or(b, "default"))
}

// Owner is the ID of the service that the entry is, or belongs to.
func (e *Entry) Owner() string {
	if e.Kind == KindService {
		return e.ID
	}
	return e.ServiceID
}

// WithToken returns a copy of the entry on another token.
func (e *Entry) WithToken(token secret.Token) *Entry {
	moved := *e
	moved.Token = token
	return &moved
}

// storedFile has the fields of both kinds of file that regkeep reads.
type storedFile struct {
	Token                      string
	LocallyRegisteredAsSidecar bool
	Service                    *struct {
		ID, Service, Kind, Namespace string
		EnableTagOverride            bool
		Proxy                        struct {
			DestinationServiceID, DestinationServiceName, Mode string
			Upstreams                                          []upstream
		}
	}
	Check   *struct{ CheckID, Name, ServiceID, ServiceName, Status, Notes, Namespace string }
	ChkType *struct {
		Status, AliasNode, AliasService, HTTP, H2PING string
		TTL, Interval, DeregisterCriticalServiceAfter time.Duration
		SuccessBeforePassing, FailuresBeforeCritical  int
		ScriptArgs                                    []string
	}
}

// ParseEntry reads a file from the agent's services or checks folder, or a
// Definition. Its errors never quote the content.
func ParseEntry(kind Kind, content []byte) (*Entry, error) {
	var file storedFile
	var fields object
	if json.Unmarshal(content, &file) != nil || json.Unmarshal(content, &fields) != nil {
		return nil, errors.New("not the JSON that a Consul agent writes")
	}
	fields.drop("Token")
	e := &Entry{Key: Key{Kind: kind}, Token: secret.New(file.Token), Definition: encode(fields)}
	switch {
	case kind == KindService && file.Service != nil && fields["Service"] != nil:
		s := file.Service
		e.ID, e.Name, e.Namespace, e.Mesh = s.ID, s.Service, s.Namespace, s.Kind != ""
		e.ProxyFor, e.Nested, e.TagOverride = s.Proxy.DestinationServiceID, file.LocallyRegisteredAsSidecar, s.EnableTagOverride
		e.Proxy = newProxy(s.Kind, s.Proxy.Upstreams)
		e.Proxy.Unlisted = e.Proxy.Unlisted || s.Proxy.Mode == TransparentMode
		if s.Kind == "connect-proxy" && s.Service == SidecarID(s.Proxy.DestinationServiceName) {
			e.parentName = s.Proxy.DestinationServiceName
		}
	case kind == KindCheck && file.Check != nil:
		c := file.Check
		e.ID, e.Name, e.Namespace = c.CheckID, c.Name, c.Namespace
		e.ServiceID, e.ServiceName, e.Status, e.Notes = c.ServiceID, c.ServiceName, c.Status, c.Notes
		if t := file.ChkType; t != nil {
			e.TTL, e.Script, e.SentCritical = t.TTL, len(t.ScriptArgs) > 0, t.Status == Critical
			e.AliasOf = t.AliasService
			e.Probe = Probe{
				Interval: t.Interval, ReapAfter: t.DeregisterCriticalServiceAfter, AliasNode: t.AliasNode, Blocks: t.HTTP != "" || t.H2PING != "",
				SuccessBeforePassing: t.SuccessBeforePassing, FailuresBeforeCritical: t.FailuresBeforeCritical,
			}
		} else {
			e.Maintenance = true
		}
	}
	if e.ID == "" {
		return nil, fmt.Errorf("holds no %s with an ID", kind)
	}
	return e, nil
}

// Set is the entries of one agent.
type Set map[Key]*Entry
