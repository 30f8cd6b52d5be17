package integration

import (
	"encoding/json"
	"net/http"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"regkeep/integration/cluster"
	"regkeep/reconcile/orphan"
)

// addJSON notes the path and the type of every value in a document, and the
// value too where a program would compare it with a word.
func (o observed) addJSON(t *testing.T, source, document string) {
	t.Helper()
	var value any
	if err := json.Unmarshal([]byte(document), &value); err != nil {
		t.Fatalf("%s gave no JSON: %v\n%s", source, err, document)
	}
	o.addJSONValue(source+" ", value)
}

var (
	jsonWordField = regexp.MustCompile(`\.(kind|origin|role|result|level|check|action|state)$`)
	jsonConsulRow = regexp.MustCompile(`\.(row|services\[\]|checks\[\])$`) // its fields are Consul's
	// Whether these words show depends on timing.
	passingWords = []string{"moving", "drift", "repair", "move-failed", "drop"}
)

func (o observed) addJSONValue(path string, value any) {
	switch value := value.(type) {
	case map[string]any:
		if jsonConsulRow.MatchString(path) {
			o.add("json %s is an object", path)
			return
		}
		for key, field := range value {
			o.addJSONValue(path+"."+key, field)
		}
	case []any:
		o.add("json %s is a list", path)
		for _, element := range value {
			o.addJSONValue(path+"[]", element)
		}
	case string:
		if _, err := time.Parse(time.RFC3339, value); err == nil {
			o.add("json %s is a time", path)
		}
		if jsonWordField.MatchString(path) && !slices.Contains(passingWords, value) {
			o.add("json %s can be %s", path, value)
		}
		o.add("json %s is a string", path)
	case float64:
		o.add("json %s is a number", path)
	case bool:
		o.add("json %s is a boolean", path)
	}
}

func (o observed) addMetrics(page string) {
	for _, match := range regexp.MustCompile(`(?m)^# TYPE (regkeep_\w+) (\w+)$`).FindAllStringSubmatch(page, -1) {
		o.add("metric %s is a %s", match[1], match[2])
	}
	for _, match := range regexp.MustCompile(`(?m)^(regkeep_\w+)\{(.*)\} `).FindAllStringSubmatch(page, -1) {
		for _, label := range regexp.MustCompile(`(\w+)="[^"]*"`).FindAllStringSubmatch(match[2], -1) {
			if label[1] == "version" || label[1] == "code" {
				o.add("metric %s has the label %s", match[1], label[1])
			} else {
				o.add("metric %s has %s", match[1], label[0])
			}
		}
	}
}

// outputRig takes a node from healthy to troubled, and notes what programs can read.
type outputRig struct {
	*lead
	seen     observed
	httpAddr string
}

func TestCompatibleOutput(t *testing.T) {
	t.Parallel()
	rig := &outputRig{lead: newLead(t, time.Hour, 24*time.Hour), seen: observed{}}
	rig.httpAddr = rig.ClaimHost() + ":19180"
	rig.whileHealthy()
	rig.whileTroubled()
	rig.withoutDaemon()
	rig.withNames()
	rig.withoutAgent()
	observeRareFields(t, rig.seen)
	rig.seen.coversRecord(t, "output.txt")
}

// observeRareFields covers the two fields that take a dead node, or one version of Consul, to appear.
func observeRareFields(t *testing.T, seen observed) {
	dead := &orphan.Orphan{Kind: orphan.DeadNode, Result: orphan.Capped, Services: []json.RawMessage{[]byte("{}")}}
	document, err := json.Marshal(orphan.Findings{Notes: []string{"a note"}, Orphans: []*orphan.Orphan{dead}})
	if err != nil {
		t.Fatal(err)
	}
	seen.addJSON(t, "reconcile.Findings", string(document))
}

// command notes a command's exit code in a situation, and its JSON if it printed any.
func (o *outputRig) command(name, situation string, result cluster.Result) cluster.Result {
	o.t.Helper()
	o.seen.add("exit %d from %s %s", result.Code, name, situation)
	if strings.HasPrefix(result.Stdout, "{") {
		o.seen.addJSON(o.t, name, result.Stdout)
	}
	return result
}

func (o *outputRig) oneShot(name, situation string, flags ...string) cluster.Result {
	o.t.Helper()
	args := slices.Concat([]string{name, "-json", "-consul-addr", o.Agent.URL, "-consul-data-dir", o.Agent.DataDir, "-grace", "10ms"}, o.flags(flags...))
	return o.command(name, situation, o.Regkeep(args...))
}

func (o *outputRig) pages(situation string) {
	o.t.Helper()
	for _, path := range []string{"/healthz", "/readyz", "/metrics"} {
		code, body, err := fetchPage(o.httpAddr, path)
		if err != nil {
			o.t.Fatal(err)
		}
		o.seen.add("route GET %s answers %d %s", path, code, situation)
		o.seen.addMetrics(body)
	}
}

func (o *outputRig) whileHealthy() {
	gateway, key := o.ClaimHost()+":18502", o.Secret("a gateway key", cluster.UUID())
	services := filepath.Dir(o.WriteFile("services/api.hcl", `service { name = "api" }`))
	o.daemon.Flags = slices.Concat(o.daemon.Flags, o.tokenLogin("web"), []string{
		"-cleanup-token-file", o.cleanupFile, "-http", o.httpAddr, "-overlap", "1h", "-grace", "1h", "-services-dir", services,
		"-gateway", gateway, "-gateway-key-file", o.WriteFile("gateway-key", key), "-exclude", "legacy", "-rotate-every", "10m",
	})
	o.daemon.Start()
	o.Agent.RegisterPassing(o.waitTokenAfter(cluster.Token{}), "web-1")
	o.Agent.WaitServices("api", "web-1")
	o.daemon.WaitStatus("both entries are listed", func(s cluster.Status) bool { return s.Code == 0 && len(s.Entries) == 2 })
	o.command("status", "when all is well", o.daemon.Run("status", "-json"))
	o.pages("when all is well")
	o.oneShot("doctor", "when all is well", "-gateway", gateway, "-gateway-key-file", o.Path("gateway-key"),
		"-state-dir", o.daemon.StateDir)
	o.oneShot("cleanup", "when all is well")

	caller := o.Agent.As(key)
	caller.URL = "http://" + gateway
	for _, path := range []string{"/v1/agent/self", "/v1/agent/service/web-1", "/v1/catalog/services", "/v1/health/service/web", "/v1/status/leader"} {
		if caller.Do(http.MethodGet, path, nil, nil) == nil {
			o.seen.add("route gateway GET %s answers a key", path)
		}
	}

	o.command("rotate", "with -revoke-now", o.daemon.Run("rotate", "-json", "-revoke-now"))
	o.command("rotate", "when all is well", o.daemon.Run("rotate", "-json", "-timeout", "50s"))
	o.command("log", "through the daemon", o.daemon.Run("log", "-json"))
	o.seen.add("log -n 2 prints %d events", strings.Count(o.daemon.Run("log", "-json", "-n", "2").Stdout, `"action"`))
	o.command("version", "-json", o.Regkeep("version", "-json"))
	o.command("agent", "beside another", o.Regkeep(append([]string{"agent", "-state-dir", o.daemon.StateDir, "-consul-addr", o.Agent.URL}, o.flags()...)...))
}

func (o *outputRig) whileTroubled() {
	o.Agent.RegisterPassing(o.ReadToken(o.sink), "legacy")
	o.strand("frozen")
	o.Agent.SetCheck(cluster.CheckID("frozen"), "critical")
	o.Agent.WriteCatalog("Service", object{"ID": "orphan", "Service": "web"})
	o.Agent.WriteCatalog("Check", object{"CheckID": "orphan-check", "Name": "check", "ServiceID": "orphan"})
	o.WriteFile("services/broken.hcl", "service {")
	o.command("rotate", "with an entry that cannot move", o.daemon.Run("rotate", "-json"))
	o.daemon.WaitProblem("services-dir")
	o.daemon.WaitStatus("the troubles are listed", func(s cluster.Status) bool {
		return s.Ready && s.Entry("frozen").State == "stranded" && s.Entry("legacy").State == "excluded" && len(s.Orphans) > 0
	})
	o.command("status", "with problems", o.daemon.Run("status", "-json"))
	o.pages("with problems")
	o.oneShot("doctor", "with problems")

	// A move that the agent refuses leaves an entry in scope stranded.
	o.daemon.Consul.Answer("/v1/agent/service/register", http.StatusForbidden, "Permission denied")
	o.command("rotate", "with a stranded entry", o.daemon.Run("rotate", "-json"))
	o.daemon.Consul.Cut()
	waitAnswer(o.t, o.httpAddr, "/readyz", http.StatusServiceUnavailable)
	o.pages("without the agent")
	o.daemon.Signal(syscall.SIGTERM)
	o.command("agent", "on SIGTERM", o.daemon.Result())
}

func (o *outputRig) withoutDaemon() {
	o.command("status", "without a daemon", o.daemon.Run("status"))
	o.command("rotate", "without a daemon", o.daemon.Run("rotate"))
	o.command("log", "from the file", o.daemon.Run("log", "-json"))
	for _, name := range []string{"agent", "cleanup", "doctor", "status", "log", "rotate", "wait", "fleet", "evict",
		"undo", "init", "completion", "version"} {
		o.command(name, "with an unknown flag", o.Regkeep(name, "-no-such-flag"))
	}

	for _, selection := range []string{
		"-id orphan", "-id other", "-service web", "-service other", "-kind catalog-only", "-kind dead-alloc",
		"-node client-1", "-exclude orphan*", "-dead-nodes -kind dead-node", "-force -node client-1 -id web-1",
	} {
		o.oneShot("cleanup", "with an orphan and "+selection, strings.Fields(selection)...)
	}
	o.oneShot("cleanup", "with an orphan and -all-nodes", "-all-nodes")

	o.Agent.RegisterPassing(o.token, workloadID("web"))
	nomad := o.StartProxy("http://" + o.ClaimHost() + ":1")
	nomad.Answer("", http.StatusForbidden, "Permission denied")
	env := []string{"NOMAD_TOKEN=" + cluster.UUID(), "NOMAD_HTTP_AUTH=nomad:" + cluster.UUID()}
	args := append([]string{"cleanup", "-json", "-consul-addr", o.Agent.URL, "-nomad-addr", nomad.URL, "-grace", "10ms"}, o.flags()...)
	o.command("cleanup", "when Nomad refuses", o.StartRegkeep(env, args...).Result())
	observeCredentials(o.seen, env, nomad)

	refusing := o.StartProxy(o.Agent.URL)
	refusing.Answer("/v1/catalog/deregister", http.StatusForbidden, "Permission denied")
	o.oneShot("cleanup", "when -apply is refused", "-apply", "-id", "orphan", "-consul-addr", refusing.URL)
	o.oneShot("cleanup", "with an orphan and -apply", "-apply", "-id", "orphan")
	o.seen.add("cleanup -apply leaves the orphan: %t", o.Agent.Catalog().Services["orphan"] != nil)
}

func (o *outputRig) withoutAgent() {
	o.Agent.Stop()
	o.oneShot("doctor", "without the agent")
	o.oneShot("cleanup", "without the agent")
}
