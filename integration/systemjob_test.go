package integration

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// jobSite is a Nomad with ACLs and Vault, set up with the fleet-wide policies that init prints.
type jobSite struct {
	*node
	vault *cluster.Vault
	nomad *cluster.Nomad
}

func startJobSite(t *testing.T, nomadPolicy func(node string) string) *jobSite {
	t.Helper()
	s := &jobSite{node: newOrphanNode(t, 1)}
	s.setToken(s.Mint(nomadPolicy(s.Agent.Node)))
	s.vault = s.StartVault()
	s.vault.AddRole("regkeep", s.Init("policy-registration"), time.Hour, time.Hour)
	s.vault.AddRole("regkeep-cleanup", s.Init("policy-cleanup"), time.Hour, time.Hour)
	s.nomad = s.vault.StartNomad(cluster.NomadOptions{ACLs: true, ConsulToken: s.token.Secret}, "regkeep", "regkeep-cleanup")
	t.Cleanup(func() {
		output := s.nomad.TaskOutput("regkeep") + s.nomad.TaskOutput("cleanup")
		s.ForbidSecrets("the job's output", output)
		if t.Failed() || strings.Contains(output, "DATA RACE") {
			t.Errorf("the job printed:\n%s", output)
		}
	})
	return s
}

// vaultFlags are none where Nomad has workload identities, which the default job is for.
func (s *jobSite) vaultFlags() []string {
	if s.nomad.HasIdentities() {
		return nil
	}
	return []string{"-vault-policy", "regkeep"}
}

// job prints a job for this site. Only init's own parameters differ from its defaults.
func (s *jobSite) job(what string, flags ...string) string {
	s.t.Helper()
	flags = append(flags, s.vaultFlags()...)
	return s.Init(what, append(flags, "-bin", s.JobBinary(), "-datacenter", "dc1",
		"-consul-addr", s.Agent.URL, "-consul-data-dir", s.Agent.DataDir, "-vault-addr", s.vault.URL)...)
}

// registerDeadAlloc leaves a service that the agent holds, so that only Nomad can show it to be an orphan.
func (s *jobSite) registerDeadAlloc() string {
	s.t.Helper()
	id := "_nomad-task-" + cluster.UUID() + "-app-gone"
	s.Agent.Register(cluster.Token{Secret: s.Root}, object{"ID": id, "Name": "gone"})
	return id
}

func (s *jobSite) waitJobStatus(stateDir, what string, ok func(cluster.Status) bool) (status cluster.Status) {
	s.t.Helper()
	cluster.Eventually(s.t, what, func() error {
		result := s.Regkeep("status", "-state-dir", stateDir, "-json")
		status = cluster.Status{}
		if result.Code != 0 || json.Unmarshal([]byte(result.Stdout), &status) != nil || !ok(status) {
			return errors.New(result.String())
		}
		return nil
	})
	return status
}

func (s *jobSite) waitCheckPasses(of cluster.Allocation) {
	s.t.Helper()
	cluster.Eventually(s.t, "the job's health check passes", func() error {
		var checks map[string]struct{ Status, Output string }
		s.nomad.Get("/v1/client/allocation/"+of.ID+"/checks", &checks)
		if results := slices.Collect(maps.Values(checks)); len(results) != 1 || results[0].Status != "success" {
			return fmt.Errorf("its checks are %v", results)
		}
		return nil
	})
}

func TestSystemJobCarriesRotationsAndKeepsItsState(t *testing.T) {
	t.Parallel()
	s := startJobSite(t, cluster.RegistrationPolicy)
	stateDir := s.Path("job state")
	s.nomad.AttachPolicy("regkeep", cluster.NomadPolicy())
	// A script check would stay on Nomad's dead token, which its heartbeats need.
	s.nomad.RunJob(regexp.MustCompile(`check \{[^}]*\}`).ReplaceAllString(cluster.ServiceJob("web"), ""))
	cluster.Eventually(t, "Nomad has registered its service", func() error {
		if catalog := s.Agent.Catalog(); len(catalog.Services) != 1 {
			return fmt.Errorf("the catalog has %v", catalog)
		}
		return nil
	})
	s.Revoke(s.token) // Nomad's own, which the job never holds
	first := s.nomad.RunJob(s.job("nomad", "-state-dir", stateDir))
	carried := func(entries int, old string) (token cluster.Token) {
		t.Helper()
		s.waitJobStatus(stateDir, "the entries are on a new token", func(st cluster.Status) bool {
			current := st.Current("registration")
			for _, file := range s.Agent.Stored() {
				token = file.Token
			}
			return current.Fingerprint != old && current.Entries == entries && token.Fingerprint() == current.Fingerprint && s.Agent.AllOn(token) == nil
		})
		s.Secret("the job's token", token.Secret)
		return token
	}

	adopted := carried(1, s.token.Fingerprint())
	s.waitCheckPasses(first)
	// Nothing but the record of having held its token puts this service in scope.
	s.Agent.RegisterPassing(adopted, "plain")
	if result := s.Regkeep("rotate", "-state-dir", stateDir, "-revoke-now"); result.Code != 0 {
		t.Fatalf("regkeep rotate: %s", result)
	}
	rotated := carried(2, adopted.Fingerprint())
	s.WaitRevoked(adopted)
	before := s.Regkeep("log", "-state-dir", stateDir, "-json").Stdout

	addr := s.ClaimHost() + ":19180"
	s.nomad.Submit(s.job("nomad", "-state-dir", stateDir, "-http", addr))
	waitAnswer(t, addr, "/readyz", http.StatusOK)

	later := slices.DeleteFunc(s.nomad.Allocations("regkeep"), func(a cluster.Allocation) bool { return a.ID == first.ID })
	if len(later) != 1 {
		t.Fatalf("the update made the allocations %v", later)
	}
	s.waitCheckPasses(later[0])
	carried(2, rotated.Fingerprint())
	s.Agent.SetCheck(cluster.CheckID("plain"), "critical")
	s.Agent.WaitCheck(cluster.CheckID("plain"), "critical")
	var old, now struct{ Events []cluster.Event }
	err := errors.Join(json.Unmarshal([]byte(before), &old), json.Unmarshal([]byte(s.Regkeep("log", "-state-dir", stateDir, "-json").Stdout), &now))
	if err != nil || len(old.Events) == 0 || len(now.Events) <= len(old.Events) || !slices.Equal(old.Events, now.Events[:len(old.Events)]) {
		t.Errorf("the history did not go on (%v):\nbefore %+v\nafter  %+v", err, old.Events, now.Events)
	}
}

func TestCleanupJobRemovesOrphans(t *testing.T) {
	t.Parallel()
	// With no right to see services, Nomad leaves the dead allocation's to regkeep.
	s := startJobSite(t, cluster.BlindCleanupPolicy)
	s.Agent.RegisterPassing(s.Mint(s.policy), "alive")
	s.plantOrphan("left-over")
	s.Agent.WaitServices("alive", "left-over", s.registerDeadAlloc())
	s.nomad.AttachPolicy("regkeep-cleanup", cluster.NomadPolicy())
	job := s.job("nomad-cleanup", "-cron", "0 0 1 1 * 2099")
	if !strings.Contains(job, `"-splay", "30s"`) {
		t.Errorf("the job does not spread its start:\n%s", job)
	}
	s.nomad.Submit(strings.Replace(job, `"-splay", "30s"`, `"-splay", "1s"`, 1))

	var launch struct{ EvalID string }
	s.nomad.Must(http.MethodPost, "/v1/job/regkeep-cleanup/periodic/force", nil, &launch)

	cluster.Eventually(t, "the run has succeeded", func() error {
		var allocs []cluster.Allocation
		s.nomad.Get("/v1/allocations", &allocs)
		if len(allocs) != 1 || allocs[0].ClientStatus != "complete" {
			return fmt.Errorf("the allocations are %v", allocs)
		}
		return nil
	})
	if err := s.Agent.ServicesAre("alive"); err != nil {
		t.Error(err)
	}
	if output := s.nomad.TaskOutput("cleanup"); !strings.Contains(output, "catalog-only") || !strings.Contains(output, "dead-alloc") {
		t.Error("the job did not report one orphan of each kind")
	}
	if leases := append(s.vault.Leases("regkeep"), s.vault.Leases("regkeep-cleanup")...); len(leases) > 0 {
		t.Errorf("the run left the leases %v", leases)
	}

	t.Run("a job for the other kind of Vault login does not run", func(t *testing.T) {
		if !s.nomad.HasIdentities() {
			request := object{"JobHCL": s.Init("nomad")}
			if err := s.nomad.Do(http.MethodPost, "/v1/jobs/parse", request, nil); err == nil {
				t.Error("Nomad takes a job with a role, which it cannot log in with")
			}
			return
		}
		var job object
		s.nomad.Must(http.MethodPost, "/v1/jobs/parse", object{"JobHCL": s.Init("nomad", "-vault-policy", "regkeep")},
			&job)
		var plan struct {
			Annotations struct {
				DesiredTGUpdates map[string]struct{ Place int }
			}
		}
		s.nomad.Must(http.MethodPost, "/v1/job/regkeep/plan", object{"Job": job}, &plan)
		if placed := plan.Annotations.DesiredTGUpdates["regkeep"].Place > 0; placed == s.nomad.Version.AtLeast("1.10") {
			t.Errorf("Nomad %s places a job with policies: %t", s.nomad.Version, placed)
		}
	})

	t.Run("jobs parse with default and awkward values", func(t *testing.T) {
		const awkward = `/opt/a "b" \c %{d} $e`
		for _, what := range []string{"nomad", "nomad-cleanup"} {
			var job struct {
				Datacenters []string
				TaskGroups  []struct {
					Tasks []struct{ Config struct{ Command string } }
				}
			}
			for want, flags := range map[string][]string{
				s.PlainRegkeep(): nil,
				awkward:          {"-bin", awkward, "-user", "consul", "-datacenter", "a", "-datacenter", "b*"},
			} {
				err := s.nomad.Do(http.MethodPost, "/v1/jobs/parse",
					object{"JobHCL": cluster.NewSandbox(t).Init(what, append(flags, s.vaultFlags()...)...)}, &job)
				if err != nil || job.TaskGroups[0].Tasks[0].Config.Command != want {
					t.Errorf("init %s %q parses as %+v: %v", what, flags, job, err)
				}
			}
		}
	})
}
