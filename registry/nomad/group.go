package nomad

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/url"
	"regexp"
	"slices"

	"github.com/hashicorp/nomad/api"
	"golang.org/x/sync/errgroup"
)

// Group is what a version of a task group has that may log in to Consul, or register there.
type Group struct {
	Tasks    []string
	Services []Service
	// Former has the patterns of the services of the job's other versions. An update in place
	// leaves their tokens with the allocation.
	Former []string
	// Lasting has those that are in every version that Nomad remembers.
	Lasting []string
}

// MayHaveAdded reports whether a service may have come with an update in place.
func (g Group) MayHaveAdded(service Service) bool {
	return len(g.Former) > 0 && !slices.Contains(g.Lasting, service.Pattern)
}

// Service is one of a group's Consul services.
type Service struct {
	// Pattern is its name, with * for each variable that only the client knows.
	Pattern string
	Task    string // empty for one of the group itself
	// LogsIn is set if it has a workload identity.
	LogsIn bool
	// Elsewhere is set if it names a Consul cluster or namespace, as only Enterprise can.
	Elsewhere bool
}

type jobSpec struct {
	ID, Name, Namespace string
	SubmitTime          int64
	TaskGroups          []struct {
		Name     string
		Consul   consulSpec
		Services []serviceSpec
		Tasks    []struct {
			Name     string
			Consul   consulSpec
			Env      map[string]string
			Services []serviceSpec
		}
	}
}

type consulSpec struct{ Namespace string }

type serviceSpec struct {
	Name, Provider, Cluster string
	Identity                *struct{}
}

var variable = regexp.MustCompile(`\$\{[^}]*\}`)

// group is empty if the job has none of that name.
func (j jobSpec) group(name string) (g Group) {
	for _, spec := range j.TaskGroups {
		if spec.Name != name {
			continue
		}
		known := map[string]string{
			"NOMAD_JOB_NAME": j.Name, "NOMAD_JOB_ID": j.ID, "NOMAD_NAMESPACE": j.Namespace, "NOMAD_GROUP_NAME": name,
		}
		g.add(spec.Services, "", spec.Consul, known)
		for _, task := range spec.Tasks {
			ofTask := maps.Clone(known)
			ofTask["NOMAD_TASK_NAME"] = task.Name
			maps.DeleteFunc(ofTask, func(name, _ string) bool { _, overridden := task.Env[name]; return overridden })
			g.Tasks = append(g.Tasks, task.Name)
			g.add(task.Services, task.Name, cmp.Or(task.Consul, spec.Consul), ofTask)
		}
	}
	return g
}

func (g *Group) add(services []serviceSpec, task string, consul consulSpec, known map[string]string) {
	for _, s := range services {
		if s.Provider != "" && s.Provider != "consul" {
			continue
		}
		pattern := variable.ReplaceAllStringFunc(s.Name, func(use string) string {
			return cmp.Or(known[use[len("${"):len(use)-len("}")]], "*")
		})
		elsewhere := cmp.Or(s.Cluster, "default") != "default" || cmp.Or(consul.Namespace, "default") != "default"
		g.Services = append(g.Services, Service{pattern, task, s.Identity != nil, elsewhere})
	}
}

// Detail is one allocation, read by its ID.
type Detail struct {
	ClientStatus, DesiredStatus string
	TaskStates                  map[string]struct{ State string }
	Job                         jobSpec
}

// Runs reports whether the allocation is steady, and one of its tasks runs. "" stands for the group.
func (d Detail) Runs(task string) bool {
	steady := (&Allocation{ClientStatus: d.ClientStatus, DesiredStatus: d.DesiredStatus}).Steady()
	return steady && (task == "" || d.TaskStates[task].State == Running)
}

// Group is that of the allocation as it is now.
func (d Detail) Group(a *Allocation) Group { return d.Job.group(a.TaskGroup) }

// Detail returns the zero Detail for an allocation that Nomad has forgotten.
func (c *Client) Detail(ctx context.Context, a *Allocation) (Detail, error) {
	detail, _, err := query[Detail](ctx, c.api, "/v1/allocation/"+url.PathEscape(a.ID), a.where())
	if answer, ok := errors.AsType[*answerError](err); ok && answer.text == "alloc not found" {
		return Detail{}, nil
	}
	if err == nil && len(detail.Group(a).Tasks) == 0 {
		err = errNotNomad
	}
	return detail, err
}

func (a *Allocation) where() api.QueryOptions {
	return api.QueryOptions{Region: a.Region, Namespace: a.Namespace}
}

// ReadGroups gives each allocation that has not ended its Group, and drops those that Nomad has
// forgotten meanwhile. Steady allocations of one version share a reading. The others may be of an
// earlier job of the same name, whose versions had the same numbers.
func (c *Client) ReadGroups(ctx context.Context, census *Census) error {
	type version struct {
		region, namespace, job, group, allocation string
		number                                    uint64
	}
	alike := map[version][]*Allocation{}
	for _, a := range census.Allocations {
		key := version{a.Region, a.Namespace, a.JobID, a.TaskGroup, "", a.JobVersion}
		if !a.Steady() {
			key.allocation = a.ID
		}
		if !a.Ended() {
			alike[key] = append(alike[key], a)
		}
	}
	reading, ctx := errgroup.WithContext(ctx)
	reading.SetLimit(parallel)
	for _, allocations := range alike {
		reading.Go(func() error { return c.readGroup(ctx, allocations) })
	}
	if err := reading.Wait(); err != nil {
		return err
	}
	maps.DeleteFunc(census.Allocations, func(_ string, a *Allocation) bool { return a.Group == nil && !a.Ended() })
	return nil
}

func (c *Client) readGroup(ctx context.Context, allocations []*Allocation) error {
	for i, first := range allocations {
		detail, err := c.Detail(ctx, first)
		if err != nil {
			return err
		}
		if detail.ClientStatus == "" {
			continue
		}
		group, rest := detail.Group(first), allocations[i:]
		if slices.ContainsFunc(rest, func(a *Allocation) bool { return a.CreateTime < detail.Job.SubmitTime }) {
			err = c.addHistory(ctx, first, &group)
		}
		for _, a := range rest {
			a.Group = &group
		}
		return err
	}
	return nil
}

// addHistory is for an allocation that was updated in place. Nomad keeps a job's last six versions.
func (c *Client) addHistory(ctx context.Context, a *Allocation, g *Group) error {
	history, _, err := query[struct{ Versions []jobSpec }](ctx, c.api, "/v1/job/"+url.PathEscape(a.JobID)+"/versions", a.where())
	if isNotFound(err) { // it was purged
		return nil
	}
	versions := map[string]int{}
	for _, job := range history.Versions {
		for _, service := range job.group(a.TaskGroup).Services {
			versions[service.Pattern]++
		}
	}
	for pattern, count := range versions {
		g.Former = append(g.Former, pattern)
		if count >= len(history.Versions) {
			g.Lasting = append(g.Lasting, pattern)
		}
	}
	return err
}
