//go:build current

package integration

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// identityJob is a real Nomad job whose service has a token of one minute, and a script and an HTTP check.
type identityJob struct {
	*serviceNode
	nomad   *cluster.Nomad
	hcl     string
	failing atomic.Bool
}

func startIdentityJob(t *testing.T, withRegkeep bool) *identityJob {
	t.Helper()
	needCurrentConsul(t)
	j := &identityJob{serviceNode: newServiceNode(t, "extend_workloads = true")}
	options := cluster.NomadOptions{ConsulToken: j.Mint(cluster.RegistrationPolicy(j.Agent.Node)).Secret}
	notYet := fmt.Sprintf("nomad_addr = %q\n", j.ClaimHost()+":14646")
	if withRegkeep {
		options.ConsulAddr = j.gateway
		j.flat += notYet // Nomad needs the gateway to start, so its address is not known yet.
		j.makeRoles(serviceFlags("web"))
		j.startDaemon()
	}
	j.nomad = startCurrentNomad(t, j.Cluster, options)
	if withRegkeep {
		j.flat = strings.Replace(j.flat, notYet, fmt.Sprintf("nomad_addr = %q\n", j.nomad.URL), 1)
		j.reload(j.daemon)
	}
	j.nomad.TrustIdentitiesFor(time.Minute)
	target := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if j.failing.Load() {
			w.WriteHeader(http.StatusInternalServerError)
		}
	}))
	t.Cleanup(target.Close)
	_, port, _ := strings.Cut(strings.TrimPrefix(target.URL, "http://"), ":")
	j.hcl = cluster.WithIdentity(strings.NewReplacer(
		`command  = "/bin/true"`, fmt.Sprintf("command = \"/bin/sh\"\nargs = [\"-c\", \"test ! -e %s || exit 2\"]", j.Path("failing")),
		"        check {", "tags = [\"old\"]\ncheck {\nname = \"http\"\ntype = \"http\"\npath = \"/\"\nport = \"http\"\ninterval = \"2s\"\ntimeout = \"1s\"\n}\ncheck {",
		`task "app" {`, fmt.Sprintf("network {\nport \"http\" { static = %s }\n}\ntask \"app\" {", port),
	).Replace(cluster.ServiceJob("web")))
	j.nomad.RunJob(j.hcl)
	waitPassingInstances(t, j.Cluster, "web", 1)
	return j
}

// checksAre reports whether both checks have the status, at the agent and in the catalog.
func (j *identityJob) checksAre(status string) (agent, catalog bool) {
	type check struct{ Status string }
	var local map[string]check
	var rows []check
	j.Agent.Get("/v1/agent/checks", &local)
	j.Server().Get("/v1/health/checks/web", &rows)
	agent = len(local) == 2
	for _, c := range local {
		agent = agent && c.Status == status
	}
	return agent, slices.Equal(rows, []check{{status}, {status}})
}

func (j *identityJob) setFailing(failing bool) {
	j.failing.Store(failing)
	if failing {
		j.WriteFile("failing", "")
	} else {
		_ = os.Remove(j.Path("failing"))
	}
}

func (j *identityJob) tags() []string {
	var rows []struct{ ServiceTags []string }
	j.Server().Get("/v1/catalog/service/web", &rows)
	return rows[0].ServiceTags
}

func TestCurrentWorkloadOutlivesItsToken(t *testing.T) {
	t.Parallel()
	j := startIdentityJob(t, true)
	start := time.Now()
	j.doctor(j.daemon).want(t, "warning", "workload-identity", `"nomad-workloads" has a MaxTokenTTL of 1m0s`, "are extended", "Envoy")
	j.daemon.WaitHealthy()
	var slowest time.Duration
	follow := func(failing bool, status string) {
		j.setFailing(failing)
		waitLong(t, "the agent sees "+status, func() bool { agent, _ := j.checksAre(status); return agent })
		seen := time.Now()
		waitLong(t, "the catalog has "+status, func() bool { _, catalog := j.checksAre(status); return catalog })
		slowest = max(slowest, time.Since(seen))
	}
	for round := 0; time.Since(start) < 5*time.Minute; round++ {
		cluster.Holds(t, 5*time.Second, "the service passes", func() error {
			if _, catalog := j.checksAre("passing"); !catalog {
				return fmt.Errorf("after %s the catalog has %v", time.Since(start), j.Agent.Catalog())
			}
			return nil
		})
		follow(true, "critical")
		follow(false, "passing")
		if round == 12 {
			j.nomad.Submit(strings.Replace(j.hcl, `"old"`, `"new"`, 1))
			waitLong(t, "the tag is updated", func() bool { return slices.Equal(j.tags(), []string{"new"}) })
			follow(false, "passing")
		}
	}
	t.Logf("the catalog followed the agent within %s", slowest.Round(time.Millisecond))
	if allocs := j.nomad.Allocations("web"); slowest > 3*time.Second || len(allocs) != 1 || len(j.daemon.Events("extend")) != 1 {
		t.Errorf("want 3 s, one allocation and one extension; got %v and %+v", allocs, j.daemon.Events("extend"))
	}
	j.daemon.WaitHealthy()

	j.nomad.StopJob("web")

	j.Agent.WaitServices()
	j.waitLeases("svc-web", 0)
}

func TestCurrentWorkloadBreaksWithoutRegkeep(t *testing.T) {
	t.Parallel()
	j := startIdentityJob(t, false)
	reader := j.WriteFile("reader", j.Mint(cluster.NodeChecksPolicy(j.Agent.Node)).Secret)
	diagnose(t, j.Cluster, []string{"-token-file", reader}).want(t, "warning", "workload-identity", "lose their heartbeats", "_nomad-task-")
	var token cluster.Token
	for _, file := range j.Agent.Stored() {
		token = file.Token
	}
	waitLong(t, "the token has expired", func() bool { return !j.Alive(token) })

	j.setFailing(true)
	j.nomad.Submit(strings.Replace(j.hcl, `"old"`, `"new"`, 1))

	waitLong(t, "the agent sees critical", func() bool { agent, _ := j.checksAre("critical"); return agent })
	cluster.Holds(t, 30*time.Second, "the catalog is frozen", func() error {
		if _, frozen := j.checksAre("passing"); !frozen || !slices.Equal(j.tags(), []string{"old"}) {
			return fmt.Errorf("it has %v", j.Agent.Catalog())
		}
		return nil
	})
}
