package consul

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"testing"

	"regkeep/tokens/secret"
)

// enterprise returns a client of a stand-in for Consul Enterprise, whose token may write services
// only in the namespace team, and nodes only in the default one, both in the partition west.
func enterprise(t *testing.T, namespace string) *Client {
	t.Helper()
	mux := http.NewServeMux()
	mux.HandleFunc("POST "+authorizePath, func(w http.ResponseWriter, r *http.Request) {
		var items []struct {
			Resource, Namespace, Partition string
			Allow                          bool
		}
		if err := json.NewDecoder(r.Body).Decode(&items); err != nil {
			t.Error(err)
		}
		for i, item := range items {
			allowedIn := map[string]string{"service": "team", "node": ""}
			items[i].Allow = item.Partition == "west" && item.Namespace == allowedIn[item.Resource]
		}
		_ = json.NewEncoder(w).Encode(items)
	})
	mux.HandleFunc("GET /v1/health/state/any", func(w http.ResponseWriter, r *http.Request) {
		if slices.Contains([]string{"", "default", "*"}, r.FormValue("ns")) {
			_, _ = fmt.Fprint(w, `[{"Node": "client-1", "Status": "passing"}]`)
		} else {
			_, _ = fmt.Fprint(w, `[]`)
		}
	})
	mux.HandleFunc("GET /v1/catalog/services", func(w http.ResponseWriter, _ *http.Request) {
		_, _ = fmt.Fprint(w, `{}`)
	})
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	address, _ := url.Parse(server.URL)
	client, err := New(Options{URL: address, Transport: server.Client().Transport, Namespace: namespace,
		Partition: "west"})
	if err != nil {
		t.Fatal(err)
	}
	return client
}

func TestRightsAreAskedWhereTheyAreUsed(t *testing.T) {
	service, node := Right{"service", "web", "write"}, Right{"node", "client-1", "write"}
	for namespace, want := range map[string][]Right{"team": nil, "other": {service}} {
		lacking, err := enterprise(t, namespace).Lacks(t.Context(), secret.Token{}, service, node)
		if err != nil || !slices.Equal(lacking, want) {
			t.Errorf("in %s the token lacks %v (%v), want %v", namespace, lacking, err, want)
		}
	}
}

func TestAgentsAreFoundFromANamespace(t *testing.T) {
	if agents, err := enterprise(t, "team").Agents(t.Context(), secret.Token{}); err != nil || len(agents) != 1 {
		t.Errorf("got %v, %v", agents, err)
	}
}

func TestAnEmptyNamespaceIsToldFromAnUnreadableOne(t *testing.T) {
	for namespace, want := range map[string]bool{"team": true, "other": false} {
		reads, err := enterprise(t, namespace).ReadsServices(t.Context(), secret.Token{})
		if err != nil || reads != want {
			t.Errorf("in %s: got %t, %v", namespace, reads, err)
		}
	}
}
