package nomad

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"github.com/hashicorp/nomad/api"
)

func TestTheSearchForANodeIsRepeatedOnlyOnceItIsNotReady(t *testing.T) {
	var searches atomic.Int32
	var down atomic.Bool
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Nomad-Index", "1")
		w.Header().Set("X-Nomad-LastContact", "0")
		if r.URL.Path == "/v1/nodes" {
			searches.Add(1)
			_, _ = fmt.Fprint(w, `[{"ID":"a"}]`)
			return
		}
		_, _ = fmt.Fprintf(w, `{"ID":"a","Status":%q,"Attributes":{"unique.consul.name":"n","consul.datacenter":"dc1"}}`,
			map[bool]string{false: Ready, true: Down}[down.Load()])
	}))
	defer server.Close()
	apiClient, err := api.NewClient(&api.Config{Address: server.URL, HttpClient: server.Client()})
	if err != nil {
		t.Fatal(err)
	}
	client := New(apiClient, "")

	for i, want := range []int32{1, 1, 2} {
		down.Store(i == 2)
		if nodes, err := client.Nodes(t.Context(), "n", "dc1"); err != nil || len(nodes) != 1 || searches.Load() != want {
			t.Errorf("call %d: %v, %v after %d searches, want %d", i, nodes, err, searches.Load(), want)
		}
	}
}
