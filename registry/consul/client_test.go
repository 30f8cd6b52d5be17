package consul

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	"regkeep/registry"
	"regkeep/tokens/secret"
)

// faulty returns a client of a server that answers as told, and counts its requests.
func faulty(t *testing.T, readOnly bool, handle http.HandlerFunc) (*Client, *atomic.Int32) {
	t.Helper()
	var requests atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { requests.Add(1); handle(w, r) }))
	t.Cleanup(server.Close)
	address, _ := url.Parse(server.URL)
	client, err := New(Options{URL: address, Transport: server.Client().Transport, ReadOnly: readOnly})
	if err != nil {
		t.Fatal(err)
	}
	return client, &requests
}

func accept(http.ResponseWriter, *http.Request) {}

func TestNoDeregisterWithoutAnID(t *testing.T) {
	client, requests := faulty(t, false, accept)
	for _, key := range []registry.Key{{}, registry.ServiceKey(""), registry.CheckKey(""), {Kind: "node", ID: "x"}} {
		if err := client.DeleteRow(t.Context(), secret.Token{}, "node", key); !errors.Is(err, errNoID) {
			t.Errorf("%+v: %v", key, err)
		}
	}
	for _, checks := range [][]*registry.Check{nil, {{ID: registry.SerfCheckID, Status: registry.Passing}}} {
		reading := &registry.Catalog{Node: &registry.Node{Name: "node"}, View: registry.NewView(nil, checks)}
		if err := client.DeleteFailedNode(t.Context(), secret.Token{}, reading); !errors.Is(err, errNodeNotFailed) {
			t.Errorf("a node that has not failed: %v", err)
		}
	}
	if requests.Load() != 0 {
		t.Error("a request was sent")
	}
}

func TestReadOnlyClientSendsNoWrite(t *testing.T) {
	client, requests := faulty(t, true, accept)
	key := registry.ServiceKey("x" + authorizePath)
	for _, err := range []error{
		client.DeleteRow(t.Context(), secret.Token{}, "node", key),
		client.Deregister(t.Context(), secret.Token{}, key),
		client.Register(t.Context(), secret.Token{}, key.Kind, nil),
	} {
		if !errors.Is(err, errReadOnly) || requests.Load() != 0 {
			t.Errorf("got %v after %d requests", err, requests.Load())
		}
	}
}

func TestNoTokenFromTheEnvironmentAndNoRedirect(t *testing.T) {
	t.Setenv("CONSUL_HTTP_TOKEN", "ambient")
	client, requests := faulty(t, false, func(w http.ResponseWriter, r *http.Request) {
		if token := r.Header.Get("X-Consul-Token"); token != "" {
			t.Errorf("sent the token %q", token)
		}
		http.Redirect(w, r, "/v1/agent/service/deregister/other", http.StatusTemporaryRedirect)
	})
	if err := client.DeleteRow(t.Context(), secret.Token{}, "node", registry.ServiceKey("a")); err == nil || requests.Load() != 1 {
		t.Errorf("got %v after %d requests", err, requests.Load())
	}
}

func TestOnlyTheLeadersWordMakesATokenDead(t *testing.T) {
	type answer struct {
		status int
		body   string
	}
	notFound := answer{403, "ACL not found"}
	for _, tc := range []struct {
		follower, leader answer
		dead             bool
	}{
		{notFound, notFound, true},
		{notFound, answer{200, "{}"}, false},
		{notFound, answer{500, "No cluster leader"}, false},
		{answer{500, "rpc error: ACL not found"}, notFound, false},
		{answer{404, "no such page for hunter2"}, notFound, false},
	} {
		client, _ := faulty(t, false, func(w http.ResponseWriter, r *http.Request) {
			a := tc.leader
			if r.URL.Query().Has("stale") {
				a = tc.follower
			}
			w.WriteHeader(a.status)
			_, _ = fmt.Fprint(w, a.body)
		})
		err := client.Verify(t.Context(), secret.New("hunter2"))
		if err == nil || errors.Is(err, secret.ErrDead) != tc.dead || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%+v: %v", tc, err)
		}
	}
}

func TestOnlyTheAgentsOwn404ProvesAbsence(t *testing.T) {
	for body, absent := range map[string]bool{"unknown service ID: a": true, "404 page not found": false} {
		client, _ := faulty(t, false, func(w http.ResponseWriter, _ *http.Request) { http.Error(w, body, http.StatusNotFound) })
		if held, err := client.Holds(t.Context(), secret.Token{}, "a"); held || (err == nil) != absent {
			t.Errorf("%q: %t, %v", body, held, err)
		}
	}
}

func TestANodeThatRejoinedSinceTheReadingIsKept(t *testing.T) {
	client, _ := faulty(t, false, func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodGet {
			t.Errorf("%s %s was sent", r.Method, r.URL)
		}
		_, _ = w.Write([]byte(`[{"CheckID":"serfHealth","Status":"passing"}]`))
	})
	failed := []*registry.Check{{ID: registry.SerfCheckID, Status: registry.Critical}}
	reading := &registry.Catalog{Node: &registry.Node{Name: "node"}, View: registry.NewView(nil, failed)}
	if err := client.DeleteFailedNode(t.Context(), secret.Token{}, reading); !errors.Is(err, errNodeNotFailed) {
		t.Errorf("got %v", err)
	}
}
