package integration

import (
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// workload is a service that is registered as Nomad does it, under a token that lasts a minute.
type workload struct {
	id    string
	token cluster.Token
}

func (n *serviceNode) startWorkload(name, allocation string) workload {
	n.t.Helper()
	w := workload{"_nomad-task-" + allocation + "-app-" + name + "-", n.MintForService(name, time.Minute)}
	n.Agent.Register(w.token, withCheck(w.id, name))
	w.beat(n.Agent.As(w.token.Secret), "passing")
	return w
}

func (w workload) tryBeat(client cluster.Client, status string) error {
	return client.Do(http.MethodPut, "/v1/agent/check/update/"+cluster.CheckID(w.id), object{"Status": status}, nil)
}

func (w workload) beat(client cluster.Client, status string) {
	client.Put("/v1/agent/check/update/"+cluster.CheckID(w.id), object{"Status": status})
}

// refusedAsExpired reports whether Consul saw the expired token itself.
func refusedAsExpired(err error) bool {
	refusal, _ := errors.AsType[*cluster.StatusError](err)
	return refusal != nil && strings.Contains(refusal.Body, "ACL not found")
}

// Consul's shortest expiry is a minute, so all the cases share one.
func TestExpiredWorkloadTokensAreExtendedOnThreeConditions(t *testing.T) {
	startEarly(t, extendExpiredTokens)
}

func extendExpiredTokens(t *testing.T) {
	n := newServiceNode(t, "extend_workloads = true")
	n.Agent.ServeXDS(nil)
	// Nomad is shown no services, or it would remove those that it does not know.
	nomadsConsul := n.StartProxy(n.Agent.URL)
	nomadsConsul.Answer("/v1/agent/services", http.StatusOK, "{}")
	nomadsConsul.Answer("/v1/agent/checks", http.StatusOK, "{}")
	wide := n.Mint(cluster.RegistrationPolicy(n.Agent.Node))
	nomad := n.StartNomad(cluster.NomadOptions{ConsulAddr: nomadsConsul.URL, ConsulToken: wide.Secret})
	idleJob := func(name string) string {
		job := cluster.ServiceJob(name)
		return nomad.RunJob(job[:strings.Index(job, "service {")] + "}\n}\n}\n").ID
	}
	running, ending := idleJob("running"), idleJob("ending")
	toNomad := n.StartProxy(nomad.URL)
	n.flat += fmt.Sprintf("nomad_addr = %q\ngc = false\ntoken_file = %q\nadopt = [\"*\"]\n",
		toNomad.URL, n.WriteFile("wide", wide.Secret))
	n.makeRoles(serviceFlags("web", "revoked", "ended", "api"))
	xdsGateway := n.ClaimHost() + ":18503"
	d := n.startDaemon("-gateway-grpc", xdsGateway)
	meshed := n.startMeshedWorkloads(xdsGateway, running, ending)
	others := n.startOtherWorkloads(running)
	web, revoked, ended := n.startWorkload("web", running), n.startWorkload("revoked", running), n.startWorkload("ended", ending)
	n.register(wide, "db")
	n.Agent.Register(wide, withCheck("web-2", "web"))
	// Then regkeep has seen each token alive, and the kill cannot leave a lease unrecorded.
	d.WaitStatus("each workload has a lease", func(s cluster.Status) bool {
		return !slices.ContainsFunc([]string{"web", "revoked", "ended", "api"}, func(name string) bool {
			return s.Current("services/"+name).Fingerprint == ""
		})
	})
	n.Revoke(revoked.token)
	n.Revoke(meshed.revoked.token)
	d.Kill()
	d.Start()

	gateway := n.viaGateway(web.token)
	for _, w := range []workload{web, ended} {
		waitLong(t, "the token has expired", func() bool { return refusedAsExpired(w.tryBeat(n.Agent.As(w.token.Secret), "passing")) })
	}
	followsHealth := func() {
		t.Helper()
		for _, status := range []string{"critical", "passing"} {
			web.beat(gateway, status)
			n.Agent.WaitCheck(cluster.CheckID(web.id), status)
		}
	}
	followsHealth()
	cluster.Eventually(t, "the check has moved", func() error {
		web.beat(gateway, "passing")
		if n.Agent.Stored()["check/"+cluster.CheckID(web.id)].Token.Secret == web.token.Secret {
			return errors.New("it is on the expired token")
		}
		return nil
	})
	n.waitOnRole("svc-web", "service/"+web.id, "check/"+cluster.CheckID(web.id))

	t.Log("the extension outlasts a crash, and a task's restart")
	d.Kill()
	d.Start()
	d.WaitReady()
	followsHealth()
	gateway.Put("/v1/agent/service/deregister/"+web.id, nil)
	n.waitLeases("svc-web", 0)
	again := withCheck(web.id, "web")
	again["Connect"] = object{"SidecarService": object{"Check": object{"CheckID": "proxy-ttl", "TTL": "1h"}}}
	gateway.Put("/v1/agent/service/register", again)
	gateway.Put("/v1/agent/check/register", object{"ID": "extra", "Name": "extra", "ServiceID": web.id, "TTL": "1h"})
	gateway.Put("/v1/agent/check/pass/proxy-ttl", nil)
	n.waitOnRole("svc-web", "service/"+web.id, "service/"+web.id+"-sidecar-proxy", "check/extra")

	t.Run("it may do only what it could while it lived", func(t *testing.T) { others.wantNoNewRights(t) })
	t.Run("Consul's own check IDs are refused", func(t *testing.T) { others.wantReservedIDsRefused(t) })
	t.Run("an ID returns only on Nomad's word", func(t *testing.T) { others.wantNoReturnUnasked(t, toNomad) })

	t.Run("it gets its own proxy's stream and no other", meshed.wantOnlyOwnStreams)

	t.Log("it reaches nothing else")
	check := func(id string, more object) object {
		more["TTL"], more["Name"], more["ID"] = "1h", id, id
		return more
	}
	for _, c := range []struct {
		path string
		body object
	}{
		{"agent/service/register", withCheck("web-3", "web")},
		{"agent/service/register", object{"ID": web.id, "Name": "web-sidecar-proxy"}},
		{"agent/service/register", object{"ID": web.id, "Name": "web", "Check": object{"CheckID": "DB-ttl", "TTL": "1h"}}},
		{"agent/service/register", object{"ID": web.id, "Name": "web", "Connect": object{"SidecarService": object{"ID": "web-2"}}}},
		{"agent/service/register", object{"ID": web.id, "Name": "web", "Connect": object{"SidecarService": object{"Proxy": object{"DestinationServiceID": "db"}}}}},
		{"agent/service/register", object{"ID": web.id + "-sidecar-proxy", "Name": "web-sidecar-proxy", "Connect": object{"SidecarService": object{}}}},
		{"agent/check/register", object{"Name": "alias", "ServiceID": web.id, "AliasService": "db"}},
		{"agent/service/deregister/web-2", nil},
		{"agent/check/fail/web-2-ttl", nil},
		{"agent/check/deregister/web-2-ttl", nil},
		{"agent/check/register", check("new", object{"ServiceID": "web-2"})},
		{"agent/check/register", check("db-ttl", object{"ServiceID": web.id})},
		{"agent/check/register", check("serfHealth", object{"ServiceID": web.id})},
		{"agent/check/register", object{"Name": "script", "ServiceID": web.id, "Args": []string{"/bin/true"}, "Interval": "1h"}},
		{"catalog/register", object{"Node": n.Agent.Node, "SkipNodeUpdate": true, "Service": object{"Service": "web"}}},
		{"kv/key", object{}},
		{"acl/token", object{}},
	} {
		if err := gateway.Do(http.MethodPut, "/v1/"+c.path, c.body, nil); !refusedAsExpired(err) {
			t.Errorf("%s %v: got %v", c.path, c.body, err)
		}
	}
	for _, path := range []string{"acl/token/self", "agent/service/" + web.id, "agent/services"} {
		if err := gateway.Do(http.MethodGet, "/v1/"+path, nil, nil); !refusedAsExpired(err) {
			t.Errorf("%s: got %v", path, err)
		}
	}

	t.Log("it ends when the service is registered under a newer token")
	n.Agent.Register(n.MintForService("web", 0), withCheck(web.id, "web"))
	d.Rotate("-name", "cleanup") // for a full sync
	if err := gateway.Do(http.MethodPut, "/v1/agent/service/register", again, nil); !refusedAsExpired(err) {
		t.Errorf("got %v", err)
	}

	t.Log("a revoked token gets nothing, and its service is not adopted")
	if err := revoked.tryBeat(n.viaGateway(revoked.token), "passing"); !refusedAsExpired(err) {
		t.Errorf("got %v", err)
	}
	if entry := d.WaitPass().Entry(revoked.id); entry.State != "stranded" || entry.Token != revoked.token.Fingerprint() || !strings.Contains(entry.Detail, "revoked") {
		t.Errorf("its service is %+v", entry)
	}

	t.Log("nor does one whose allocation has ended")
	ended.beat(n.viaGateway(ended.token), "passing")
	open := meshed.start(t, meshed.ended.token, meshed.ended)
	waitConfigured(t, open)
	nomad.StopJob("ending")
	wantNoStream(t, meshed.start(t, meshed.ended.token, meshed.ended), "ACL not found")
	waitEnded(t, open, "ACL not found")
	if err := n.viaGateway(ended.token).Do(http.MethodPut, "/v1/agent/service/register", withCheck(ended.id, "ended"), nil); !refusedAsExpired(err) {
		t.Errorf("its registration got %v", err)
	}
	waitLong(t, "its heartbeats are refused", func() bool { return refusedAsExpired(ended.tryBeat(n.viaGateway(ended.token), "passing")) })

	if events := d.Events("extend"); len(events) != 7 || slices.ContainsFunc(events, func(e cluster.Event) bool { return e.ID == revoked.id }) {
		t.Errorf("the history has %+v", events)
	}
	_ = filepath.WalkDir(d.StateDir, func(path string, entry fs.DirEntry, _ error) error {
		if entry.Type().IsRegular() && strings.Contains(n.ReadFile(path), web.token.Secret) {
			t.Errorf("%s has the expired token", path)
		}
		return nil
	})
}

// waitLong is cluster.Eventually for what may take a token's whole minute.
func waitLong(t testing.TB, what string, done func() bool) {
	t.Helper()
	for start := time.Now(); !done(); <-time.After(250 * time.Millisecond) {
		if time.Since(start) > 2*cluster.Patience {
			t.Fatalf("waited until %s", what)
		}
	}
}
