package integration

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

// scriptedConsul is a real Consul or the stand-in, as the same script sees it.
type scriptedConsul struct {
	client        cluster.Client
	node, dataDir string
	tokens        map[string]string // by the script's name
	revoke        func(name string)
}

// ask returns an answer's status, and what regkeep tells refusals apart by.
func (c scriptedConsul) ask(token, method, path, body string, out any) string {
	var in any
	if body != "" {
		in = json.RawMessage(strings.ReplaceAll(body, "NODE", c.node))
	}
	err := c.client.As(c.tokens[token]).Do(method, path, in, out)
	refused, isRefusal := errors.AsType[*cluster.StatusError](err)
	switch {
	case !isRefusal:
		return fmt.Sprint(err)
	case strings.Contains(refused.Body, "ACL not found"), strings.Contains(refused.Body, "token does not exist"):
		return "dead token"
	case strings.Contains(strings.ToLower(refused.Body), "unknown service"):
		return "unknown service"
	}
	return fmt.Sprint(refused.Code)
}

// describe reads all that regkeep reads, whole and filtered.
func (c scriptedConsul) describe() []string {
	type row struct {
		ID, Service, CheckID, ServiceID, ServiceName, Type, Status string
		Port                                                       int
	}
	var lines []string
	add := func(where, answer string, rows []row) {
		lines = append(lines, where+": "+answer)
		for _, r := range rows {
			lines = append(lines, fmt.Sprintf("%s: %+v", where, r))
		}
	}
	for name, filters := range map[string][2]string{
		"all":     {"", ""},
		"failing": {`ID == ""`, `Status != "passing"`},
		"some":    {"ID matches `(?i)^(WEB)(-sidecar-proxy)*$`", "ServiceID matches `(?i)^(WEB)$` or CheckID matches `(?i)^(serfHealth|d\\x{69}sk)$`"},
	} {
		services, checks := "?filter="+url.QueryEscape(filters[0]), "?filter="+url.QueryEscape(filters[1])
		for _, path := range []string{"/v1/agent/services" + services, "/v1/agent/checks" + checks} {
			var listed map[string]row
			answer := c.ask("reader", http.MethodGet, path, "", &listed)
			add(name+" at the agent", answer, slices.Collect(maps.Values(listed)))
		}
		var node struct{ Services []row }
		var health []row
		answer := c.ask("reader", http.MethodGet, "/v1/catalog/node-services/"+c.node+services+"&consistent", "", &node) +
			c.ask("reader", http.MethodGet, "/v1/health/node/"+c.node+checks+"&consistent", "", &health)
		add(name+" in the catalog", answer, slices.Concat(node.Services, health))
	}
	add("lookup", c.ask("reader", http.MethodGet, "/v1/agent/service/web", "", nil), nil)
	var health struct {
		Service row
		Checks  []row
	}
	err := c.client.As(c.tokens["reader"]).Do(http.MethodGet, "/v1/agent/health/service/id/web", nil, &health)
	if refused, ok := errors.AsType[*cluster.StatusError](err); ok {
		err = errors.Join(errors.New(http.StatusText(refused.Code)), json.Unmarshal([]byte(refused.Body), &health))
	}
	add("health", fmt.Sprint(err), append(health.Checks, health.Service))
	add("absent health", c.ask("reader", http.MethodGet, "/v1/agent/health/service/id/WEB", "", nil), nil)
	var keys []struct{ Key, Value string }
	add("keys", c.ask("reader", http.MethodGet, "/v1/kv/fleet/?recurse", "", &keys)+fmt.Sprint(keys), nil)
	add("probe", c.ask("first", http.MethodGet, "/v1/acl/token/self", "", nil), nil)
	lines = append(lines, c.describeFiles()...)
	slices.Sort(lines)
	return lines
}

func (c scriptedConsul) describeFiles() (lines []string) {
	services, _ := filepath.Glob(filepath.Join(c.dataDir, "services", "*"))
	checks, _ := filepath.Glob(filepath.Join(c.dataDir, "checks", "*"))
	for _, path := range slices.Concat(services, checks) {
		var file struct {
			Token   string
			Service struct{ ID, Service string }
			Check   struct{ CheckID, ServiceID string }
			ChkType struct {
				Status string
				TTL    int64
			}
		}
		content, err := os.ReadFile(path)
		if err != nil || json.Unmarshal(content, &file) != nil {
			continue // the folder of heartbeats
		}
		for name, secret := range c.tokens {
			file.Token = strings.ReplaceAll(file.Token, secret, name)
		}
		lines = append(lines, fmt.Sprintf("file: %+v", file))
	}
	return lines
}

func TestStandInBehavesLikeConsul(t *testing.T) {
	t.Parallel()
	n := newOrphanNode(t, 1) // its agent's own full sync sees no service, and the stand-in has none
	dir := t.TempDir()
	memory := cluster.NewStandIn(t, cluster.StandInOptions{DataDir: dir, Version: n.Version.String()})
	minted := map[string]cluster.Token{}
	genuine := scriptedConsul{client: n.Agent.Client, node: n.Agent.Node, dataDir: n.Agent.DataDir, tokens: map[string]string{},
		revoke: func(name string) { n.Revoke(minted[name]); n.Revoke(n.Agent.Token) }}
	standIn := scriptedConsul{client: n.Agent.Client, node: cluster.StandInNode, dataDir: dir, tokens: map[string]string{},
		revoke: func(name string) { memory.Revoke("secret-of-" + name) }}
	standIn.client.URL = cluster.ServeStandIn(t, memory)
	for _, name := range []string{"reader", "first", "second"} {
		minted[name] = n.Mint(`service_prefix "" { policy = "write" } node_prefix "" { policy = "write" }
			key_prefix "" { policy = "write" } session_prefix "" { policy = "write" }`)
		genuine.tokens[name], standIn.tokens[name] = minted[name].Secret, "secret-of-"+name
		memory.Mint(standIn.tokens[name])
	}

	const register, web = "/v1/agent/service/register", `{"ID":"web","Name":"www","Port":80,"Check":{"TTL":"1h","Status":"passing"}}`
	for _, step := range []struct{ what, token, path, body string }{
		{"a service", "first", register, web},
		{"one with two checks", "first", register, `{"Name":"db","Checks":[{"TTL":"1h"},{"TTL":3600000000000,"CheckID":"replica"}]}`},
		{"a node-level check", "second", "/v1/agent/check/register", `{"Name":"disk","TTL":"1h","Status":"warning"}`},
		{"a heartbeat", "second", "/v1/agent/check/warn/service:web", ""},
		{"a revocation", "first", "", ""},
		{"frozen health", "second", "/v1/agent/check/fail/service:web", ""},
		{"a blocked deregistration", "second", "/v1/agent/service/deregister/db", ""},
		{"a move, which keeps the status", "second", register, web},
		{"a lone check's move", "reader", "/v1/agent/check/register", `{"Name":"disk","TTL":"1h"}`},
		{"a catalog delete", "second", "/v1/catalog/deregister", `{"Node":"NODE","ServiceID":"DB"}`},
		{"a check without its service", "second", "/v1/catalog/register", `{"Node":"NODE","SkipNodeUpdate":true,"Checks":[{"Node":"NODE","CheckID":"c","ServiceID":"db"}]}`},
		{"a key", "second", "/v1/kv/fleet/node", `{"well":true}`},
		{"the renewal of no session", "second", "/v1/session/renew/" + cluster.UUID(), ""},
		{"a catalog write", "second", "/v1/catalog/register", `{"Node":"NODE","SkipNodeUpdate":true,"Service":{"ID":"planted","Service":"www"}}`},
	} {
		var answers []string
		for _, c := range []scriptedConsul{genuine, standIn} {
			if step.path == "" {
				c.revoke(step.token)
			} else {
				answers = append(answers, c.ask(step.token, http.MethodPut, step.path, step.body, nil))
			}
		}
		if len(slices.Compact(answers)) > 1 {
			t.Fatalf("%s: Consul and the stand-in answer %q", step.what, answers)
		}
		want := standIn.describe()
		cluster.Eventually(t, "Consul shows what the stand-in does after "+step.what, func() error {
			if got := genuine.describe(); !slices.Equal(got, want) {
				return fmt.Errorf("it shows\n%s\nand the stand-in\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
			}
			return nil
		})
	}
}
