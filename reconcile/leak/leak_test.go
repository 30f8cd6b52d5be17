package leak

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"regkeep/reconcile/scope"
	"regkeep/registry/consul"
	"regkeep/registry/nomad"
)

var now = time.Date(2030, 1, 10, 12, 0, 0, 0, time.UTC)

func ago(d time.Duration) time.Time { return now.Add(-d) }

const (
	day     = 24 * time.Hour
	allocID = "11111111-2222-3333-4444-555555555555"
)

func loginToken(requestedBy string, created time.Time) consul.Token {
	return consul.Token{
		Accessor: "accessor", AuthMethod: "nomad", Created: created,
		Description: fmt.Sprintf(`token created via login: {"requested_by":%q}`, requestedBy),
	}
}

func vaultToken(role string, created time.Time) consul.Token {
	return consul.Token{
		Accessor: "accessor", Created: created, Links: consul.Links{Policies: []consul.Link{{Name: "web"}}},
		Description: fmt.Sprintf("Vault %s approle %d", role, created.UnixNano()),
	}
}

// factsOf are whole, and have nothing that could hold a token.
func factsOf(tokens ...consul.Token) Facts {
	return Facts{
		TokenList: consul.TokenList{Tokens: tokens, Now: now}, MinAge: time.Hour,
		Logins: &Logins{
			Census:  &nomad.Census{Allocations: map[string]*nomad.Allocation{}},
			Methods: map[string]Method{"nomad": {Ours: true, Leeway: time.Minute}},
			Members: map[string]consul.Member{"up": {Alive: true}, "down": {}},
		},
		Leases: &Leases{Mount: "consul", Roles: map[string][]Role{
			"web": {{Mount: "consul", Gives: &Rights{Policies: []string{"web"}}, MaxTTL: 2 * time.Hour}},
		}},
	}
}

func allocation(status string, created time.Time, group nomad.Group) func(*Facts) {
	return func(f *Facts) {
		f.Logins.Census.Allocations[allocID] = &nomad.Allocation{
			ID: allocID, NodeID: "n1", ClientStatus: status, CreateTime: created.UnixNano(), Group: &group,
		}
	}
}

func withService(pattern string) nomad.Group {
	return nomad.Group{Tasks: []string{"other"}, Services: []nomad.Service{{Pattern: pattern}}}
}

func row(name string) func(*Facts) {
	return func(f *Facts) {
		f.Logins.Instances = append(f.Logins.Instances, consul.Instance{ServiceID: "_nomad-task-" + allocID + "-x", ServiceName: name})
	}
}

func silent(consulNode string) func(*Facts) {
	return func(f *Facts) {
		client := nomad.Node{Status: nomad.Down}
		client.Attributes.ConsulNode = consulNode
		f.Logins.Census.Silent = append(f.Logins.Census.Silent, client)
	}
}

func all(changes ...func(*Facts)) func(*Facts) {
	return func(f *Facts) {
		for _, change := range changes {
			change(f)
		}
	}
}

func TestEachConditionKeepsAToken(t *testing.T) {
	service, task, lease := loginToken("nomad_service_web", ago(day)), loginToken("nomad_task_app", ago(day)), vaultToken("web", ago(day))
	onNode := func(id string) consul.Token {
		token := service
		token.Description = fmt.Sprintf(`token created via login: {"node_id":%q,"requested_by":"nomad_service_web"}`, id)
		return token
	}
	older, younger, web := ago(2*day), ago(time.Hour), withService("web")
	includeLost := func(f *Facts) { f.Rules.IncludeLost = true }
	role := func(change func(*Role)) func(*Facts) { return func(f *Facts) { change(&f.Leases.Roles["web"][0]) } }
	twin := func(r Role) func(*Facts) {
		return func(f *Facts) { f.Leases.Roles["web"] = append(f.Leases.Roles["web"], r) }
	}
	inUse := func(issued time.Time) func(*Facts) {
		return all(role(func(r *Role) { r.Issued = []time.Time{issued} }),
			func(f *Facts) { f.Tokens = append(f.Tokens, vaultToken("web", issued.Add(-time.Millisecond))) })
	}
	for name, c := range map[string]struct {
		token  consul.Token
		change func(*Facts)
		want   Finding
		reason string
	}{
		"a service that nothing has": {service, all(), Leaked, "no older allocation"},
		"a task that nothing has":    {task, all(), Leaked, "no older allocation"},
		"no lease":                   {lease, all(), Leaked, "than every lease"},

		"too young":                            {service, func(f *Facts) { f.MinAge = 2 * day }, MayBeInUse, "-min-age"},
		"no time":                              {service, func(f *Facts) { f.Tokens[0].Created = time.Time{} }, MayBeInUse, "-min-age"},
		"excluded":                             {service, func(f *Facts) { f.Rules.Exclude = scope.Globs{"w*"} }, MayBeInUse, "-exclude"},
		"our own":                              {lease, func(f *Facts) { f.Own = "accessor" }, MayBeInUse, "runs with it"},
		"no login":                             {service, func(f *Facts) { f.Tokens[0].AuthMethod = "" }, NotOurs, ""},
		"another login":                        {loginToken("regkeep", ago(day)), all(), NotOurs, ""},
		"put back":                             {lease, func(f *Facts) { f.Tokens[0].Description += RestoredMark }, NotOurs, ""},
		"a login that is described as Vault's": {lease, func(f *Facts) { f.Tokens[0].AuthMethod = "x" }, NotOurs, ""},

		"lists that are not whole": {service, func(f *Facts) { f.Logins = nil }, Unread, "not read"},
		"another Nomad's method":   {service, func(f *Facts) { f.Tokens[0].AuthMethod = "other" }, Unread, "not read"},
		"a variable in its name":   {loginToken("nomad_service_${x}", ago(day)), all(), MayBeInUse, "variable"},

		"an older allocation":        {service, allocation("running", older, web), MayBeInUse, "older allocation"},
		"in other letter case":       {service, allocation("running", older, withService("WEB")), MayBeInUse, "older allocation"},
		"a pending one":              {service, allocation("pending", older, web), MayBeInUse, "older allocation"},
		"a disconnected one":         {service, allocation("unknown", older, web), MayBeInUse, "older allocation"},
		"a lost one":                 {service, allocation("lost", older, web), MayBeInUse, "older allocation"},
		"a lost one, with the flag":  {service, all(allocation("lost", older, web), includeLost), Leaked, ""},
		"a complete one":             {service, allocation("complete", older, web), Leaked, ""},
		"a younger one":              {service, allocation("running", younger, web), Leaked, ""},
		"one within the leeway":      {service, allocation("running", ago(day-90*time.Second), web), MayBeInUse, "older allocation"},
		"one with a variable":        {service, allocation("running", older, withService("w*")), MayBeInUse, "older allocation"},
		"one with another pattern":   {service, allocation("running", older, withService("db-*")), Leaked, ""},
		"one that was updated":       {service, allocation("running", older, nomad.Group{Former: []string{"web"}}), MayBeInUse, "older"},
		"one with that task":         {task, allocation("running", older, nomad.Group{Tasks: []string{"app"}}), MayBeInUse, "older"},
		"a task of a service's name": {service, allocation("running", older, nomad.Group{Tasks: []string{"web"}}), Leaked, ""},
		"one on its node":            {onNode("n1"), allocation("running", older, web), MayBeInUse, "older allocation"},
		"one on another node":        {onNode("n2"), allocation("running", older, web), Leaked, ""},

		"a row of an unknown allocation": {service, row("web"), MayBeInUse, "the catalog has its service"},
		"a row of its sidecar":           {service, row("web-sidecar-proxy"), MayBeInUse, "the catalog has its service"},
		"a row of an ended one":          {service, all(row("web"), allocation("complete", older, web)), MayBeInUse, "the catalog has"},
		"a row of a younger one":         {service, all(row("web"), allocation("running", younger, web)), Leaked, ""},

		"a silent client":             {task, silent("up"), MayBeInUse, "out of touch"},
		"one whose agent has failed":  {task, silent("down"), Leaked, ""},
		"a silent one, with the flag": {task, all(silent("up"), includeLost), Leaked, ""},
		"signs of another cluster":    {task, row("db"), MayBeInUse, "another cluster"},
		"those signs, and a word":     {task, all(row("db"), func(f *Facts) { f.Logins.Methods["nomad"] = Method{Ours: true, Vouched: true} }), Leaked, ""},

		"Vault was not read":       {lease, func(f *Facts) { f.Leases, f.NoLeases = nil, Gap{Unasked, "why"} }, Unasked, "why"},
		"a legacy token":           {lease, func(f *Facts) { f.Tokens[0].Legacy = true }, MayBeInUse, "legacy"},
		"no such role":             {lease, role(func(r *Role) { r.Gives = nil }), Unasked, "no role"},
		"a role at another mount":  {lease, func(f *Facts) { f.Leases.Mount = "other" }, Unasked, "no role"},
		"other rights":             {lease, role(func(r *Role) { r.Gives.Roles = []string{"x"} }), Unasked, "other rights"},
		"leases of another Consul": {lease, role(func(r *Role) { r.Issued = []time.Time{younger} }), Unasked, "another Consul"},
		"within the maximum TTL":   {lease, role(func(r *Role) { r.MaxTTL = 2 * day }), MayBeInUse, "maximum TTL"},
		"no maximum TTL":           {lease, role(func(r *Role) { r.MaxTTL = 0 }), MayBeInUse, "maximum TTL"},
		"a longer TTL elsewhere":   {lease, twin(Role{Mount: "other", MaxTTL: 2 * day}), MayBeInUse, "maximum TTL"},
		"a lease elsewhere":        {lease, twin(Role{Mount: "other", Issued: []time.Time{ago(day)}}), MayBeInUse, "old enough"},
		"a shortened TTL":          {lease, inUse(ago(day - time.Second)), MayBeInUse, "old enough"},
		"a lease recorded late":    {lease, inUse(ago(day - 90*time.Second)), MayBeInUse, "old enough"},
		"only younger leases":      {lease, inUse(younger), Leaked, ""},
	} {
		facts := factsOf(c.token)
		c.change(&facts)
		if got := Judge(facts)[0]; got.Finding != c.want || !strings.Contains(got.Reason, c.reason) {
			t.Errorf("%s: got %d, %q; want %d, %q", name, got.Finding, got.Reason, c.want, c.reason)
		}
	}
}

func TestHowAWorkloadsTokenEnds(t *testing.T) {
	expiring := loginToken("nomad_service_db", ago(time.Hour))
	expiring.Expires = now.Add(time.Hour)
	restored := loginToken("nomad_service_back", now)
	restored.AuthMethod, restored.Description = "", restored.Description+RestoredMark
	lives := LivesOf([]consul.Token{
		loginToken("nomad_service_old", ago(day)), loginToken("nomad_service_web", ago(time.Hour)), expiring, restored,
	})
	for service, want := range map[string]struct {
		gone    bool
		expires time.Time
	}{"old": {gone: true}, "none": {gone: true}, "web": {}, "back": {}, "db": {expires: expiring.Expires}} {
		if gone, expires := lives.End(service, ago(time.Hour)); gone != want.gone || expires != want.expires {
			t.Errorf("%s: gone %t, expires %v", service, gone, expires)
		}
	}
}
