package cluster

import (
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
)

// ServiceJob returns a job with one idle task that registers a Consul service
// of the job's name, with a passing script check.
func ServiceJob(name string) string {
	return fmt.Sprintf(`
job %[1]q {
  datacenters = ["dc1"]
  group "app" {
    task "app" {
      driver = "raw_exec"
      config {
        command = "/bin/sleep"
        args    = ["3600"]
      }
      resources {
        cpu    = 20
        memory = 32
      }
      service {
        name = %[1]q
        check {
          type     = "script"
          command  = "/bin/true"
          interval = "2s"
          timeout  = "30s"
        }
      }
    }
  }
}
`, name)
}

// Allocation is what tests need to know of a Nomad allocation.
type Allocation struct {
	ID           string
	ClientStatus string
	JobVersion   int
	// DeploymentStatus says whether Nomad has judged it healthy.
	DeploymentStatus struct{ Healthy bool }
}

// Allocations lists a job's allocations.
func (n *Nomad) Allocations(job string) []Allocation {
	n.t.Helper()
	var allocs []Allocation
	n.Get("/v1/job/"+job+"/allocations", &allocs)
	return allocs
}

// Submit registers a job written in HCL and returns its ID, without waiting.
func (n *Nomad) Submit(hcl string) string {
	n.t.Helper()
	var job JSON
	n.Must(http.MethodPost, "/v1/jobs/parse", JSON{"JobHCL": hcl}, &job)
	n.Put("/v1/jobs", JSON{"Job": job})
	return fmt.Sprint(job["ID"])
}

// RunJob submits a job and returns one of its allocations once that runs.
func (n *Nomad) RunJob(hcl string) (running Allocation) {
	n.t.Helper()
	job := n.Submit(hcl)
	Eventually(n.t, "job "+job+" runs", func() error {
		allocs := n.Allocations(job)
		i := slices.IndexFunc(allocs, func(a Allocation) bool { return a.ClientStatus == "running" })
		if i < 0 {
			return fmt.Errorf("its allocations are %v", allocs)
		}
		running = allocs[i]
		return nil
	})
	return running
}

// StopJob stops a job and waits until its allocations have ended.
func (n *Nomad) StopJob(job string) {
	n.t.Helper()
	n.Must(http.MethodDelete, "/v1/job/"+job, nil, nil)
	Eventually(n.t, "job "+job+" has stopped", func() error {
		for _, alloc := range n.Allocations(job) {
			if alloc.ClientStatus == "running" || alloc.ClientStatus == "pending" {
				return fmt.Errorf("allocation %s is %s", alloc.ID, alloc.ClientStatus)
			}
		}
		return nil
	})
}

// JobBinary returns the path of the built regkeep, for a job or a unit to run.
func (s *Sandbox) JobBinary() string {
	s.t.Helper()
	binary, err := s.regkeepBinary()
	s.must(err)
	return binary
}

// AttachPolicy gives a job's workload identity the rules.
func (n *Nomad) AttachPolicy(job, rules string) {
	n.t.Helper()
	n.Put("/v1/acl/policy/"+job, JSON{"Name": job, "Rules": rules, "JobACL": JSON{"Namespace": "default", "JobID": job}})
}

// TaskOutput returns what the tasks of that name have printed, over all allocations.
func (n *Nomad) TaskOutput(task string) string {
	n.t.Helper()
	logs, err := filepath.Glob(n.c.Path(n.name, "data", "alloc", "*", "alloc", "logs", task+".std*"))
	n.c.must(err)
	var output strings.Builder
	for _, log := range logs {
		output.WriteString(n.c.ReadFile(log))
	}
	return output.String()
}
