package standin

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"reflect"
	"strings"
	"time"

	"github.com/hashicorp/consul/api"
)

type heldService struct {
	service
	token string
}

type heldCheck struct {
	check
	token string
	ttl   time.Duration
	timer *time.Timer
}

// checkDefinition is a TTL check as a registration gives it.
type checkDefinition struct {
	ID, CheckID, Name, ServiceID, Status string
	TTL                                  api.ReadableDuration
}

type serviceDefinition struct {
	service
	Name   string
	Check  *checkDefinition
	Checks []checkDefinition
}

type agentSelf struct {
	Config      struct{ NodeName, NodeID, Datacenter, Version string }
	DebugConfig struct{ DataDir string }
}

type member struct {
	Name   string
	Status int
}

func (c *Consul) routeAgent() {
	route(c, "GET /v1/agent/self", nil, func(call) (self agentSelf, _ error) {
		self.Config.NodeName, self.Config.NodeID, self.Config.Datacenter, self.Config.Version = Node, NodeID, "dc1", c.Version
		self.DebugConfig.DataDir = c.DataDir
		return self, nil
	})
	route(c, "GET /v1/agent/members", nil, func(call) ([]member, error) { return []member{{Node, 1}}, nil })
	route(c, "GET /v1/agent/services", nil, c.listServices)
	route(c, "GET /v1/agent/checks", nil, c.listChecks)
	route(c, "GET /v1/agent/service/{id}", nil, func(r call) (service, error) {
		if held := c.services[r.PathValue("id")]; held != nil {
			return held.service, nil
		}
		return service{}, refusal{http.StatusNotFound, "unknown service ID: " + r.PathValue("id")}
	})
	route(c, "GET /v1/agent/health/service/id/{id}", nil, c.serviceHealth)
	route(c, "PUT /v1/agent/service/register", c.lockAgent, c.registerService)
	route(c, "PUT /v1/agent/check/register", c.lockAgent, c.registerCheck)
	route(c, "PUT /v1/agent/service/deregister/{id}", c.lockAgent, c.deregisterService)
	route(c, "PUT /v1/agent/check/deregister/{id}", c.lockAgent, c.deregisterCheck)
	route(c, "PUT /v1/agent/check/update/{id}", nil, func(r call) (bool, error) {
		update, err := decode[struct{ Status string }](r)
		if err != nil {
			return false, err
		}
		return true, c.heartbeat(r, update.Status)
	})
	for word, status := range map[string]string{"pass": "passing", "warn": "warning", "fail": "critical"} {
		route(c, "PUT /v1/agent/check/"+word+"/{id}", nil, func(r call) (bool, error) { return true, c.heartbeat(r, status) })
	}
}

func (c *Consul) lockAgent(*http.Request) func() {
	c.writer <- struct{}{}
	time.Sleep(c.WriteTime)
	return func() {
		<-c.writer
		if c.FilesChanged != nil {
			c.FilesChanged()
		}
	}
}

func (c *Consul) listServices(r call) (map[string]service, error) {
	var rows []service
	for _, held := range c.services {
		rows = append(rows, held.service)
	}
	rows, err := filter(r, rows, serviceField)
	listed := map[string]service{}
	for _, row := range rows {
		listed[row.ID] = row
	}
	return listed, err
}

func (c *Consul) listChecks(r call) (map[string]check, error) {
	var rows []check
	for _, held := range c.checks {
		rows = append(rows, held.check)
	}
	rows, err := filter(r, rows, checkField)
	listed := map[string]check{}
	for _, row := range rows {
		listed[row.CheckID] = row
	}
	return listed, err
}

type serviceHealth struct {
	Service service
	Checks  []check
}

// serviceHealth has the node's checks too. The worst status is that of the answer.
func (c *Consul) serviceHealth(r call) (serviceHealth, error) {
	held := c.services[r.PathValue("id")]
	if held == nil {
		return serviceHealth{}, refusal{http.StatusNotFound, "ServiceId " + r.PathValue("id") + " not found"}
	}
	health, status := serviceHealth{Service: held.service}, http.StatusOK
	for _, one := range c.checks {
		if one.ServiceID == held.ID || one.ServiceID == "" {
			row := one.check
			row.Type = "" // this answer lacks it
			health.Checks = append(health.Checks, row)
			status = max(status, map[string]int{"warning": http.StatusTooManyRequests, "critical": http.StatusServiceUnavailable}[one.Status])
		}
	}
	r.w.WriteHeader(status)
	return health, nil
}

func (c *Consul) registerService(r call) (bool, error) {
	definition, err := decode[serviceDefinition](r)
	if err != nil {
		return false, err
	}
	s := definition.service
	s.ID, s.Service = cmp.Or(s.ID, definition.Name), definition.Name
	s.Weights.Passing, s.Weights.Warning = cmp.Or(s.Weights.Passing, 1), cmp.Or(s.Weights.Warning, 1)
	if old := c.services[s.ID]; old == nil || c.pushesUnchanged() || !reflect.DeepEqual(old.service, s) {
		c.catalog.putService(s)
	}
	c.services[s.ID] = &heldService{s, r.token}
	var errs []error
	checks := definition.Checks
	if definition.Check != nil {
		checks = append(checks, *definition.Check)
	}
	for i, d := range checks {
		numbered := "service:" + s.ID
		if len(checks) > 1 {
			numbered += fmt.Sprint(":", i+1)
		}
		row := check{CheckID: cmp.Or(d.CheckID, numbered), Name: cmp.Or(d.Name, "Service '"+s.Service+"' check"), Status: d.Status, ServiceID: s.ID}
		errs = append(errs, c.addCheck(row, d, r.token))
	}
	return true, errors.Join(append(errs, c.storeService(s, r.token))...) // after its checks, as the agent does
}

func (c *Consul) registerCheck(r call) (bool, error) {
	d, err := decode[checkDefinition](r)
	if err != nil {
		return false, err
	}
	if d.ServiceID != "" && c.services[d.ServiceID] == nil {
		return false, refusal{http.StatusBadRequest, fmt.Sprintf("ServiceID %q does not exist", d.ServiceID)}
	}
	return true, c.addCheck(check{CheckID: cmp.Or(d.ID, d.Name), Name: d.Name, Status: d.Status, ServiceID: d.ServiceID}, d, r.token)
}

func (c *Consul) addCheck(row check, d checkDefinition, token string) error {
	row.Node, row.Type, row.Status = Node, "ttl", cmp.Or(row.Status, "critical")
	if owner := c.services[row.ServiceID]; owner != nil {
		row.ServiceName = owner.Service
	}
	old := c.checks[row.CheckID]
	if old != nil {
		old.timer.Stop()
		row.Status, row.Output = old.Status, old.Output
	}
	held := &heldCheck{check: row, token: token, ttl: d.TTL.Duration()}
	held.timer = time.AfterFunc(held.ttl, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.setStatus(held, "critical", "TTL expired")
	})
	c.checks[row.CheckID] = held
	if old == nil || c.pushesUnchanged() || old.check != row {
		c.sync(held)
	}
	return c.storeCheck(held, d.Status)
}

// pushesUnchanged is true of an old agent, which syncs a registration that changes only the token.
func (c *Consul) pushesUnchanged() bool { return strings.HasPrefix(c.Version, "1.7.") }

// sync writes a check to the catalog with the token that registered it.
func (c *Consul) sync(held *heldCheck) {
	if c.tokens[held.token] && c.checks[held.CheckID] == held {
		if owner := c.services[held.ServiceID]; owner != nil {
			c.catalog.putService(owner.service) // the agent sends it with each of its checks
		}
		_ = c.catalog.putCheck(held.check) // the agent only logs a refusal
	}
}

func (c *Consul) setStatus(held *heldCheck, status, output string) {
	if held.Status != status {
		held.Status, held.Output = status, output
		c.sync(held)
	}
}

func (c *Consul) heartbeat(r call, status string) error {
	held := c.checks[r.PathValue("id")]
	if held == nil {
		return refusal{http.StatusNotFound, "Unknown check ID " + r.PathValue("id")}
	}
	held.timer.Reset(held.ttl)
	c.setStatus(held, status, r.URL.Query().Get("note"))
	return c.storeHeartbeat(held.CheckID, status)
}

func (c *Consul) deregisterService(r call) (bool, error) {
	held := c.services[r.PathValue("id")]
	if held == nil {
		return false, refusal{http.StatusNotFound, "Unknown service ID " + r.PathValue("id")}
	}
	delete(c.services, held.ID)
	if c.tokens[held.token] {
		c.catalog.deleteService(held.ID)
	}
	errs := []error{c.removeFile("services", held.ID)}
	for _, one := range sortedValues(c.checks) {
		if one.ServiceID == held.ID {
			errs = append(errs, c.removeCheck(one))
		}
	}
	return true, errors.Join(errs...)
}

func (c *Consul) deregisterCheck(r call) (bool, error) {
	held := c.checks[r.PathValue("id")]
	if held == nil {
		return false, refusal{http.StatusNotFound, "Unknown check ID " + r.PathValue("id")}
	}
	return true, c.removeCheck(held)
}

func (c *Consul) removeCheck(held *heldCheck) error {
	held.timer.Stop()
	delete(c.checks, held.CheckID)
	if c.tokens[held.token] {
		c.catalog.deleteCheck(held.CheckID)
	}
	return errors.Join(c.removeFile("checks", held.CheckID), c.removeFile("checks/state", held.CheckID))
}

// Configure adds a service with a passing check as Consul's own configuration does: without files.
func (c *Consul) Configure(id, token string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.services[id] = &heldService{service{ID: id, Service: id}, token}
	held := &heldCheck{check: check{Node: Node, CheckID: "service:" + id, Status: "passing", ServiceID: id, ServiceName: id}, token: token, timer: time.NewTimer(0)}
	c.checks[held.CheckID] = held
	c.sync(held)
}

// Unload takes a check out of the agent's lists, as a reload does, and returns how to load it again.
func (c *Consul) Unload(checkID string) (load func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	held := c.checks[checkID]
	delete(c.checks, checkID)
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.checks[checkID] = held
	}
}
