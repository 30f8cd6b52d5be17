package workloads

import (
	"fmt"
	"testing"

	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/nomad"
	"regkeep/tokens/secret"
)

func (w *world) storeProxy(t *testing.T, id, destination string) {
	t.Helper()
	const file = `{"Service": {"ID": %q, "Service": %q, "Kind": "connect-proxy", "Proxy": {"DestinationServiceName": %q}}}`
	entry, err := registry.ParseEntry(registry.ServiceKey("").Kind, fmt.Appendf(nil, file, id, registry.SidecarID(destination), destination))
	if err != nil {
		t.Fatal(err)
	}
	w.store(entry)
}

func TestAnExtendedTokenGetsOnlyItsOwnProxy(t *testing.T) {
	sidecar := registry.SidecarID(webID)
	for name, c := range map[string]struct {
		change  func(*world)
		proxyID string
		lent    bool
	}{
		"its sidecar":           {func(*world) {}, sidecar, true},
		"Nomad cannot be asked": {func(w *world) { w.status = "" }, sidecar, true},
		"it is a gateway": {func(w *world) {
			w.store(&registry.Entry{Key: registry.ServiceKey(webID), Name: "web", Proxy: registry.Proxy{Kind: "ingress-gateway"}})
		}, webID, true},
		"another instance's":        {func(w *world) { w.storeProxy(t, "other", "web") }, "other", false},
		"it is no proxy":            {func(*world) {}, webID, false},
		"the agent lacks it":        {func(w *world) { delete(w.files, registry.ServiceKey(sidecar)) }, sidecar, false},
		"it stands for another":     {func(w *world) { w.storeProxy(t, sidecar, "db") }, sidecar, false},
		"it lacked the right":       {func(w *world) { w.record.Had = nil }, sidecar, false},
		"it was revoked":            {func(w *world) { w.leaked = true }, sidecar, false},
		"the controller saw it end": {func(w *world) { w.record.Services[0].Ended = true }, sidecar, false},
		"Nomad says it has ended":   {func(w *world) { w.status = nomad.Failed }, sidecar, false},
		"the settings changed":      {func(w *world) { w.dropped = true }, sidecar, false},
	} {
		w := newWorld(consul.WriteOn("web"), consul.WriteOn("db"))
		w.storeProxy(t, sidecar, "web")
		c.change(w)
		if _, err := w.node().RoleForProxy(t.Context(), secret.New("expired"), c.proxyID, true); (err == nil) != c.lent {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestAnExtendedTokenAsksOnlyAboutItsOwnIntentions(t *testing.T) {
	node := newWorld(consul.WriteOn("web"), consul.WriteOn("db")).node()
	for name, lent := range map[string]bool{"web": true, "db": false, "": false} {
		if _, err := node.RoleForCheck(secret.New("expired"), name); (err == nil) != lent {
			t.Errorf("%q: got %v", name, err)
		}
	}
	if _, err := newWorld().node().RoleForCheck(secret.New("expired"), "web"); err == nil {
		t.Error("it may ask without the right")
	}
}
