package workloads

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"

	"regkeep/reconcile"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/registry/intent"
	"regkeep/registry/nomad"
	"regkeep/registry/rights"
	"regkeep/tokens/secret"
)

const (
	allocation = "0b1c2d3e-0000-4000-8000-000000000000"
	webID      = "_nomad-task-" + allocation + "-app-web-"
)

// world is a node on which a token of the service web is extended. Its agent is in a reload, and lists nothing.
type world struct {
	record intent.Workload
	files  registry.Set
	status string // of the allocation; "" if Nomad cannot be asked
	leaked bool
	// exclude and dropped are the settings: an exclusion, and a block that no longer extends.
	exclude scope.Globs
	dropped bool
}

func newWorld(had ...consul.Right) *world {
	w := &world{status: nomad.Running, files: registry.Set{}, record: intent.Workload{
		Digest:   intent.DigestOf(secret.New("expired")),
		Extended: true, Wanted: []consul.Right{consul.WriteOn("web")}, Had: had,
		Services: []intent.WorkloadService{{ID: webID, Name: "web", Role: "services/web"}},
	}}
	w.store(&registry.Entry{Key: registry.ServiceKey(webID), Name: "web"})
	w.store(&registry.Entry{Key: registry.CheckKey("ttl"), ServiceID: webID})
	w.store(&registry.Entry{Key: registry.CheckKey("proxy-ttl"), ServiceID: registry.SidecarID(webID)})
	return w
}

func (w *world) store(e *registry.Entry) { w.files[e.Key] = e }

func (w *world) ReadSome(datadir.Selection) (datadir.Contents, error) {
	return datadir.Contents{Entries: w.files}, nil
}

func (w *world) AgentView(context.Context, secret.Token) (*registry.View, error) {
	return registry.NewView(nil, nil), nil
}

func (w *world) Ask(context.Context, string, string, []string) *nomad.NodeReport {
	return &nomad.NodeReport{Allocations: map[string]nomad.Answer{allocation: {Status: w.status}}}
}

func (w *world) node() Node {
	token, log := secret.New("expired"), intent.InMemory()
	log.Workloads.Put(token.Fingerprint(), w.record)
	if w.leaked {
		log.Withdrawn.Put(token.Fingerprint(), intent.Withdrawal{})
	}
	return Node{
		Log: log, Files: w, Consul: w, Nomad: w, Exclude: w.exclude,
		Extends: func(intent.WorkloadService) bool { return !w.dropped },
		Reader:  func(context.Context) (secret.Token, consul.Self, error) { return secret.Token{}, consul.Self{}, nil },
	}
}

func (w *world) put(path, body string) error {
	_, err := w.node().RoleFor(context.Background(), secret.New("expired"), "/v1/agent/"+path, []byte(body))
	return err
}

func web(more string) string { return fmt.Sprintf(`{"ID": %q, "Name": "web" %s}`, webID, more) }

func withProxy(proxy string) string {
	return web(`, "Connect": {"SidecarService": {"Proxy": {` + proxy + `}}}`)
}

func TestARequestNeedsEachRightThatItUses(t *testing.T) {
	reads := func(kind string, wide bool, upstreams ...string) []consul.Right {
		return reconcile.ProxyUses(registry.Proxy{Kind: kind, Upstreams: upstreams, Unlisted: wide}, consul.Self{})
	}
	service, sidecar := []consul.Right{consul.WriteOn("web")}, []consul.Right{consul.WriteOn("web-sidecar-proxy")}
	both := slices.Concat(service, sidecar)
	named, wide := slices.Concat(both, reads("connect-proxy", false)), slices.Concat(both, reads("connect-proxy", true))
	const register = "service/register"
	for _, c := range []struct {
		path, body string
		uses       []consul.Right
	}{
		{"check/pass/ttl", "", service},
		{"check/pass/proxy-ttl", "", sidecar},
		{"service/deregister/" + webID, "", service},
		{register, web(""), service},
		{register, web(`, "Check": {"CheckID": "proxy-ttl"}`), both},
		{register, web(`, "Kind": "mesh-gateway"`), slices.Concat(service, reads("mesh-gateway", false))},
		{register, withProxy(""), named},
		{register, withProxy(`"DestinationServiceName": "db"`), append(slices.Clone(named), consul.WriteOn("db"))},
		{register, withProxy(`"Upstreams": [{"DestinationName": "db"}]`),
			slices.Concat(both, reads("connect-proxy", false, "db"))},
		{register, withProxy(`"Upstreams": [{"DestinationName": "*"}]`), wide},
		{register, withProxy(`"Upstreams": [{"DestinationName": "q", "DestinationType": "prepared_query"}]`), wide},
		{register, withProxy(`"Upstreams": [{"DestinationName": "db", "DestinationPeer": "p"}]`), wide},
		{register, withProxy(`"Mode": "transparent"`), wide},
	} {
		if err := newWorld(c.uses...).put(c.path, c.body); err != nil {
			t.Errorf("%s %s: with every right: %v", c.path, c.body, err)
		}
		for _, lacking := range c.uses {
			had := slices.DeleteFunc(slices.Clone(c.uses), func(r consul.Right) bool { return r == lacking })
			if _, refused := errors.AsType[*rights.LacksError](newWorld(had...).put(c.path, c.body)); !refused {
				t.Errorf("%s %s: it does not need %s", c.path, c.body, lacking.Rule())
			}
		}
	}
}

func TestAServiceOfAnotherNameUnderTheSameIDIsLeftAlone(t *testing.T) {
	w := newWorld(consul.WriteOn("web"))
	w.store(&registry.Entry{Key: registry.ServiceKey(webID), Name: "web-sidecar-proxy"})
	if w.put("service/deregister/"+webID, "") == nil {
		t.Error("it may be deregistered")
	}
}

func TestAnExtensionThatHasEndedOrWasWithdrawnGetsNothing(t *testing.T) {
	ended, leaked := newWorld(consul.WriteOn("web")), newWorld(consul.WriteOn("web"))
	ended.record.Services[0].Ended, leaked.leaked = true, true
	for i, w := range []*world{ended, leaked} {
		if err := w.put("check/pass/ttl", ""); !errors.Is(err, rights.ErrWithdrawn) {
			t.Errorf("case %d: got %v", i, err)
		}
	}
}

func TestAnIDThatTheAgentLacksReturnsOnlyWhileItsAllocationRuns(t *testing.T) {
	for status, want := range map[string][2]error{
		nomad.Running:  {nil, nil},
		"":             {nil, errNotRunning},
		"pending":      {nil, errNotRunning},
		"unknown":      {nil, errNotRunning},
		nomad.NotFound: {nil, errNotRunning}, // from a Nomad that does not know this node
		nomad.Complete: {errEnded, errEnded},
	} {
		w := newWorld(consul.WriteOn("web"), consul.WriteOn("web-sidecar-proxy"))
		w.status = status
		held, sidecar := w.put("service/register", web("")), w.put("service/register", withProxy(""))
		delete(w.files, registry.ServiceKey(webID))
		gone := w.put("service/register", web(""))
		if !errors.Is(held, want[0]) || !errors.Is(sidecar, want[1]) || !errors.Is(gone, want[1]) {
			t.Errorf("%q: a held ID gets %v, its absent sidecar %v, and an absent ID %v", status, held, sidecar, gone)
		}
	}
}

func TestConsulsOwnCheckIDsAreRefusedInEverySpelling(t *testing.T) {
	for _, id := range []string{
		"_node_maintenance", "_NODE_Maintenance", `\u005fnode_maintenance`, `_node_ma\u0130ntenance`,
		"_service_maintenance:db", "_Service_Maintenance:" + webID, "serfHealth", "SERFHEALTH",
	} {
		for _, c := range [][2]string{
			{"check/register", `{"ID": "%s", "Name": "c", "ServiceID": "` + webID + `"}`},
			{"check/register", `{"checkid": "%s", "Name": "c", "ServiceID": "` + webID + `"}`},
			{"check/register", `{"name": "%s", "ServiceID": "` + webID + `"}`},
			{"service/register", web(`, "Check": {"CheckID": "%s"}`)},
			{"service/register", web(`, "Checks": [{}, {"checkId": "%s"}]`)},
			{"service/register", web(`, "Connect": {"SidecarService": {"Checks": [{"CheckID": "%s"}]}}`)},
		} {
			body := fmt.Sprintf(c[1], id)
			if err := newWorld(consul.WriteOn("web")).put(c[0], body); !errors.Is(err, errReserved) {
				t.Errorf("%s: got %v", body, err)
			}
		}
	}
}

func TestANodeCheckIsNotReplacedDuringAReload(t *testing.T) {
	w := newWorld(consul.WriteOn("web"))
	w.store(&registry.Entry{Key: registry.CheckKey("disk")})
	if err := w.put("service/register", web(`, "Check": {"CheckID": "disk"}`)); !errors.Is(err, errOtherCheck) {
		t.Errorf("got %v", err)
	}
}

func TestAHeartbeatIsExtendedOnlyWhileEveryConditionHolds(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*world)
		want   error
	}{
		"all hold":                  {func(*world) {}, nil},
		"not extended yet":          {func(w *world) { w.record.Extended = false }, ErrNotExtended},
		"another digest":            {func(w *world) { w.record.Digest = "0123" }, ErrNotExtended},
		"excluded":                  {func(w *world) { w.exclude = scope.Globs{"_nomad-*"} }, errExcluded},
		"no longer in the settings": {func(w *world) { w.dropped = true }, errExcluded},
	} {
		w := newWorld(consul.WriteOn("web"))
		c.change(w)
		if err := w.put("check/pass/ttl", ""); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestARegistrationReachesNoOtherID(t *testing.T) {
	for _, body := range []string{
		`{"ID": "web-2", "Name": "web"}`,
		web(`, "Check": {"AliasService": "db"}`),
		withProxy(`"DestinationServiceID": "db"`),
		`{"ID": "` + registry.SidecarID(webID) + `", "Name": "web-sidecar-proxy", "Connect": {"SidecarService": {}}}`,
	} {
		if err := newWorld(consul.WriteOn("web")).put("service/register", body); !errors.Is(err, errOtherService) {
			t.Errorf("%s: got %v", body, err)
		}
	}
}
