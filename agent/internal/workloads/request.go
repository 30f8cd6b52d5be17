package workloads

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"unicode"

	"github.com/hashicorp/consul/api"

	"regkeep/registry"
)

// request is what a write to the agent's API touches.
type request struct {
	// serviceID is the service that it is about. It is empty if only checkID is given.
	serviceID, checkID string
	// registers is set if it creates or replaces something.
	registers bool
	name      string   // of the service that it registers
	nests     bool     // that service has a sidecar in it
	checkIDs  []string // of the checks that it registers
	// refersTo has the IDs of the services that its proxies and alias checks are for.
	refersTo []string
	// writes has the names of the services that it registers, and of those that its proxies stand for.
	writes  []string
	proxies []registry.Proxy
}

// serviceIDs lists the services that a request writes.
func (r request) serviceIDs() []string {
	if r.nests {
		return []string{r.serviceID, registry.SidecarID(r.serviceID)}
	}
	return []string{r.serviceID}
}

var errOther = errors.New("not a write to one service")

// parse takes the path and the body of a PUT.
func parse(path string, body []byte) (request, error) {
	rest, _ := strings.CutPrefix(path, "/v1/agent/")
	kind, rest, _ := strings.Cut(rest, "/")
	verb, id, _ := strings.Cut(rest, "/")
	switch action := kind + " " + verb; {
	case id == "" && action == "service register":
		return parseService(body)
	case id == "" && action == "check register":
		return parseCheck(body)
	case id == "":
	case action == "service deregister", action == "service maintenance":
		return request{serviceID: id}, nil
	case action == "check update", action == "check pass", action == "check warn", action == "check fail", action == "check deregister":
		return request{checkID: id}, nil
	}
	return request{}, errOther
}

type service struct {
	ID, Name, Kind string
	Check          json.RawMessage
	Checks         []json.RawMessage
	Proxy, Connect json.RawMessage
}

type check struct{ ID, CheckID, Name, ServiceID, AliasNode, AliasService string }

func parseService(body []byte) (request, error) {
	var parent, sidecar service
	var connect struct{ SidecarService *json.RawMessage }
	if err := decode(body, &parent); err != nil || parent.Name == "" {
		return request{}, errOther
	}
	r := request{serviceID: cmp.Or(parent.ID, parent.Name), registers: true, name: parent.Name}
	if errors.Join(r.addParts(r.serviceID, parent), decode(parent.Connect, &connect)) != nil {
		return request{}, errOther
	}
	if connect.SidecarService == nil {
		return r, nil
	}
	id, name := registry.SidecarID(r.serviceID), registry.SidecarID(r.name)
	if decode(*connect.SidecarService, &sidecar) != nil {
		return request{}, errOther
	}
	sidecar.Name, sidecar.Kind = cmp.Or(sidecar.Name, name), cmp.Or(sidecar.Kind, "connect-proxy")
	if cmp.Or(sidecar.ID, id) != id || sidecar.Name != name || r.addParts(id, sidecar) != nil {
		return request{}, errOther
	}
	r.nests = true
	return r, nil
}

// addParts notes what a service, its proxy and its checks touch.
func (r *request) addParts(id string, s service) error {
	r.writes = append(r.writes, s.Name)
	if err := r.addProxy(s); err != nil {
		return err
	}
	// Consul names a check without an ID after its service, and numbers several. A sidecar gets two by default.
	r.checkIDs = append(r.checkIDs, "service:"+id)
	for i := range max(len(s.Checks)+1, 2) {
		r.checkIDs = append(r.checkIDs, fmt.Sprintf("service:%s:%d", id, i+1))
	}
	for _, raw := range append(s.Checks, s.Check) {
		var c check
		if err := decode(raw, &c); err != nil || c.AliasNode != "" {
			return errOther
		}
		r.refer(c.AliasService)
		if c.CheckID != "" {
			r.checkIDs = append(r.checkIDs, c.CheckID)
		}
	}
	return nil
}

// addProxy notes what a proxy stands for and reads. Consul lets a proxy redirect the checks
// of whichever service ID it names.
func (r *request) addProxy(s service) error {
	var settings struct {
		DestinationServiceID, DestinationServiceName, Mode string
		Upstreams                                          []json.RawMessage
	}
	if err := decode(s.Proxy, &settings); err != nil {
		return err
	}
	r.refer(settings.DestinationServiceID)
	if s.Kind == "" {
		return nil // Consul then makes no use of the rest
	}
	if settings.DestinationServiceName != "" {
		r.writes = append(r.writes, settings.DestinationServiceName)
	}
	p := registry.Proxy{Kind: s.Kind, Unlisted: settings.Mode == registry.TransparentMode}
	for _, raw := range settings.Upstreams {
		var u struct{ DestinationType, DestinationName, DestinationPeer string }
		if err := decode(raw, &u); err != nil {
			return err
		}
		if u.DestinationType == "prepared_query" || u.DestinationPeer != "" || u.DestinationName == "*" {
			p.Unlisted = true
		} else {
			p.Upstreams = append(p.Upstreams, u.DestinationName)
		}
	}
	r.proxies = append(r.proxies, p)
	return nil
}

// reserved reports whether a check's ID is one that Consul gives a meaning. While a check has
// a maintenance ID, maintenance mode cannot be enabled. The catalog ignores case.
func reserved(checkID string) bool {
	id := strings.ToLower(checkID)
	return id == strings.ToLower(registry.SerfCheckID) || id == api.NodeMaint ||
		strings.HasPrefix(id, api.ServiceMaintPrefix)
}

func (r *request) refer(serviceID string) {
	if serviceID != "" {
		r.refersTo = append(r.refersTo, serviceID)
	}
}

func parseCheck(body []byte) (request, error) {
	var c check
	if err := decode(body, &c); err != nil || c.ServiceID == "" || c.AliasNode != "" {
		return request{}, errOther
	}
	r := request{serviceID: c.ServiceID, registers: true, checkIDs: []string{cmp.Or(c.ID, c.Name)}}
	if c.CheckID != "" { // Consul's own client sends it too
		r.checkIDs = append(r.checkIDs, c.CheckID)
	}
	r.refer(c.AliasService)
	return r, nil
}

// decode reads one object, which may be absent. It refuses what Consul might read in another way:
// a key that is repeated, that is not ASCII, or that has an underscore, as Consul's other spellings do.
func decode[T any](raw json.RawMessage, into *T) error {
	if len(raw) == 0 {
		return nil
	}
	if err := json.Unmarshal(raw, into); err != nil {
		return err
	}
	decoder, seen := json.NewDecoder(bytes.NewReader(raw)), map[string]bool{}
	if _, err := decoder.Token(); err != nil { // the opening brace, or null
		return err
	}
	for decoder.More() {
		token, err := decoder.Token()
		key, _ := token.(string)
		if err != nil || seen[strings.ToLower(key)] || strings.ContainsFunc(key, func(r rune) bool { return r == '_' || r > unicode.MaxASCII }) {
			return errOther
		}
		seen[strings.ToLower(key)] = true
		if err := decoder.Decode(new(json.RawMessage)); err != nil {
			return err
		}
	}
	return nil
}
