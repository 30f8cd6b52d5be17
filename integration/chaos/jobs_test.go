//go:build soak

package chaos

import (
	"fmt"
	"net/http"
	"strings"
	"time"

	"regkeep/integration/cluster"
)

const (
	jobsAtOnce = 3
	taskPrefix = "_nomad-task-"
)

// jobs is Nomad, beside the first agent, with what the run has asked of it. Nomad
// reads its Consul token once, so it has a long-lived one that -adopt covers.
type jobs struct {
	*cluster.Nomad
	w     *world
	proxy *cluster.Proxy // regkeep's way to Nomad
	token cluster.Token

	// idle is the ID of an allocation that has no services but the run's workloads.
	idle string

	all, running []*job
	// allocations has all that were ever seen, by ID, and checks has their IDs by check.
	allocations map[string]allocation
	checks      map[string]string
}

type job struct {
	name     string
	identity bool
	failing  bool
	stopped  time.Time
}

type allocation struct {
	ID, JobID, ClientStatus string
	TaskStates              map[string]struct{ FinishedAt time.Time }
}

func startJobs(w *world) *jobs {
	j := &jobs{w: w, token: w.mintForNomad(), allocations: map[string]allocation{}, checks: map[string]string{}}
	j.Nomad = w.StartNomad(cluster.NomadOptions{ConsulToken: j.token.Secret, ACLs: true})
	j.proxy = w.StartProxy(j.URL)
	if j.HasIdentities() {
		j.TrustIdentities()
	}
	for range jobsAtOnce {
		j.RunJob(j.next())
	}
	j.all = append(j.all, &job{name: "idle"})
	text := cluster.ServiceJob("idle")
	j.idle = j.RunJob(text[:strings.Index(text, "service {")] + "}\n}\n}\n").ID
	return j
}

// mintForNomad hides the workloads from Nomad, which would remove them as services that it does not know.
func (w *world) mintForNomad() cluster.Token {
	return w.Mint(cluster.RegistrationPolicy(w.Agent.Node) + fmt.Sprintf("\nservice %q { policy = \"deny\" }\n", workloadService))
}

// next notes a new job and returns its text. Every other one has a workload
// identity, if Nomad can give it one.
func (j *jobs) next() string {
	added := &job{name: fmt.Sprintf("job-%d", len(j.all)), identity: j.HasIdentities() && len(j.all)%2 == 1}
	j.all, j.running = append(j.all, added), append(j.running, added)
	text := strings.Replace(cluster.ServiceJob(added.name), `"/bin/true"`, fmt.Sprintf("%q\nargs = [%q]", "/bin/sh", j.writeCheck(added)), 1)
	if added.identity {
		return cluster.WithIdentity(text)
	}
	return text
}

func (j *jobs) writeCheck(of *job) string {
	script := "exit 0"
	if of.failing {
		script = "exit 2"
	}
	return j.w.WriteFile(of.name+".sh", script)
}

// replace stops the oldest job and submits another.
func (j *jobs) replace() {
	oldest := j.running[0]
	oldest.stopped, j.running = time.Now(), j.running[1:]
	j.Must(http.MethodDelete, "/v1/job/"+oldest.name, nil, nil)
	j.Submit(j.next())
}

func (j *jobs) flip(i int) {
	j.running[i].failing = !j.running[i].failing
	j.writeCheck(j.running[i])
}

func (j *jobs) named(name string) *job {
	for _, candidate := range j.all {
		if candidate.name == name {
			return candidate
		}
	}
	j.w.t.Fatalf("the run never submitted %q", name)
	return nil
}

// refresh reads the allocations, and learns from the agent's rows whose checks are whose.
func (j *jobs) refresh(agent rows) {
	var list []allocation
	j.Get("/v1/allocations", &list)
	for _, a := range list {
		j.allocations[a.ID] = a
	}
	for key, r := range agent {
		if a, ok := j.allocationOf("service/" + r.ServiceID); ok {
			j.checks[key] = a.ID
		}
	}
}

func (j *jobs) allocationOf(key string) (allocation, bool) {
	id := j.checks[key]
	if rest, ok := strings.CutPrefix(key, "service/"+taskPrefix); ok {
		id = rest[:36]
	}
	a, ok := j.allocations[id]
	return a, ok
}

// wantedAt reports whether an allocation had been neither stopped nor ended by then.
func (j *jobs) wantedAt(a allocation, at time.Time) bool {
	for _, end := range []time.Time{j.named(a.JobID).stopped, a.TaskStates["app"].FinishedAt} {
		if !end.IsZero() && end.Before(at) {
			return false
		}
	}
	return true
}

// settled returns nil if the stopped jobs have ended and Nomad has registered the
// running ones. That is Nomad's work, and goes at its pace.
func (j *jobs) settled() error {
	agent, err := agentRows(j.w.Agent)
	if err != nil {
		return err
	}
	j.refresh(agent)
	listed := map[string]bool{}
	for key := range agent {
		a, _ := j.allocationOf(key)
		listed[a.ID] = true
	}
	for _, a := range j.allocations {
		if a.ID != j.idle && a.ClientStatus == "running" && (!listed[a.ID] || !j.named(a.JobID).stopped.IsZero()) {
			return fmt.Errorf("allocation %s of %s runs; the agent lists it: %t", a.ID, a.JobID, listed[a.ID])
		}
	}
	return nil
}
