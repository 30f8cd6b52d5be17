package orphan

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/nomad"
)

// world is the truth about one node. The planner sees only what a view shows of it.
type world struct {
	things      []*thing
	external    bool   // the node has no agent
	nomadStatus string // of the node
	rival       bool   // a second Nomad cluster also runs on it
	rules       scope.Rules
}

// thing is a service or a check.
type thing struct {
	id, name  string
	check     bool
	parent    *thing // of a sidecar or a service's check
	alloc     *alloc
	held      bool // by the node's agent
	inCatalog bool
	shouted   bool // the catalog has its ID in capitals
	status    string
	excluded  bool
	port      int    // of a Nomad client's own service
	output    string // of its check
}

type alloc struct {
	id, status string // no status if Nomad has collected it
	rivals     bool   // it belongs to the other cluster
}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func oneIn(r *rand.Rand, n int) bool { return r.IntN(n) == 0 }

func newWorld(r *rand.Rand) *world {
	w := &world{external: oneIn(r, 12), rival: oneIn(r, 5), rules: scope.Rules{Grace: time.Second, IncludeLost: oneIn(r, 3)},
		nomadStatus: pick(r, "ready", "ready", "ready", "down", "disconnected", "initializing")}
	add := func(t thing) *thing {
		t.held, t.inCatalog, t.shouted = !oneIn(r, 3), !oneIn(r, 6), oneIn(r, 8)
		if t.check && t.parent != nil {
			t.held, t.inCatalog = t.held && t.parent.held, t.inCatalog && t.parent.inCatalog
		}
		t.status = pick(r, "passing", "warning", "critical")
		w.things = append(w.things, &t)
		return &t
	}
	for i := range 1 + r.IntN(6) {
		service := add(thing{id: fmt.Sprint("service-", i), name: pick(r, "web", "db", "api")})
		if oneIn(r, 2) {
			service.alloc = &alloc{id: fmt.Sprintf("%08x-aaaa-bbbb-cccc-%012x", r.Uint32(), i), rivals: w.rival && oneIn(r, 2),
				status: pick(r, "running", "running", "pending", "unknown", "lost", "complete", "failed", "")}
			service.id = "_nomad-task-" + service.alloc.id + "-app-http"
		}
		service.excluded = oneIn(r, 10)
		if service.excluded {
			w.rules.Exclude = append(w.rules.Exclude, service.id)
		}
		if oneIn(r, 2) {
			add(thing{id: fmt.Sprint("check-", i), name: service.name, check: true, parent: service, excluded: service.excluded})
		}
		if oneIn(r, 3) {
			sidecar := add(thing{id: service.id + "-sidecar-proxy", name: "proxy", parent: service,
				alloc: service.alloc, excluded: service.excluded})
			if oneIn(r, 5) { // an excluded sidecar protects its service
				w.rules.Exclude = append(w.rules.Exclude, sidecar.id)
				sidecar.inCatalog, sidecar.excluded, service.excluded = true, true, true
			}
		}
	}
	w.addNomadClient("ours", ourPort, "passing", "ours answers")
	if w.rival {
		w.addNomadClient("rival", 2, "passing", "the rival answers")
	}
	if oneIn(r, 4) {
		w.addNomadClient("moved", 3, "critical", "nobody answers")
	}
	if oneIn(r, 4) {
		w.addNomadClient("moved-on-every-address", 4, "passing", "ours answers")
	}
	add(thing{id: "disk", check: true})
	w.things = append(w.things, &thing{id: "consul", name: "consul", inCatalog: true, excluded: true})
	return w
}

const ourPort = 1

func (w *world) addNomadClient(id string, port int, status, output string) {
	service := &thing{id: "_nomad-client-" + id, name: "nomad-client", held: true, inCatalog: true, port: port}
	w.things = append(w.things, service, &thing{
		id: "check-of-" + id, name: service.name, check: true, parent: service, held: true, inCatalog: true,
		status: status, output: output,
	})
}

// mustStay says, from the truth alone, whether deleting a thing would be wrong.
func (w *world) mustStay(t *thing) bool {
	if w.external || t.excluded {
		return true
	}
	if !t.held || t.alloc == nil {
		return t.held
	}
	if t.parent != nil && !t.parent.held {
		return false
	}
	switch t.alloc.status {
	case "complete", "failed":
		return false
	case "lost":
		return !w.rules.IncludeLost
	case "": // on a node that Nomad cannot reach, it may run on
		return w.nomadStatus != "ready" && (w.nomadStatus != "down" || !w.rules.IncludeLost)
	}
	return true
}

// view is a set of ways in which the truth is hidden.
type view uint

const (
	remote view = 1 << iota // the agent is not asked
	noDataDir
	reloadAtFirst // one reading falls into a reload
	reloadAtLast
	listsNoServices
	lookupsFail
	deniesWeb
	deniesProxy
	deniesNomadClients
	deniesNodeChecks
	deniesNode
	catalogLags // it lacks the database's rows
	noNomad
	nomadFails
	nomadDeniesNodes
	nomadHidesSome
	wrongNomad
	hidings = iota
)

func (v view) has(hiding view) bool { return v&hiding != 0 }

func (v view) denies(t *thing) bool {
	return v.has(map[string]view{"web": deniesWeb, "proxy": deniesProxy, "nomad-client": deniesNomadClients}[t.name])
}

// deniesServices has the hidings that Consul owns up to when it is asked.
const deniesServices = listsNoServices | deniesWeb | deniesProxy | deniesNomadClients

func (v view) sight() sight {
	if v.has(deniesServices) {
		return sight{level: consul.SeesPart}
	}
	return sight{level: consul.SeesAll}
}

const readings = 4

var errHidden = errors.New("hidden")

func (w *world) rows(keep func(*thing) bool, spell func(*thing) string) (services []*registry.Service, checks []*registry.Check) {
	for _, t := range w.things {
		parent := ""
		if t.parent != nil {
			parent = t.parent.id
		}
		switch {
		case !keep(t):
		case t.check:
			checks = append(checks, &registry.Check{
				ID: spell(t), Status: t.status, ServiceID: parent, ServiceName: t.name,
				Raw: fmt.Appendf(nil, `{"Output":%q}`, t.output),
			})
		default:
			service := &registry.Service{ID: spell(t), Name: t.name, Address: "127.0.0.1", Port: t.port}
			service.Proxy.DestinationServiceID = parent
			services = append(services, service)
		}
	}
	return services, checks
}

func (w *world) observe(v view, reading int) *node.Observation {
	services, checks := w.rows(
		func(t *thing) bool { return t.inCatalog && !v.denies(t) && (t.name != "db" || !v.has(catalogLags)) },
		func(t *thing) string {
			if t.shouted && (t.check || t.parent == nil) {
				return strings.ToUpper(t.id)
			}
			return t.id
		})
	if !w.external {
		checks = append(checks, &registry.Check{ID: "serfHealth", Status: "passing"})
	}
	s := &node.Observation{Now: time.Unix(int64(1+reading), 0), Node: "n", Catalog: &registry.Catalog{View: registry.NewView(services, checks)}}
	if !v.has(deniesNode) {
		s.Catalog.Node = &registry.Node{Name: "n"}
	}
	if !v.has(remote) {
		s.Local = w.agent(v, reading == 0 && v.has(reloadAtFirst) || reading == readings-1 && v.has(reloadAtLast))
	}
	if !v.has(noNomad) {
		s.Nomad = w.nomadReport(v)
	}
	return s
}

func (w *world) agent(v view, reloading bool) *node.Local {
	services, checks := w.rows(func(t *thing) bool {
		nodeCheck := t.check && t.parent == nil
		return t.held && !reloading && !v.denies(t) && (nodeCheck && !v.has(deniesNodeChecks) || !nodeCheck && !v.has(listsNoServices))
	}, func(t *thing) string { return t.id })
	l := &node.Local{Agent: registry.NewView(services, checks), SeesNode: !v.has(deniesNodeChecks),
		OnDisk: map[registry.Key]bool{}, Absent: map[string]error{}}
	for _, t := range w.things {
		key := registry.ServiceKey(t.id)
		if t.check {
			key = registry.CheckKey(t.id)
		}
		l.OnDisk[key.Folded()] = t.held && !v.has(noDataDir)
		for _, id := range []string{t.id, strings.ToUpper(t.id)} {
			switch {
			case v.has(lookupsFail), t.held && !reloading && v.denies(t):
				l.Absent[id] = errHidden
			case !t.held || reloading:
				l.Absent[id] = nil
			}
		}
	}
	return l
}

func (w *world) nomadReport(v view) *nomad.NodeReport {
	said := &nomad.NodeReport{Allocations: map[string]nomad.Answer{}}
	if v.has(nomadFails | nomadDeniesNodes) {
		said.NodeErr = errHidden
	} else if !v.has(wrongNomad) {
		said.Nodes = []nomad.Node{{Status: w.nomadStatus, HTTPAddr: fmt.Sprint("127.0.0.1:", ourPort)}}
	}
	for _, t := range w.things {
		switch a := t.alloc; {
		case a == nil:
		case v.has(nomadFails), v.has(nomadHidesSome) && a.id < "8":
			said.Allocations[a.id] = nomad.Answer{Err: errHidden}
		case v.has(wrongNomad), a.rivals, a.status == "":
			said.Allocations[a.id] = nomad.Answer{Status: nomad.NotFound}
		default:
			said.Allocations[a.id] = nomad.Answer{Status: a.status}
		}
	}
	return said
}
