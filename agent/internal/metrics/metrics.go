// Package metrics is what the daemon shows to Prometheus: counters that the loop feeds,
// and gauges that are read at each scrape. No label holds text from Consul.
package metrics

import (
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"regkeep/agent/control"
	"regkeep/agent/gateway"
	"regkeep/agent/internal/health"
	"regkeep/agent/internal/tokenset"
	"regkeep/reconcile"
	"regkeep/reconcile/orphan"
	"regkeep/reconcile/report"
	"regkeep/tokens/problem"
	"regkeep/tokens/rolename"
	"regkeep/tokens/wait"
)

// Gauges is how the daemon stands at one scrape.
type Gauges struct {
	Version       string
	Ready, DryRun bool
	LastSync      time.Time
	RealTime      *bool // nil without a race guard
	Entries       []report.EntryStatus
	Proxies       []control.ProxyStatus
	Orphans       []*orphan.Orphan
	Problems      []problem.Problem
	Keepers       []tokenset.Keeper
}

// Metrics is safe for concurrent use.
type Metrics struct {
	read     func() Gauges
	registry *prometheus.Registry

	moves, repairs prometheus.Counter
	deletes        *prometheus.CounterVec
}

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("regkeep_"+name, help, labels, nil)
}

// New returns the metrics. read is called at each scrape.
func New(read func() Gauges) *Metrics {
	counter := func(name, help string) prometheus.CounterOpts {
		return prometheus.CounterOpts{Namespace: "regkeep", Name: name, Help: help}
	}
	m := &Metrics{
		read: read, registry: prometheus.NewRegistry(),
		moves:   prometheus.NewCounter(counter("moves_total", "Units moved to the current token.")),
		repairs: prometheus.NewCounter(counter("repairs_total", "Catalog writes that mended drift.")),
		deletes: prometheus.NewCounterVec(counter("deletes_total", "Orphans removed."), []string{"kind"}),
	}
	for _, kind := range daemonKinds() {
		m.deletes.WithLabelValues(string(kind))
	}
	m.registry.MustRegister(m.moves, m.repairs, m.deletes, m,
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return m
}

func daemonKinds() []orphan.Kind {
	return []orphan.Kind{orphan.CatalogOnly, orphan.DeadAlloc, orphan.ParentlessSidecar}
}

// Register adds the metrics of another part.
func (m *Metrics) Register(c prometheus.Collector) { m.registry.MustRegister(c) }

// Handler serves the metrics.
func (m *Metrics) Handler() http.Handler {
	return promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4, DisableCompression: true})
}

// Count adds what one step did.
func (m *Metrics) Count(step reconcile.Report) {
	m.moves.Add(float64(step.Moves))
	m.repairs.Add(float64(step.Repairs))
	for _, o := range step.Orphans {
		if o.Result == orphan.Removed {
			m.deletes.WithLabelValues(string(o.Kind)).Inc()
		}
	}
}

// Describe sends nothing, which tells the registry that the gauges come and go.
func (m *Metrics) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector.
func (m *Metrics) Collect(out chan<- prometheus.Metric) {
	gauge, status := gaugeTo(out), m.read()
	gauge(describe("build_info", "The running version.", "version"), 1, status.Version)
	gauge(describe("ready", "1 if the tokens are valid, and the last full sync read agent and catalog."), number(status.Ready))
	gauge(describe("dry_run", "1 if nothing is written to Consul."), number(status.DryRun))
	gauge(describe("last_good_pass_timestamp_seconds", "When agent and catalog were last both read; 0 for never."), float64(max(0, status.LastSync.Unix())))
	if status.RealTime != nil {
		gauge(describe("race_guard_real_time", "1 if the race guard has real-time priority."), number(*status.RealTime))
	}

	for _, state := range report.States() {
		entries := count(status.Entries, func(e report.EntryStatus) bool { return e.State == state })
		gauge(describe("entries", "Services and node-level checks.", "state"), entries, string(state))
	}
	gauge(describe("drift_entries", "Entries whose catalog rows differ from the agent, whatever their state."),
		count(status.Entries, func(e report.EntryStatus) bool { return e.Drift }))
	gauge(describe("unprotected_entries", "Entries that regkeep would not move."), count(status.Entries, report.EntryStatus.Unprotected))
	for _, way := range []string{string(gateway.ByKey), string(gateway.ByExtension), string(gateway.ByOwnToken), control.NoStream} {
		gauge(describe("proxies", "Proxies and gateways of the mesh, by their stream through the gateway.", "stream"),
			count(status.Proxies, func(p control.ProxyStatus) bool { return p.Stream == way }), way)
	}
	gauge(describe("proxies_at_risk", "Proxies that a rotation may cut off."),
		count(status.Proxies, func(p control.ProxyStatus) bool { return p.AtRisk }))
	for _, kind := range daemonKinds() {
		left := count(status.Orphans, func(o *orphan.Orphan) bool { return o.Kind == kind && o.Result != orphan.Waiting })
		gauge(describe("orphans", "Orphans past their grace that are still in the catalog.", "kind"), left, string(kind))
	}
	codes := health.Codes(status.Problems)
	gauge(describe("delete_cap_reached", "1 while -max-deletes holds deletes back."), number(problem.MaxDeletes.In(status.Problems)))
	gauge(describe("problems", "Problems in regkeep status."), float64(len(status.Problems)))
	for _, code := range codes {
		gauge(describe("problem", "1 for each kind of problem that is present.", "code"), 1, code)
	}

	collectTokens(out, status)
}

// collectTokens sends what is known of each named token.
func collectTokens(out chan<- prometheus.Metric, status Gauges) {
	gauge := gaugeTo(out)
	type entryLabels struct{ role, state string }
	type problemLabels struct{ role, code string }
	entries, problems := map[entryLabels]float64{}, map[problemLabels]bool{}
	for _, e := range status.Entries {
		entries[entryLabels{rolename.Block(e.Role), string(e.State)}]++
	}
	for labels, n := range entries {
		if labels.role != "" {
			gauge(describe("token_entries", "Entries that belong on the named token in the label role; absent if there are none.", "role", "state"), n, labels.role, labels.state)
		}
	}
	for _, p := range status.Problems {
		if labels := (problemLabels{rolename.Block(p.Role), string(p.Code)}); p.Role != "" && !problems[labels] {
			problems[labels] = true
			gauge(describe("token_problem", "1 for each kind of problem that one token has.", "role", "code"), 1, labels.role, labels.code)
		}
	}
	for block, sum := range sumKeepers(status.Keepers) {
		if sum.inSettings || sum.retiring > 0 {
			gauge(describe("tokens_retiring", "Replaced tokens that are not yet revoked.", "role"), float64(sum.retiring), block)
		}
		if !sum.inSettings {
			continue
		}
		gauge(describe("token_valid", "1 if the named token in the label role is there, and is not known to be dead.", "role"), number(!sum.invalid), block)
		if !sum.expires.IsZero() {
			gauge(describe("token_expiry_seconds", "Time left on the current token; absent if unknown.", "role"), time.Until(sum.expires).Seconds(), block)
		}
		if sum.services > 0 {
			gauge(describe("service_tokens", "Services that have a token of their own.", "role"), float64(sum.services), block)
			continue // a sum of rotations would fall when a service leaves
		}
		out <- prometheus.MustNewConstMetric(describe("rotations_total", "Times that the current token was replaced.", "role"),
			prometheus.CounterValue, float64(sum.rotations), block)
	}
}

// blockSum is how the tokens of one name stand. The names of services are not for labels.
type blockSum struct {
	inSettings, invalid           bool
	retiring, rotations, services int
	expires                       time.Time // the first
}

func sumKeepers(keepers []tokenset.Keeper) map[string]blockSum {
	sums := map[string]blockSum{}
	for _, k := range keepers {
		state, sum := k.State(), sums[k.Settings.Name]
		sum.retiring += len(state.Retiring)
		if !k.Former && k.Wanted() {
			sum.inSettings, sum.invalid, sum.rotations = true, sum.invalid || !state.Ready, state.Rotations
			sum.services += int(number(k.OfService()))
		}
		sum.expires = wait.Earliest(sum.expires, state.Expires)
		sums[k.Settings.Name] = sum
	}
	return sums
}

func gaugeTo(out chan<- prometheus.Metric) func(desc *prometheus.Desc, value float64, labels ...string) {
	return func(desc *prometheus.Desc, value float64, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
	}
}

func count[T any](items []T, match func(T) bool) (n float64) {
	for _, item := range items {
		n += number(match(item))
	}
	return n
}

func number(b bool) float64 {
	if b {
		return 1
	}
	return 0
}
