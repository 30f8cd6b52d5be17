package main

import (
	"cmp"
	"strconv"
	"strings"
)

// panel is one part of the Grafana dashboard. In its Query, JOB stands for the choice of regkeep's targets.
type panel struct {
	Title, Help, Query, Legend, Unit string

	Type                string
	X, Y, Width, Height int
}

// panels has a row of numbers that should all be zero, and then the graphs.
func (p *parameters) panels() []panel {
	numbers := []panel{
		{Title: "Daemons down", Help: "Targets that do not answer.", Query: "count(up{JOB}) - sum(up{JOB})"},
		{Title: "Nodes with a problem", Help: "Run regkeep status there.", Query: "sum(regkeep_problems{JOB} > bool 0)"},
		{Title: "Stranded entries", Help: "Their health may be frozen.", Query: `sum(regkeep_entries{JOB, state="stranded"})`},
		{Title: "Entries that drift", Help: "The catalog is wrong about them.", Query: "sum(regkeep_drift_entries{JOB})"},
		{Title: "Unprotected entries", Help: "regkeep would not move them.", Query: "sum(regkeep_unprotected_entries{JOB})"},
		{Title: "Proxies at risk", Help: "A rotation may cut them off.", Query: "sum(regkeep_proxies_at_risk{JOB})"},
	}
	graphs := []panel{
		{Title: "Problems", Help: "The runbook has each code.", Legend: "{{code}}",
			Query: "sum by (code) (regkeep_problem{JOB} or regkeep_token_problem{JOB})"},
		{Title: "Entries", Legend: "{{state}}", Query: "sum by (state) (regkeep_entries{JOB})"},
		{Title: "Time left of the token that ends first", Legend: "{{role}}", Unit: "s",
			Query: "min by (role) (regkeep_token_expiry_seconds{JOB})"},
		{Title: "Time since the oldest good pass", Legend: "oldest", Unit: "s",
			Query: "time() - min(regkeep_last_good_pass_timestamp_seconds{JOB} > 0)"},
		{Title: "Rotations in 5 minutes", Legend: "{{role}}", Query: "sum by (role) (increase(regkeep_rotations_total{JOB}[5m]))"},
		{Title: "Moves in 5 minutes", Legend: "moves", Query: "sum(increase(regkeep_moves_total{JOB}[5m]))"},
		{Title: "Deletes in 5 minutes", Legend: "{{kind}}", Query: "sum by (kind) (increase(regkeep_deletes_total{JOB}[5m]))"},
		{Title: "Orphans that stay", Legend: "{{kind}}", Query: "sum by (kind) (regkeep_orphans{JOB})"},
		{Title: "Requests to the gateway", Legend: "{{outcome}}", Unit: "reqps",
			Query: "sum by (outcome) (rate(regkeep_gateway_requests_total{JOB}[5m]))"},
		{Title: "Proxies by their stream", Legend: "{{stream}}", Query: "sum by (stream) (regkeep_proxies{JOB})"},
	}
	var all []panel
	top := 0
	place := func(panels []panel, kind string, width, height int) {
		const columns = 24
		for i, one := range panels {
			one.Query = strings.ReplaceAll(one.Query, "JOB", "job="+strconv.Quote(p.PrometheusJob))
			one.Type, one.Unit, one.Width, one.Height = kind, cmp.Or(one.Unit, "short"), width, height
			one.X, one.Y = i*width%columns, top+i*width/columns*height
			all = append(all, one)
		}
		top = all[len(all)-1].Y + height
	}
	place(numbers, "stat", 4, 4)
	place(graphs, "timeseries", 12, 8)
	return all
}
