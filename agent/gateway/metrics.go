package gateway

import "github.com/prometheus/client_golang/prometheus"

// outcome is the way that a request went.
type outcome string

const (
	lent        outcome = "lent"        // Consul answered it under the current token
	extended    outcome = "extended"    // Consul answered it under a service's token, in place of an expired one
	passed      outcome = "passed"      // Consul answered it as it came
	refused     outcome = "refused"     // by a rule or a size limit
	busy        outcome = "busy"        // no slot in the budget
	unavailable outcome = "unavailable" // no token, or no key
	failed      outcome = "failed"      // Consul gave no answer
	abandoned   outcome = "abandoned"   // the caller left first
)

const metricPrefix = "regkeep_gateway_"

type counts struct {
	requests             *prometheus.CounterVec
	retries, streamMoves prometheus.Counter
}

func newCounts() counts {
	c := counts{
		requests: prometheus.NewCounterVec(prometheus.CounterOpts{Name: metricPrefix + "requests_total", Help: "Requests to the gateway."}, []string{"outcome"}),
		retries:  prometheus.NewCounter(prometheus.CounterOpts{Name: metricPrefix + "retries_total", Help: "Requests sent again under a newer token."}),
		streamMoves: prometheus.NewCounter(prometheus.CounterOpts{
			Name: metricPrefix + "stream_moves_total", Help: "Streams that were ended so that they come back on a newer token.",
		}),
	}
	for _, o := range []outcome{lent, extended, passed, refused, busy, unavailable, failed, abandoned} {
		c.requests.WithLabelValues(string(o))
	}
	return c
}

// Describe implements prometheus.Collector.
func (g *Gateway) Describe(out chan<- *prometheus.Desc) { prometheus.DescribeByCollect(g, out) }

// Collect implements prometheus.Collector.
func (g *Gateway) Collect(out chan<- prometheus.Metric) {
	g.counts.requests.Collect(out)
	g.counts.retries.Collect(out)
	g.counts.streamMoves.Collect(out)
	gauge := func(name, help string, value int) {
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc(metricPrefix+name, help, nil, nil), prometheus.GaugeValue, float64(value))
	}
	open, _ := g.http.conns.Count()
	gauge("connections", "Open connections from callers.", open)
	gauge("upstream_requests", "Requests open at the Consul agent.", int(g.budget.all.taken.Load()))
	gauge("blocking_queries", "Blocking queries and streams open at the Consul agent.", int(g.budget.blocking.taken.Load()))
	keys, valid := 0, 1
	for _, file := range g.readKeys() {
		keys += len(file.keys)
		if file.err != nil {
			valid = 0
		}
	}
	gauge("keys", "Keys in force.", keys)
	gauge("key_file_valid", "1 if every key file can be used.", valid)
}
