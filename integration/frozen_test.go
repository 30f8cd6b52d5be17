package integration

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"

	"regkeep/integration/cluster"
)

// startApp serves an HTTP check with the status code that it is given.
func startApp(t *testing.T) (url string, code *atomic.Int32) {
	code = new(atomic.Int32)
	code.Store(http.StatusOK)
	app := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(int(code.Load()))
	}))
	t.Cleanup(app.Close)
	return app.URL, code
}

// rowsDiffer compares catalog rows, but for some of their fields.
func rowsDiffer(a, b object, butFor ...string) bool {
	a, b = maps.Clone(a), maps.Clone(b)
	for _, field := range append(butFor, "ModifyIndex") {
		delete(a, field)
		delete(b, field)
	}
	return !reflect.DeepEqual(a, b)
}

func TestDeadInstanceOnSomeoneElsesDeadTokenLeavesServiceAndReturns(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	url, code := startApp(t)
	theirs := n.Mint(cluster.NodeChecksPolicy(n.Agent.Node))
	probed := func(id, address string) object {
		return object{"Name": id, "Address": address, "Tags": []string{"v1"},
			"Check": object{"CheckID": id, "HTTP": url, "Interval": "1s"}}
	}
	n.Agent.Register(theirs, probed("web", "10.0.0.1"))
	n.Agent.Register(theirs, probed("excluded", "10.0.0.1"))
	n.Agent.As(theirs.Secret).Put("/v1/agent/check/register", object{"Name": "node", "HTTP": url, "Interval": "1s"})
	n.Agent.Register(theirs, object{"Name": "warned", "Check": object{"CheckID": "warned",
		"TTL": "1h", "Status": "warning"}})
	n.WriteFile(n.Agent.ConfigDir()+"/configured.json", fmt.Sprintf(
		`{"service": {"name": "configured", "token": %q,
		  "check": {"id": "configured", "http": %q, "interval": "1s"}}}`, theirs.Secret, url))
	n.Agent.Reload()
	for _, id := range []string{"web", "excluded", "node", "configured"} {
		n.Agent.WaitCheck(id, "passing")
	}
	n.Revoke(theirs)
	frozen := n.Agent.Catalog()
	d := n.startDaemon("-exclude", "excluded")

	t.Log("the agent still takes the revoked token, and its owner uses that")
	n.Agent.Register(theirs, probed("web", "10.0.0.66"))
	n.Agent.Register(theirs, probed("new", "10.0.0.66"))
	n.Agent.SetCheck("warned", "passing")
	code.Store(http.StatusServiceUnavailable)

	n.Agent.WaitCheck("web", "critical")
	n.Agent.WaitCheck("configured", "critical")
	d.WaitStatus("what is published and what is not is said", func(s cluster.Status) bool {
		return s.Code == 3 && strings.Contains(s.Entry("web").Detail, "has published") &&
			strings.Contains(s.Entry("node").Detail, "every service")
	})
	now := n.Agent.Catalog()
	if !reflect.DeepEqual(now.Services, frozen.Services) || len(now.Checks) != len(frozen.Checks) ||
		rowsDiffer(now.Checks["web"], frozen.Checks["web"], "Status", "Output") ||
		strings.Contains(fmt.Sprint(now.Checks), "Unavailable") {
		t.Errorf("more than a status was published: the catalog had %v, and has %v", frozen, now)
	}
	err := errors.Join(n.Agent.CheckIs("excluded", "passing"), n.Agent.CheckIs("node", "passing"), n.Agent.AllOn(theirs))
	if err != nil {
		t.Error(err)
	}

	t.Log("a worse status goes as far as it froze and no further, also if regkeep has lost its state")
	n.Agent.SetCheck("warned", "critical")
	n.Agent.WaitCheck("warned", "critical")
	d.Kill()
	if err := os.RemoveAll(d.StateDir); err != nil {
		t.Fatal(err)
	}
	code.Store(http.StatusOK)
	n.Agent.SetCheck("warned", "passing")
	d.Start()
	cluster.Eventually(t, "every row is as it froze", func() error {
		for id, row := range n.Agent.Catalog().Checks {
			if rowsDiffer(row, frozen.Checks[id]) {
				return fmt.Errorf("%v was %v", row, frozen.Checks[id])
			}
		}
		return nil
	})
}

func TestLapseOfAFrozenCheckIsPublishedOnlyIfItsOwnerHasAnotherToken(t *testing.T) {
	t.Parallel()
	// With a short cache, the agent soon refuses the revoked token as the servers do.
	shortCache := cluster.Options{Config: map[string]string{"client-1": `acl { token_ttl = "1s" }`}}
	n := startNode(t, shortCache, cluster.RegistrationPolicy)
	n.setToken(n.Mint(`service_prefix "" { policy = "read" }
		service_prefix "dies" { policy = "write" } service_prefix "locked" { policy = "write" }
		node_prefix "" { policy = "read" } agent_prefix "" { policy = "read" }`))
	theirs := n.Mint(n.policy)
	for _, id := range []string{"dies", "locked"} {
		n.Agent.Register(theirs, object{"Name": id, "Port": 80, "Check": object{"CheckID": id, "TTL": "5s",
			"Status": "passing"},
			"Connect": object{"SidecarService": object{"Check": object{"CheckID": id + "-alias",
				"AliasService": id, "Status": "passing"}}}})
	}
	n.Agent.RegisterPassing(theirs, "unwritable")
	beat := func(ids ...string) {
		for _, id := range ids {
			n.Agent.SetCheck(id, "passing")
		}
	}
	cluster.Eventually(t, "all are passing", func() error {
		beat("dies", "locked")
		return errors.Join(n.Agent.CheckIs("dies", "passing"), n.Agent.CheckIs("dies-alias", "passing"),
			n.Agent.CheckIs("locked", "passing"), n.Agent.CheckIs("locked-alias", "passing"))
	})
	n.Revoke(theirs)
	n.Agent.SetCheck("unwritable-ttl", "critical")
	d := n.startDaemon()

	d.WaitStatus("one lapse is held back, and a missing rule is named", func(s cluster.Status) bool {
		beat("dies")
		return strings.Contains(s.Entry("locked").Detail, "may have been refused") &&
			hasProblem(s, "permission", "unwritable-ttl", `service "web" { policy = "write" }`)
	})
	beat("dies")

	n.Agent.WaitCheck("dies", "critical")
	n.Agent.WaitCheck("dies-alias", "critical")
	if err := errors.Join(n.Agent.CheckIs("locked", "passing"), n.Agent.CheckIs("locked-alias", "passing")); err != nil {
		t.Error(err)
	}
}
