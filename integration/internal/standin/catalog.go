package standin

import (
	"fmt"
	"maps"
	"net/http"
	"reflect"
	"strconv"
	"strings"
	"time"
)

// service is a service at the agent or in the catalog.
type service struct {
	ID, Service       string
	Address           string
	Port              int
	Tags              []string
	Meta              map[string]string
	Weights           struct{ Passing, Warning int }
	EnableTagOverride bool
}

func (s service) port() string { return strconv.Itoa(s.Port) }

func serviceField(s service, _ string) string { return s.ID }

// check is a check at the agent or in the catalog.
type check struct {
	Node, CheckID, Name    string
	Type, Status, Output   string
	ServiceID, ServiceName string
}

func checkField(c check, name string) string {
	return map[string]string{"CheckID": c.CheckID, "ServiceID": c.ServiceID, "Status": c.Status}[name]
}

// catalog has the node's rows by lower-case ID.
type catalog struct {
	services map[string]service
	checks   map[string]check
	index    uint64
	changed  chan struct{} // closed when index grows
}

func newCatalog() catalog {
	return catalog{
		services: map[string]service{}, index: 1, changed: make(chan struct{}),
		checks: map[string]check{"serfhealth": {Node: Node, CheckID: "serfHealth", Name: "Serf Health Status", Status: "passing"}},
	}
}

func (c *catalog) indexText() string { return strconv.FormatUint(c.index, 10) }

func (c *catalog) touch() {
	c.index++
	close(c.changed)
	c.changed = make(chan struct{})
}

func (c *catalog) putService(row service) {
	if !reflect.DeepEqual(c.services[strings.ToLower(row.ID)], row) {
		c.services[strings.ToLower(row.ID)] = row
		c.touch()
	}
}

func (c *catalog) putCheck(row check) error {
	owner, found := c.services[strings.ToLower(row.ServiceID)]
	if row.ServiceID != "" && !found {
		return fmt.Errorf("rpc error making call: Unknown service '%s' for check '%s'", row.ServiceID, row.CheckID)
	}
	row.Node, row.ServiceName = Node, owner.Service
	if c.checks[strings.ToLower(row.CheckID)] != row {
		c.checks[strings.ToLower(row.CheckID)] = row
		c.touch()
	}
	return nil
}

func (c *catalog) deleteService(id string) {
	delete(c.services, strings.ToLower(id))
	maps.DeleteFunc(c.checks, func(_ string, row check) bool { return strings.EqualFold(row.ServiceID, id) })
	c.touch()
}

func (c *catalog) deleteCheck(id string) {
	delete(c.checks, strings.ToLower(id))
	c.touch()
}

// block holds a blocking query until the catalog changes or its wait ends.
func (c *Consul) block(r *http.Request) func() {
	index, _ := strconv.ParseUint(r.URL.Query().Get("index"), 10, 64)
	longest, _ := time.ParseDuration(r.URL.Query().Get("wait"))
	c.mu.Lock()
	current, changed := c.catalog.index, c.catalog.changed
	c.mu.Unlock()
	if index >= current {
		select {
		case <-changed:
		case <-time.After(longest):
		case <-r.Context().Done():
		}
	}
	return func() {}
}

type nodeRow struct{ ID, Node, Datacenter string }

type nodeServices struct {
	Node     nodeRow
	Services []service
}

func (c *Consul) routeCatalog() {
	self := nodeRow{NodeID, Node, "dc1"}
	setIndex := func(r call) { r.w.Header().Set("X-Consul-Index", c.catalog.indexText()) }
	route(c, "GET /v1/catalog/node-services/"+Node, c.block, func(r call) (nodeServices, error) {
		setIndex(r)
		rows, err := filter(r, sortedValues(c.catalog.services), serviceField)
		return nodeServices{self, rows}, err
	})
	route(c, "GET /v1/health/node/"+Node, c.block, func(r call) ([]check, error) {
		setIndex(r)
		return filter(r, sortedValues(c.catalog.checks), checkField)
	})
	route(c, "GET /v1/catalog/nodes", nil, func(call) ([]nodeRow, error) { return []nodeRow{self}, nil })
	route(c, "GET /v1/catalog/services", nil, func(call) (map[string][]string, error) { return map[string][]string{"consul": {}}, nil })
	route(c, "PUT /v1/catalog/register", nil, c.registerRows)
	route(c, "PUT /v1/catalog/deregister", nil, c.deregisterRow)
	route(c, "GET /v1/health/state/any", nil, func(r call) ([]check, error) {
		return filter(r, sortedValues(c.catalog.checks), checkField)
	})
}

func (c *Consul) registerRows(r call) (bool, error) {
	request, err := decode[struct {
		Service *service
		Checks  []check
	}](r)
	if request.Service != nil {
		c.catalog.putService(*request.Service)
	}
	for _, row := range request.Checks {
		if err := c.catalog.putCheck(row); err != nil {
			return false, err
		}
	}
	return true, err
}

func (c *Consul) deregisterRow(r call) (bool, error) {
	request, err := decode[struct{ ServiceID, CheckID string }](r)
	if request.ServiceID != "" {
		c.catalog.deleteService(request.ServiceID)
	} else {
		c.catalog.deleteCheck(request.CheckID)
	}
	return true, err
}
