package orphan

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"testing"

	"github.com/hashicorp/go-hclog"

	"regkeep/integration/cluster"
	"regkeep/reconcile/internal/apply"
	"regkeep/reconcile/internal/intentlog"
	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/plan"
	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
)

// plantedRow is a node with one orphan, and the source of a deleter.
type plantedRow struct {
	*cluster.StandIn
	client *consul.Client
	token  secret.Token
	seen   *node.Observation
}

func plantRow(t *testing.T, freshness consul.Freshness) plantedRow {
	t.Helper()
	n := plantedRow{StandIn: cluster.NewStandIn(t, cluster.StandInOptions{DataDir: t.TempDir()}), token: secret.New("ours")}
	n.Mint("ours")
	n.Do("ours", http.MethodPut, "/v1/catalog/register", `{"Service":{"ID":"web","Service":"web"}}`)
	client, err := consul.New(consul.Options{URL: &url.URL{Scheme: "http", Host: "agent"}, Transport: n.StandIn})
	if err != nil {
		t.Fatal(err)
	}
	catalog, err := client.Catalog(t.Context(), n.token, cluster.StandInNode, freshness)
	if err != nil {
		t.Fatal(err)
	}
	local := &node.Local{NodeID: catalog.Node.ID, Agent: registry.NewView(nil, nil), Absent: map[string]error{"web": nil}}
	n.client, n.seen = client, &node.Observation{Node: cluster.StandInNode, Catalog: catalog, Local: local}
	return n
}

func (n plantedRow) again(context.Context) (*node.Observation, []Evidence, error) {
	evidence, _ := Find(n.seen, scope.Rules{}, nil)
	return n.seen, evidence, nil
}

func (n plantedRow) readCatalog(ctx context.Context) (*registry.Catalog, error) {
	return n.client.Catalog(ctx, n.token, n.seen.Node, consul.Consistent)
}

func (n plantedRow) orphans() []*Orphan {
	evidence, _ := Find(n.seen, scope.Rules{}, nil)
	o := describe(n.seen, evidence[0])
	o.Result = Planned
	return []*Orphan{o}
}

// Both the daemon and a sweep delete through it.
func TestTheDeleterRefusesAReadingThatIsNotTheLeaders(t *testing.T) {
	for freshness, want := range map[consul.Freshness]Result{consul.Consistent: Removed, consul.Stale: Failed} {
		n := plantRow(t, freshness)
		orphans := n.orphans()
		newDeleter(n.client, nil, n.token, 1).remove(t.Context(), n, orphans)
		if sent := n.Requests("/v1/catalog/deregister"); orphans[0].Result != want || (len(sent) == 1) != (want == Removed) {
			t.Errorf("%s: got %+v and the requests %v", freshness, orphans[0], sent)
		}
	}
}

func TestTheCleanerRefusesAReadingThatIsNotTheLeaders(t *testing.T) {
	n := plantRow(t, consul.Stale)
	tombstone := tombstoneClear{Task: task.Task{Action: task.Tombstone, Key: registry.ServiceKey("db")}}
	for name, p := range map[string]Plan{
		"a delete":    {seen: n.seen, deletes: n.orphans()},
		"a tombstone": {seen: n.seen, tombstones: []tombstoneClear{tombstone}},
	} {
		t.Run(name, func(t *testing.T) {
			history := intentlog.History{Log: intent.InMemory(), Logger: hclog.NewNullLogger()}
			cleaner := NewCleaner(nil, history.Log, &plan.Facts{Cleanup: &n.token})
			_, next := cleaner.Apply(t.Context(), apply.Applier{History: history}, p, func() error {
				t.Fatal("it was recorded, to be carried out")
				return nil
			})
			if next.IsZero() {
				t.Error("no other reading is asked for")
			}
		})
	}
}

func TestARepairRefusesAReadingThatIsNotTheLeaders(t *testing.T) {
	n := plantRow(t, consul.Stale)
	n.seen.Local.Agent = n.seen.Catalog.View
	steps := []plan.Step{
		{Token: n.token, Keys: []registry.Key{registry.ServiceKey("web")}},
		{Token: n.token, Row: n.seen.Catalog.Check(registry.SerfCheckID)},
	}
	for _, outcome := range (apply.Applier{Consul: n.client}).Repair(t.Context(), n.seen, steps) {
		if !errors.Is(outcome.Err, node.ErrStale) {
			t.Errorf("got %v", outcome.Err)
		}
	}
	if writes := n.Requests("/v1/catalog/register"); len(writes) != 1 {
		t.Errorf("beside the planting, it sent %v", writes[1:])
	}
}
