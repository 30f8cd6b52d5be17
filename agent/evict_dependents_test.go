package agent

import (
	"errors"
	"strings"
	"testing"
	"time"

	"regkeep/agent/control"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens/secret"
)

func TestWhatDependsOnAToken(t *testing.T) {
	const accessor = "accessor"
	token := secret.New("leaked")
	service := func(id, raw string) *registry.Service { return &registry.Service{ID: id, Name: id, Raw: []byte(raw)} }
	// stored shows a service and its checks as registered through the API, under some other token.
	stored := func(u *tokenUse, s *registry.Service, checks ...*registry.Check) {
		u.view = registry.NewView([]*registry.Service{s}, checks)
		u.files.Entries[registry.ServiceKey(s.ID)] = &registry.Entry{}
		for _, check := range checks {
			u.files.Entries[registry.CheckKey(check.ID)] = &registry.Entry{}
		}
	}
	ttl := func(service string) *registry.Check {
		return &registry.Check{ID: "beat", Type: "ttl", ServiceID: service, ServiceName: service}
	}
	configured := func(u *tokenUse) { u.view = registry.NewView([]*registry.Service{service("web", "{}")}, nil) }

	for name, c := range map[string]struct {
		change         func(*tokenUse)
		holds, unknown string
	}{
		"nothing":                      {change: func(*tokenUse) {}},
		"a TTL check on another token": {func(u *tokenUse) { stored(u, service("web", "{}"), ttl("web")) }, "", "heartbeats"},
		"one that it may not write":    {change: func(u *tokenUse) { stored(u, service("db", "{}"), ttl("db")) }},
		"one of another namespace":     {func(u *tokenUse) { u.files.OtherNamespaces = []*registry.Entry{{TTL: time.Minute}} }, "", "heartbeats"},
		"a proxy": {func(u *tokenUse) {
			stored(u, service("db", `{"Kind":"connect-proxy","Proxy":{"DestinationServiceName":"web"}}`))
		}, "", "proxies"},
		"the default token": {func(u *tokenUse) { u.survey.defaultToken = accessor }, "slots", ""},
		"a slot that regkeep filled": {func(u *tokenUse) {
			u.slots = map[string]secret.Fingerprint{"agent": token.Fingerprint()}
		}, "slots", ""},
		"the rights of an agent token": {func(u *tokenUse) { u.lacks = u.lacks[1:] }, "", "slots"},
		"those, with persistence":      {change: func(u *tokenUse) { u.lacks, u.self.PersistsTokens = u.lacks[1:], true }},
		"those, with the slot kept": {change: func(u *tokenUse) {
			u.lacks, u.keptSlots = u.lacks[1:], map[string]string{"agent": "node"}
		}},
		"a configured service":     {configured, "", "slots"},
		"one, and a changed file":  {func(u *tokenUse) { configured(u); u.survey.Changed = []string{"a.hcl"} }, "", "slots config"},
		"only a changed file":      {change: func(u *tokenUse) { u.survey.Changed = []string{"a.hcl"} }},
		"a file that has it":       {func(u *tokenUse) { u.survey.inFiles = map[string][]string{accessor: {"a.hcl"}} }, "config", ""},
		"a file that had it":       {func(u *tokenUse) { u.survey.formerly = map[string][]string{accessor: {"a.hcl"}} }, "", "config"},
		"unreadable configuration": {func(u *tokenUse) { u.survey.Unreadable = []string{"a.hcl"} }, "", "config"},
		"a damaged stored file":    {func(u *tokenUse) { u.files.Broken = []string{"x"} }, "", "files"},
		"another namespace":        {func(u *tokenUse) { u.files.OtherNamespaces = []*registry.Entry{{Token: token}} }, "files", ""},
		"a check's header": {func(u *tokenUse) {
			u.files.Entries[registry.CheckKey("c")] = &registry.Entry{Definition: []byte(`{"Header":["leaked"]}`)}
		}, "files", ""},
		"no answer":    {func(u *tokenUse) { u.unasked = errors.New("no leader") }, "", "agent"},
		"never shown":  {func(u *tokenUse) { u.token, u.shown, u.lacks = secret.Token{}, false, nil }, "", "accessor slots"},
		"dead already": {change: func(u *tokenUse) { configured(u); u.dead = true }},
	} {
		u := tokenUse{
			accessor: accessor, token: token, shown: true, self: consul.Self{Node: "node", Version: "1.16.4"}, view: registry.NewView(nil, nil),
			lacks: []consul.Right{writeOn("node", "node"), writeOn("service", "db"), {Resource: "acl", Access: "read"}},
		}
		u.files.Entries = registry.Set{}
		c.change(&u)
		topics := func(dependents []control.Dependent) string {
			var list []string
			for _, d := range dependents {
				list = append(list, string(d.Topic))
			}
			return strings.Join(list, " ")
		}
		if topics(u.holders()) != c.holds || topics(u.unknowns()) != c.unknown {
			t.Errorf("%s: the holders are %v, and unknown is %v", name, u.holders(), u.unknowns())
		}
	}
}

func TestALeaseInACheckHeaderHasAHolderEvenIfItsNameFillsSlots(t *testing.T) {
	u := tokenUse{accessor: "accessor", token: secret.New("leaked"), survey: survey{defaultToken: "accessor"}}
	u.files.Entries = registry.Set{registry.CheckKey("c"): {Definition: []byte(`{"Header":["leaked"]}`)}}

	if got := u.holdersOfLease(true); len(got) != 1 || got[0].Topic != control.TopicFiles {
		t.Errorf("with slots, the holders are %v", got)
	}
	if got := u.holdersOfLease(false); len(got) != 2 {
		t.Errorf("without slots, the holders are %v", got)
	}
}
