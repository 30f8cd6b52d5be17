package registry

import (
	"bytes"
	"encoding/json"
	"strings"
)

// Check statuses.
const (
	Passing  = "passing"
	Warning  = "warning"
	Critical = "critical"
)

// Rows that the Consul servers own.
const (
	SerfCheckID     = "serfHealth"
	ServerServiceID = "consul"
)

// Service is a service as the agent's API or the catalog shows it.
type Service struct {
	ID                string
	Name              string `json:"Service"`
	Address           string
	Port              int
	Ports             []NamedPort // from Consul 1.22, in place of Port
	Weights           struct{ Passing, Warning int }
	Tags              []string
	Meta              map[string]string
	EnableTagOverride bool
	PeerName          string
	Proxy             struct{ DestinationServiceID, Mode string }
	Raw               json.RawMessage `json:"-"`
}

// NamedPort is one of a service's several ports.
type NamedPort struct {
	Name    string
	Port    int
	Default bool
}

// UnmarshalJSON keeps the whole row beside the parsed fields.
func (s *Service) UnmarshalJSON(raw []byte) error {
	type fields Service
	s.Raw = bytes.Clone(raw)
	return json.Unmarshal(raw, (*fields)(s))
}

// CatalogForm is the agent's view of a service as a catalog write takes it.
// Under tag override it keeps the tags of row, the catalog's own, if any.
func (s *Service) CatalogForm(row *Service) json.RawMessage {
	fields := parseObject(s.Raw)
	fields.drop("Datacenter", "ContentHash", "CreateIndex", "ModifyIndex")
	dropDerivedPort(fields)
	if s.EnableTagOverride && row != nil {
		fields["Tags"] = encode(row.Tags)
	}
	return encode(fields)
}

// Check is a check as the agent's API or the catalog shows it.
type Check struct {
	ID          string `json:"CheckID"`
	Name        string
	Status      string
	Type        string // such as ttl, http or alias
	ServiceID   string
	ServiceName string
	Namespace   string
	PeerName    string
	Raw         json.RawMessage `json:"-"`
}

// UnmarshalJSON keeps the whole row beside the parsed fields.
func (c *Check) UnmarshalJSON(raw []byte) error {
	type fields Check
	c.Raw = bytes.Clone(raw)
	return json.Unmarshal(raw, (*fields)(c))
}

// Output is what the check's last run, or its last heartbeat, said.
func (c *Check) Output() string {
	var row struct{ Output string }
	_ = json.Unmarshal(c.Raw, &row) // a row without it has no output
	return row.Output
}

// SameOutput reports whether two rows show the same output.
func (c *Check) SameOutput(other *Check) bool {
	return sameJSON(parseObject(c.Raw)["Output"], parseObject(other.Raw)["Output"])
}

// Printable is the row without the headers that a catalog writer may have put
// in its definition.
func (c *Check) Printable() json.RawMessage {
	if !bytes.Contains(c.Raw, []byte(`"Header"`)) {
		return c.Raw
	}
	fields := parseObject(c.Raw)
	definition := parseObject(fields["Definition"])
	definition.drop("Header")
	fields["Definition"] = encode(definition)
	return encode(fields)
}

// View is the services and checks of one node that one token may read. Consul
// filters both lists without saying so, so absence from a View proves nothing.
type View struct {
	Services []*Service
	Checks   []*Check

	services map[string]*Service
	checks   map[string]*Check
	checksOf map[string][]*Check
}

// NewView indexes the lists by ID, without regard to case.
func NewView(services []*Service, checks []*Check) *View {
	v := &View{
		Services: services,
		Checks:   checks,
		services: make(map[string]*Service, len(services)),
		checks:   make(map[string]*Check, len(checks)),
		checksOf: make(map[string][]*Check, len(services)),
	}
	for _, s := range services {
		v.services[strings.ToLower(s.ID)] = s
	}
	for _, c := range checks {
		v.checks[strings.ToLower(c.ID)] = c
		owner := strings.ToLower(c.ServiceID)
		v.checksOf[owner] = append(v.checksOf[owner], c)
	}
	return v
}

// Service returns nil for an ID that is not listed.
func (v *View) Service(id string) *Service { return v.services[strings.ToLower(id)] }

// Check returns nil for an ID that is not listed.
func (v *View) Check(id string) *Check { return v.checks[strings.ToLower(id)] }

// ChecksOf lists a service's checks.
func (v *View) ChecksOf(serviceID string) []*Check { return v.checksOf[strings.ToLower(serviceID)] }

// Has reports whether the entry is listed.
func (v *View) Has(key Key) bool {
	if key.Kind == KindService {
		return v.Service(key.ID) != nil
	}
	return v.Check(key.ID) != nil
}

// Node is a node's row in the catalog.
type Node struct {
	ID         string
	Name       string `json:"Node"`
	Datacenter string
	Meta       map[string]string
	Raw        json.RawMessage `json:"-"`
}

// UnmarshalJSON keeps the whole row beside the parsed fields.
func (n *Node) UnmarshalJSON(raw []byte) error {
	type fields Node
	n.Raw = bytes.Clone(raw)
	return json.Unmarshal(raw, (*fields)(n))
}

// Catalog is what the servers hold of one node.
type Catalog struct {
	Node *Node // nil if the node is absent, or hidden from the token
	*View
	// FromLeader is set by the client that made a consistent read. Any other copy may lag.
	FromLeader bool
}

// Serf is the status of the node's agent as the servers see it, or "" for a
// node that has no agent.
func (c *Catalog) Serf() string {
	if check := c.Check(SerfCheckID); check != nil {
		return check.Status
	}
	return ""
}
