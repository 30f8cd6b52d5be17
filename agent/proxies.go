package agent

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"regkeep/agent/control"
	"regkeep/agent/gateway"
	"regkeep/reconcile/report"
	"regkeep/registry/consul"
	"regkeep/tokens/problem"
	"regkeep/tokens/rolename"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

const (
	lookAtProxiesEvery = 3 * wait.Beat
	// connectsWithin is Envoy's longest pause between two tries.
	connectsWithin = 30 * time.Second
)

// proxyWatch remembers since when each proxy has been at risk, since one that is only reconnecting is no problem.
type proxyWatch struct {
	mu          sync.Mutex
	atRiskSince map[string]time.Time
}

// proxies describes each proxy and gateway among the entries. Without an xDS port no Envoy can be connected.
func (d *daemon) proxies(entries []report.EntryStatus) []control.ProxyStatus {
	list, settings := []control.ProxyStatus{}, d.settings()
	streams := map[string][]gateway.Stream{}
	if d.gateway != nil {
		for _, s := range d.gateway.Streams() {
			streams[s.Proxy] = append(streams[s.Proxy], s)
		}
	}
	servesEnvoy := d.reports.read().Self.XDS != consul.XDSPorts{}
	for _, e := range entries {
		if !e.Proxy {
			continue
		}
		p := control.ProxyStatus{ID: e.ID, Stream: control.NoStream}
		p.AtRisk = servesEnvoy && e.Role != "" && settings.NeedsStream(rolename.Block(e.Role))
		for i, s := range streams[e.ID] {
			if i == 0 || !p.AtRisk { // of two Envoys, the one at risk is shown
				p.Stream, p.Token, p.Since = string(s.Way), s.Token, s.Since
				p.AtRisk = s.Way == gateway.ByOwnToken && d.isOwnToken(s.Token)
			}
		}
		list = append(list, p)
	}
	return list
}

func (d *daemon) isOwnToken(token secret.Fingerprint) bool {
	role := d.log.Holders()[token].Role
	return role != "" && d.settings().Token(rolename.Block(role)).Kind != nil
}

// watchProxies runs until ctx ends.
func (d *daemon) watchProxies(ctx context.Context) {
	for wait.UntilBeat(ctx, lookAtProxiesEvery) {
		var proxies []control.ProxyStatus
		if d.reports.read().Self.XDS != (consul.XDSPorts{}) { // Otherwise none is at risk.
			proxies = d.proxies(d.controller.Entries())
		}
		w := &d.proxyWatch
		w.mu.Lock()
		since := map[string]time.Time{}
		for _, p := range proxies {
			if p.AtRisk {
				since[p.ID] = cmp.Or(w.atRiskSince[p.ID], time.Now())
			}
		}
		w.atRiskSince = since
		w.mu.Unlock()
	}
}

func (d *daemon) proxyProblems() []problem.Problem {
	w := &d.proxyWatch
	w.mu.Lock()
	defer w.mu.Unlock()
	var ids []string
	for id, since := range w.atRiskSince {
		if time.Since(since) >= connectsWithin {
			ids = append(ids, id)
		}
	}
	if len(ids) == 0 {
		return nil
	}
	slices.Sort(ids)
	return []problem.Problem{problem.New(problem.Proxy,
		"the proxy %s has no stream that outlives a rotation, so it gets no updates or will get none; %s",
		problem.Some(ids), d.settings().ProxyRemedy())}
}
