package reconcile_test

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"

	"regkeep/integration/cluster"
	"regkeep/reconcile"
	"regkeep/reconcile/report"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/registry/definitions"
	"regkeep/registry/intent"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// rig is a Reconciler and its loop beside a Consul in memory, with the default timers.
// The owners of services use the token "owner".
type rig struct {
	*cluster.StandIn
	t       *testing.T
	options reconcile.Options
	wake    wait.Signal
	stop    func()

	mu         sync.Mutex
	controller *reconcile.Reconciler
	in         reconcile.Input
	// name is the registration token, for as long as in has no names.
	name   reconcile.Name
	report reconcile.Report
	// afterStep, if set, sees every report.
	afterStep func(reconcile.Input, reconcile.Report)
}

// withRig runs a test in a bubble. The mirror is made outside, since its threads wait in the kernel.
func withRig(t *testing.T, version string, test func(*rig)) {
	t.Helper()
	dir := datadir.Dir{Path: t.TempDir(), NoRealTime: true}
	mirror, err := dir.Follow(func() {})
	if err != nil {
		t.Fatal(err)
	}
	defer mirror.Close()
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(200 * 365 * 24 * time.Hour) // files must not be older than their folder
		r := &rig{t: t, wake: wait.NewSignal(), stop: func() {}}
		r.StandIn = cluster.NewStandIn(t, cluster.StandInOptions{DataDir: dir.Path, Version: version, WriteTime: 8 * time.Millisecond, FilesChanged: r.wake.Notify})
		r.options = reconcile.Options{
			DataDir: dir, Mirror: mirror, Log: intent.InMemory(), Logger: hclog.NewNullLogger(),
			Rules: scope.Rules{MaxDeletes: 100}, GC: true, Wake: r.wake.Notify,
		}
		r.connect(r.StandIn)
		r.Mint("owner")
		r.Mint("cleanup")
		r.in.Cleanup = new(secret.New("cleanup"))
		r.name.Role = registry.RegistrationRole
		r.rotate("token-0")
		defer func() {
			r.stop()
			time.Sleep(time.Minute) // for writes that outlive their caller
		}()
		test(r)
	})
}

func (r *rig) connect(transport http.RoundTripper) {
	client, err := consul.New(consul.Options{URL: &url.URL{Scheme: "http", Host: "agent"}, Transport: transport})
	if err != nil {
		r.t.Fatal(err)
	}
	r.options.Consul = client
}

// start runs the loop, and lets it settle.
func (r *rig) start() {
	r.stop()
	ctx, cancel := context.WithCancel(r.t.Context())
	controller := reconcile.New(r.options)
	r.change(func() { r.controller = controller })
	var running sync.WaitGroup
	r.stop = func() { cancel(); running.Wait() }
	running.Go(func() {
		defer controller.Close()
		for instant, steps := time.Now(), 0; ctx.Err() == nil; steps++ {
			if time.Now().After(instant) {
				instant, steps = time.Now(), 0
			}
			if steps > 1000 {
				r.t.Error("the controller is always due")
				return
			}
			next := r.step(ctx, controller)
			select {
			case <-ctx.Done():
			case <-r.wake:
			case <-time.After(time.Until(next)):
			}
		}
	})
	time.Sleep(2 * time.Second)
}

func (r *rig) input() reconcile.Input {
	in := r.in
	if len(in.Names) == 0 {
		in.Names = []reconcile.Name{r.name}
	}
	return in
}

// step puts the options in force first, as the daemon does.
func (r *rig) step(ctx context.Context, controller *reconcile.Reconciler) time.Time {
	r.mu.Lock()
	in, options := r.input(), r.options
	r.mu.Unlock()
	controller.Configure(options)
	step := controller.Step(ctx, in)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.report = step
	if r.afterStep != nil && ctx.Err() == nil {
		r.afterStep(in, step)
	}
	return step.Next
}

func (r *rig) change(f func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	f()
	r.wake.Notify()
}

func (r *rig) last() reconcile.Report {
	synctest.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	step := r.report
	step.Entries = r.controller.Entries()
	return step
}

// rotate makes a new token the registration token. The old ones stay alive.
func (r *rig) rotate(token string) {
	r.Mint(token)
	r.change(func() {
		r.name.Current = new(secret.New(token))
		r.name.Held = append([]secret.Token{*r.name.Current}, r.name.Held...)
	})
}

func (r *rig) declare(files map[string]string) {
	dir := r.t.TempDir()
	for name, content := range files {
		writeFile(r.t, dir, name, content)
	}
	r.change(func() { r.name.Declared = definitions.Load(dir) })
}

func (r *rig) put(token, path, body string) {
	r.t.Helper()
	if status, answer := r.Do(token, http.MethodPut, path, body); status != http.StatusOK {
		r.t.Fatalf("PUT %s: %d %s", path, status, answer)
	}
}

// register registers passing services, each with the check "service:ID".
func (r *rig) register(token string, ids ...string) {
	for _, id := range ids {
		r.put(token, "/v1/agent/service/register", fmt.Sprintf(`{"ID":%q,"Name":"web","Port":80,"Check":{"TTL":"24h","Status":"passing"}}`, id))
	}
}

func (r *rig) plant(id string) {
	r.put("owner", "/v1/catalog/register", fmt.Sprintf(`{"Service":{"ID":%q,"Service":"web"}}`, id))
}

func numbered(prefix string, count int) (ids []string) {
	for i := range count {
		ids = append(ids, fmt.Sprintf("%s-%03d", prefix, i))
	}
	return ids
}

// within waits until something holds, and fails if that takes longer than the limit.
func (r *rig) within(limit time.Duration, what string, holds func() bool) {
	r.t.Helper()
	for end := time.Now().Add(limit); !holds(); time.Sleep(min(limit/20, 250*time.Millisecond)) {
		if time.Now().After(end) {
			r.t.Fatalf("after %s it does not hold that %s; the problems are %v", limit, what, r.last().Problems)
		}
	}
}

// wrong lists the entries that are not on the token, or whose row is not true.
func (r *rig) wrong(token string) (keys []string) {
	for key, e := range r.Entries() {
		if e.Token != token || e.AtAgent != e.InCatalog {
			keys = append(keys, key)
		}
	}
	return keys
}

func (r *rig) allOn(token string) func() bool { return func() bool { return len(r.wrong(token)) == 0 } }

func (r *rig) gone(key string) func() bool {
	return func() bool { return r.Entries()[key] == cluster.StandInEntry{} }
}

func (r *rig) hasProblem(code problem.Code) func() bool {
	return func() bool {
		return slices.ContainsFunc(r.last().Problems, func(p problem.Problem) bool { return p.Code == code })
	}
}

// sent lists regkeep's own requests under a path, from a time on.
func (r *rig) sent(since time.Time, pathPrefix string) []cluster.StandInRequest {
	return slices.DeleteFunc(r.Requests(pathPrefix), func(request cluster.StandInRequest) bool {
		return request.Time.Before(since) || request.Token == "owner"
	})
}

// wholeReadings counts the unfiltered reads of the agent's services.
func (r *rig) wholeReadings(since time.Time) (count int) {
	for _, request := range r.sent(since, "/v1/agent/services") {
		if !strings.Contains(request.Query, "filter") {
			count++
		}
	}
	return count
}

func (r *rig) stateOf(id string) report.State {
	return stateOf(r.last(), id)
}
