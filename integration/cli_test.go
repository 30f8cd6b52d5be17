package integration

import (
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

func TestWaitsForAnUnreachableAgent(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Agent.Stop()
	d := n.Agent.NewDaemon(n.flags()...)
	d.ConsulAddr = n.Agent.URL

	d.Start()

	if status := d.WaitProblem("consul-agent"); status.Ready {
		t.Errorf("regkeep is ready without an agent: %+v", status)
	}
	n.Agent.Start()
	d.WaitHealthy()
}

func TestStatusAndLogDescribeARotation(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Agent.RegisterPassing(n.token, "web-1")
	d := n.startDaemon()
	n.rotate()

	want := cluster.EntryStatus{Kind: "service", ID: "web-1", Name: "web", Origin: "adopted", State: "ok", InScope: true, Role: "registration", Token: n.token.Fingerprint(), Accessor: n.token.Accessor}
	s := d.WaitStatus("the entry is on the new token", func(s cluster.Status) bool { return s.Code == 0 && s.Entry("web-1") == want })
	if s.Node != n.Agent.Node || s.Datacenter != "dc1" || !strings.HasPrefix(s.ConsulVersion, n.Version.String()) || s.Current("registration").Entries != 1 {
		t.Errorf("status is %+v", s)
	}
	for command, flag := range map[string]string{"status": "-all", "log": "-id=web-*"} {
		if result := d.Run(command, flag); result.Code != 0 || !strings.Contains(result.Stdout, "web-1") {
			t.Errorf("regkeep %s: %s", command, result)
		}
	}

	d.Stop() // The history is then read from the file.
	if moves := d.Events("move"); len(moves) != 1 || moves[0].ID != "web-1" || moves[0].Reason == "" {
		t.Errorf("the history has moves %+v, want one of web-1 with a reason", moves)
	}
}
