//go:build current

package integration

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// trustNomad has Consul give tokens to the services and tasks of one Nomad. Clocks may differ by a second.
func (r *leakRig) trustNomad(method string, n *cluster.Nomad) {
	server := r.Server()
	server.Put("/v1/acl/auth-method", object{"Name": method, "Type": "jwt", "Config": object{
		"JWKSURL": n.URL + "/.well-known/jwks.json", "JWTSupportedAlgs": []string{"RS256"}, "BoundAudiences": []string{"consul.io"},
		"ClaimMappings": object{"nomad_service": "nomad_service"}, "ClockSkewLeeway": time.Second,
	}})
	server.Put("/v1/acl/role", object{"Name": method, "Policies": []object{{"Name": r.CreatePolicy(`key "a" { policy = "read" }`)}}})
	server.Put("/v1/acl/binding-rule", object{
		"AuthMethod": method, "BindType": "service", "BindName": "${value.nomad_service}", "Selector": `"nomad_service" in value`,
	})
	server.Put("/v1/acl/binding-rule", object{"AuthMethod": method, "BindType": "role", "BindName": method, "Selector": `"nomad_service" not in value`})
}

// loggingInJob runs on one Consul node, and logs in for its service NAME and for its task NAME-task.
func loggingInJob(name, node string, oldNew ...string) string {
	job := strings.NewReplacer(
		`task "app" {`, fmt.Sprintf("task %q {\nidentity {\nname = \"consul_default\"\naud = [\"consul.io\"]\nttl = \"1h\"\n}", name+"-task"),
		`group "app" {`, fmt.Sprintf("group \"app\" {\nconstraint {\nattribute = \"${attr.unique.consul.name}\"\nvalue = %q\n}", node),
	).Replace(cluster.WithIdentity(cluster.ServiceJob(name)))
	return strings.NewReplacer(oldNew...).Replace(job)
}

// loginsOf returns the tokens of a loggingInJob, without their secrets.
func (r *leakRig) loginsOf(names ...string) (tokens []cluster.Token) {
	var list []struct{ AccessorID, Description string }
	r.Server().Get("/v1/acl/tokens", &list)
	for _, token := range list {
		if slices.ContainsFunc(names, func(name string) bool {
			return strings.Contains(token.Description, `service_`+name+`"`) || strings.Contains(token.Description, `task_`+name+`-task"`)
		}) {
			tokens = append(tokens, cluster.Token{Accessor: token.AccessorID})
		}
	}
	return tokens
}

func (r *leakRig) waitLogins(count int, names ...string) {
	r.t.Helper()
	cluster.Eventually(r.t, fmt.Sprint(names, " have logged in"), func() error { return wantCount("tokens", len(r.loginsOf(names...)), count) })
}

func TestCurrentNoTokenInUseIsDeleted(t *testing.T) {
	t.Parallel()
	r := newLeakRig(t, cluster.Options{Clients: 3})
	// No logout arrives, so each allocation that ends leaks its tokens.
	forgetful := r.StartProxy(r.Agent.URL)
	forgetful.Answer("/v1/acl/logout", http.StatusOK, "true")
	r.startNomad(cluster.NomadOptions{ConsulAddr: forgetful.URL, Config: "server {\nheartbeat_grace = \"3s\"\nmin_heartbeat_ttl = \"2s\"\n}"})
	away := r.StartNomad(cluster.NomadOptions{
		Server: r.nomad, ACLs: true, ConsulAddr: r.Clients[1].URL, ConsulToken: r.nomad.Options.ConsulToken,
	})
	second := r.StartNomad(cluster.NomadOptions{
		ConsulAddr: r.Clients[2].URL, ConsulToken: r.nomad.Options.ConsulToken,
		Config: "consul {\nservice_auth_method = \"second\"\ntask_auth_method = \"second\"\n}",
	})
	r.trustNomad("nomad-workloads", r.nomad)
	r.trustNomad("second", second)
	r.nomad.Put("/v1/namespace/team", object{"Name": "team"})
	r.mayDelete()
	here := r.Agent.Node

	r.nomad.RunJob(loggingInJob("ended", here))
	r.nomad.StopJob("ended")
	r.nomad.RunJob(loggingInJob("again", here))
	r.nomad.StopJob("again")
	leaked := r.loginsOf("ended", "again")
	leaseless, kept := r.layVaultTokens() // this takes longer than the clocks may differ
	leaked = append(leaked, leaseless)
	r.nomad.RunJob(loggingInJob("again", here))
	r.nomad.Submit(loggingInJob("teams", here, "datacenters", "namespace = \"team\"\ndatacenters"))
	r.nomad.Submit(loggingInJob("variable", here, `name = "variable"`, `name = "var${NOMAD_ALLOC_INDEX}"`))
	r.nomad.RunJob(loggingInJob("renamed", here))
	r.nomad.Submit(loggingInJob("renamed", here, `name = "renamed"`, `name = "renamed-2"`))
	r.nomad.Submit(loggingInJob("waits", r.Clients[1].Node, `group "app" {`, "group \"app\" {\ndisconnect {\nlost_after = \"1h\"\nreplace = false\n}"))
	r.nomad.Submit(loggingInJob("lost", r.Clients[1].Node))
	running := []string{"again", "teams", "variable", "var0", "renamed", "waits", "lost"}
	r.waitLogins(2*len(running), running...) // "again" has four, and "variable" and "var0" have two between them
	inUse := slices.DeleteFunc(r.loginsOf(running...), func(token cluster.Token) bool { return slices.Contains(leaked, token) })

	whole := r.nomadToken
	r.nomadToken = r.nomad.Mint(cluster.NomadPolicy() + `namespace "team" { policy = "deny" }`)
	r.collect(1, "-apply", "-kind", "leaked-login").wantTokens("removed")
	r.nomadToken = whole
	r.report(3, "audit").wantTokens("leaked", leaked...)
	report := r.collect(0, "-apply").wantTokens("removed", leaked...)
	for _, token := range inUse {
		report.wantKept(token, "an older allocation")
	}
	for token, reason := range kept {
		report.wantKept(token, reason)
	}

	second.RunJob(loggingInJob("seconds", r.Clients[2].Node))
	away.Stop()
	cluster.Eventually(t, "Nomad has lost one allocation, and waits for the other", func() error {
		if lost, waits := r.nomad.Allocations("lost"), r.nomad.Allocations("waits"); lost[0].ClientStatus != "lost" || waits[0].ClientStatus != "unknown" {
			return fmt.Errorf("it has %v and %v", lost, waits)
		}
		return nil
	})
	r.nomad.Must(http.MethodDelete, "/v1/job/lost", nil, nil)
	cluster.Eventually(t, "Nomad has forgotten the lost allocation", func() error {
		r.nomad.Put("/v1/system/gc", nil)
		return wantCount("allocations", len(r.nomad.Allocations("lost")), 0)
	})
	r.waitLogins(2, "seconds")
	inUse = append(inUse, r.loginsOf("seconds")...)
	// With the operator's word, only the client that is out of touch speaks for the lost allocation's task.
	r.flags = append(r.flags, "-auth-method", "nomad-workloads")
	churnWhileCollecting(t, r)
	for _, token := range inUse {
		if err := r.Server().Do(http.MethodGet, "/v1/acl/token/"+token.Accessor, nil, nil); err != nil {
			t.Errorf("%s was in use: %v", token.Accessor, err)
		}
	}

	// The tasks' tokens wait until the client is back.
	report = r.collect(0, "-apply")
	for _, token := range r.loginsOf("churn-0", "churn-1") {
		report.wantKept(token, "out of touch")
	}
	away.Start()
	r.collect(0, "-apply")
	if left := r.loginsOf("churn-0", "churn-1"); len(left) != 0 {
		t.Errorf("these leaked tokens are left: %v", left)
	}
}

// churnWhileCollecting starts, updates and stops jobs while one cleanup follows another.
func churnWhileCollecting(t *testing.T, r *leakRig) {
	done, runs := make(chan struct{}), make(chan []cluster.Result)
	go func() {
		var results []cluster.Result
		for {
			select {
			case <-done:
				runs <- results
				return
			default:
				results = append(results, r.run("cleanup", append(slices.Clone(r.flags), "-tokens", "-apply", "-json")...))
			}
		}
	}()
	for i := range 6 {
		name := fmt.Sprint("churn-", i%2)
		for _, change := range [][]string{nil, {"3600", "3601"}} {
			r.nomad.Submit(loggingInJob(name, r.Agent.Node, change...))
			cluster.Eventually(t, "the version runs", func() error { return r.latestRuns(name) })
			cluster.Holds(t, 2*time.Second, "its service's token lives", func() error { return r.serviceTokenLives(name) })
		}
		r.nomad.StopJob(name)
	}
	close(done)
	removed := 0
	results := <-runs
	for _, result := range results {
		removed += strings.Count(result.Stdout, `"removed"`)
		if result.Code != 0 {
			t.Errorf("cleanup: %s", result)
		}
	}
	t.Logf("%d runs removed %d tokens meanwhile", len(results), removed)
	if removed == 0 {
		t.Error("no token went during the churn")
	}
}

func (r *leakRig) latestRuns(job string) error {
	var latest struct{ Version int }
	r.nomad.Get("/v1/job/"+job, &latest)
	for _, a := range r.nomad.Allocations(job) {
		if a.ClientStatus == "running" && a.JobVersion == latest.Version && r.serviceOf(job, a.ID) != "" {
			return nil
		}
	}
	return fmt.Errorf("version %d has no service yet", latest.Version)
}

func (r *leakRig) serviceOf(job, allocation string) (key string) {
	for key, file := range r.Agent.Stored() {
		if strings.HasPrefix(key, "service/_nomad-task-"+allocation) && strings.Contains(key, job) && file.Token.Secret != "" {
			return key
		}
	}
	return ""
}

func (r *leakRig) serviceTokenLives(job string) error {
	for key, file := range r.Agent.Stored() {
		if strings.HasPrefix(key, "service/") && strings.Contains(key, job) && !r.Alive(file.Token) {
			return fmt.Errorf("the token of %s is gone", key)
		}
	}
	return nil
}

func TestCurrentUndoBringsBackARunningJobsHeartbeats(t *testing.T) {
	t.Parallel()
	r := newLeakRig(t, cluster.Options{})
	r.startNomad(cluster.NomadOptions{})
	r.trustNomad("nomad-workloads", r.nomad)
	r.nomad.RunJob(loggingInJob("web", r.Agent.Node, "/bin/true", "/usr/bin/test", `interval = "2s"`,
		fmt.Sprintf("interval = \"2s\"\nargs = [\"-e\", %q]", r.WriteFile("well", ""))))
	var check string
	cluster.Eventually(t, "the check passes", func() error {
		for id := range r.Agent.Catalog().Checks {
			if strings.HasPrefix(id, "_nomad-check") {
				check = id
			}
		}
		return r.Agent.CheckIs(check, "passing")
	})
	r.report(0, "audit", askAgents...)

	// No evidence holds for a running job, so the servers' answers are made to hide it.
	r.nomad.Put("/v1/namespace/empty", object{"Name": "empty"})
	hider := httptest.NewServer(&httputil.ReverseProxy{Rewrite: func(p *httputil.ProxyRequest) {
		target, _ := url.Parse(r.nomad.URL)
		p.SetURL(target)
		p.Out.URL.RawQuery = strings.Replace(p.Out.URL.RawQuery, "namespace=%2A", "namespace=empty", 1)
	}})
	defer hider.Close()
	r.consul.Answer("/v1/catalog/service/", http.StatusOK, "[]")
	reader, logins := r.consulToken, r.loginsOf("web")
	r.mayDelete()
	report := r.collect(0, "-apply", "-nomad-addr", hider.URL).wantTokens("removed", logins...)
	r.consul.Heal()
	deleter := r.consulToken
	r.consulToken = reader
	if totals := r.report(3, "audit").Totals; totals["ending_tokens"] != 1 {
		t.Errorf("audit does not see that the token is gone: %v", totals)
	}
	cluster.Eventually(t, "the heartbeats are refused", func() error {
		if !strings.Contains(r.nomad.Log(), "ACL not found") {
			return errors.New("no refusal is in the log")
		}
		return nil
	})

	r.consulToken = deleter
	if result := r.run("undo", "-from", report.UndoFile); result.Code != 0 {
		t.Fatalf("undo: %s", result)
	}
	// Only a heartbeat can give a warning: a lapse gives critical.
	if err := os.Remove(r.Path("well")); err != nil {
		t.Fatal(err)
	}
	r.Agent.WaitCheck(check, "warning")
	r.WriteFile("well", "")
	r.Agent.WaitCheck(check, "passing")
}
