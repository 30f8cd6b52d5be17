package integration

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"regkeep/integration/cluster"
)

// datacenterCleanupPolicy is the least that cleanup needs to cover every node.
const datacenterCleanupPolicy = `
service_prefix "" { policy = "read" }
node_prefix "" { policy = "write" }
agent_prefix "" { policy = "read" }
`

// cleanupRig runs `regkeep cleanup` through a proxy, with only the cleanup token.
type cleanupRig struct {
	*node
	consul *cluster.Proxy
	env    []string
}

func newCleanupRig(t *testing.T, clients int) *cleanupRig {
	t.Helper()
	n := startNode(t, cluster.Options{Clients: clients, AgentPolicy: cluster.BlindCleanupPolicy}, cluster.RegistrationPolicy)
	return &cleanupRig{node: n, consul: n.StartProxy(n.Agent.URL)}
}

func (s *cleanupRig) args(flags ...string) []string {
	return slices.Concat([]string{"cleanup", "-consul-addr", s.consul.URL, "-cleanup-token-file", s.cleanupFile, "-grace", "100ms"}, flags)
}

func (s *cleanupRig) text(code int, flags ...string) string {
	s.t.Helper()
	result := s.StartRegkeep(s.env, s.args(flags...)...).Result()
	if result.Code != code {
		s.t.Fatalf("cleanup %q: want exit code %d, got %s", flags, code, result)
	}
	return result.Stdout
}

func (s *cleanupRig) cleanup(code int, flags ...string) findings {
	s.t.Helper()
	return parseFindings(s.t, s.text(code, slices.Concat(flags, []string{"-json"})...))
}

func (s *cleanupRig) wantServices(ids ...string) {
	s.t.Helper()
	if err := s.Agent.ServicesAre(ids...); err != nil {
		s.t.Fatal(err)
	}
}

func (s *cleanupRig) wantNoWrites() {
	s.t.Helper()
	if err := none(s.consul.Writes()); err != nil {
		s.t.Fatal(err)
	}
}

// findings is the output of `regkeep cleanup -json`.
type findings struct {
	t       *testing.T
	Nodes   int      `json:"nodes"`
	Notes   []string `json:"notes"`
	Orphans []struct {
		cluster.Orphan
		Detail   string   `json:"detail"`
		Services []object `json:"services"`
		Checks   []object `json:"checks"`
	} `json:"orphans"`
	Unchecked []struct {
		Reason   string   `json:"reason"`
		Examples []string `json:"examples"`
	} `json:"unchecked"`
}

func parseFindings(t *testing.T, stdout string) findings {
	t.Helper()
	f := findings{t: t}
	if err := json.Unmarshal([]byte(stdout), &f); err != nil || f.Orphans == nil {
		t.Fatalf("want one object with a list of orphans: %v\n%s", err, stdout)
	}
	return f
}

// outcomes maps the ID of an entry, or the name of a node, to "KIND RESULT".
type outcomes map[string]string

func (f findings) want(want outcomes) findings {
	f.t.Helper()
	got := outcomes{}
	for _, o := range f.Orphans {
		id := o.ServiceID + o.CheckID
		if id == "" {
			id = o.Node
		}
		got[id] = o.Kind + " " + o.Result
		if o.Evidence == "" || o.Row == nil {
			f.t.Errorf("%s has no evidence or no row: %+v", id, o)
		}
	}
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		f.t.Fatalf("orphans (-want +got):\n%s\n%+v\nunchecked: %+v", diff, f.Orphans, f.Unchecked)
	}
	return f
}

func (f findings) wantUnchecked(reason string) {
	f.t.Helper()
	for _, gap := range f.Unchecked {
		if strings.Contains(gap.Reason, reason) {
			return
		}
	}
	f.t.Errorf("nothing is unchecked for the reason %q: %+v", reason, f.Unchecked)
}

// unwrapped has the words of a text on one line.
func unwrapped(text string) string { return strings.Join(strings.Fields(text), " ") }

func wantMentions(t *testing.T, text string, mentions ...string) {
	t.Helper()
	for _, mention := range mentions {
		if !strings.Contains(text, mention) && !strings.Contains(unwrapped(text), mention) {
			t.Errorf("want %q in:\n%s", mention, text)
		}
	}
}
