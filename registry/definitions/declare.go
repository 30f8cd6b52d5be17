package definitions

import (
	"cmp"
	"slices"
	"strings"

	"regkeep/registry"
)

// fileOutputMaxSize is the limit that Consul gives a check from a file. One
// from a request would get the agent's check_output_max_size.
const fileOutputMaxSize = 4096

func (f *file) declareService(s *service) {
	if s.Name == "" {
		f.fail(s.line, `this service has no name; add name = "..."`)
		return
	}
	id := cmp.Or(s.ID, s.Name)
	ids := f.prepareService(s, id)
	if sidecar := s.sidecar(); sidecar != nil {
		if sidecar.ID != "" {
			f.fail(sidecar.line, "a sidecar_service takes its ID from its service; remove its id")
		}
		if sidecar.sidecar() != nil {
			f.fail(sidecar.sidecar().line, "a sidecar_service cannot have a sidecar_service; remove this one")
		}
		id = registry.SidecarID(id)
		ids = append(ids, f.prepareService(sidecar, id)...)
		if len(sidecar.Checks) == 0 {
			tcp, alias := defaultChecks(id)
			ids = append(ids, declaredID{tcp, sidecar.line}, declaredID{alias, sidecar.line})
		}
	}
	f.declare(s, ids)
}

func (s *service) sidecar() *service {
	if s.Connect == nil {
		return nil
	}
	return s.Connect.SidecarService
}

// prepareService makes s mean to the API what it means to Consul's config
// loader. It returns the IDs of the service and of its checks.
func (f *file) prepareService(s *service, id string) []declaredID {
	kinds := []string{"connect-proxy", "mesh-gateway", "terminating-gateway", "ingress-gateway", "api-gateway"}
	switch {
	case s.Kind == "" || s.Kind == "typical": // the API would store that word
		s.Kind = ""
	case !slices.Contains(kinds, s.Kind):
		f.fail(s.line, "this service's kind is none of %s; correct it, or remove the key for a plain service",
			strings.Join(kinds, ", "))
	}
	// Consul loads these from a file, but neither its API nor its catalog takes them.
	// Without an address a service has the node's, and a sidecar its service's.
	if slices.Contains([]string{"0.0.0.0", "::", "[::]"}, s.Address) {
		s.Address = ""
	}
	if w := s.Weights; w != nil {
		w.Passing, w.Warning = cmp.Or(w.Passing, new(1)), cmp.Or(w.Warning, new(1))
	}
	if s.SocketPath != "" && (s.Address != "" || s.Port != 0) {
		f.fail(s.line, "this service has both a socket_path and an address or port; keep one")
	}
	// A file numbers "check" after "checks"; the API would number it first.
	s.Checks = append(s.Checks, s.Check...)
	ids := []declaredID{{registry.ServiceKey(id), s.line}}
	for i := range s.Checks {
		c := &s.Checks[i]
		f.prepareCheck(c)
		c.CheckID, c.ID = cmp.Or(c.ID, c.CheckID), ""
		c.ServiceID, c.Namespace, c.Partition = "", "", "" // the service decides these
		checkID := cmp.Or(c.CheckID, registry.NumberedCheckID(id, i, len(s.Checks)))
		ids = append(ids, declaredID{registry.CheckKey(checkID), c.line})
	}
	return ids
}

// defaultChecks names the TCP and the alias check that the agent gives to a sidecar that declares none.
func defaultChecks(sidecarID string) (tcp, alias registry.Key) {
	return registry.CheckKey(registry.NumberedCheckID(sidecarID, 0, 2)),
		registry.CheckKey(registry.NumberedCheckID(sidecarID, 1, 2))
}

func (f *file) declareCheck(c *check) {
	// A name such as "probe of http://host" would give an ID that can never be deregistered.
	c.ID, c.CheckID = cmp.Or(c.ID, c.CheckID, addressable(c.Name)), ""
	c.Name = cmp.Or(c.Name, c.ID) // the API requires a name
	if c.ID == "" {
		f.fail(c.line, `this check has neither name nor id; add name = "..."`)
		return
	}
	f.prepareCheck(c)
	f.declare(c, []declaredID{{registry.CheckKey(c.ID), c.line}})
}

// prepareCheck adds a file's default, and catches the common mistakes here, where
// the line is known. The agent checks the rest.
func (f *file) prepareCheck(c *check) {
	c.OutputMaxSize = cmp.Or(c.OutputMaxSize, new(fileOutputMaxSize))
	probes := len(c.ScriptArgs) > 0 || cmp.Or(c.HTTP, c.TCP, c.UDP, c.GRPC, c.H2PING, c.OSService) != ""
	alias := cmp.Or(c.AliasNode, c.AliasService) != ""
	switch {
	case c.Interval.positive() && c.TTL.positive():
		f.fail(c.line, "this check has both an interval and a ttl; keep one")
	case alias && (probes || c.TTL.positive()):
		f.fail(c.line, "an alias check cannot also have a target or a ttl; make it two checks")
	case probes && !c.Interval.positive():
		f.fail(c.line, `this check needs an interval above zero, such as interval = "10s"`)
	case !probes && !alias && !c.TTL.positive():
		f.fail(c.line, "this check has nothing to check; give it a ttl, or a target such as http, tcp or args")
	}
	if c.Status == "unknown" { // the API refuses it; with no status a check starts critical
		c.Status = ""
	}
	if !slices.Contains([]string{"", "passing", "warning", "critical"}, c.Status) {
		f.fail(c.line, `this check's status must be "passing", "warning" or "critical", since the agent's API takes no other`)
	}
	if c.ID != "" && c.CheckID != "" {
		f.fail(c.line, "this check has both an id and a check_id; keep one")
	}
}
