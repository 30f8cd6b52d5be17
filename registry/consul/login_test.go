package consul

import (
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"testing"

	"regkeep/tokens/secret"
)

func TestALoginLooksForItsMethodInTheDefaultNamespaceFirst(t *testing.T) {
	for methodIn, want := range map[string][]string{"": {""}, "team": {"", "team"}} {
		var asked []string
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			query := r.URL.Query()
			asked = append(asked, query.Get("ns"))
			if query.Get("ns") != methodIn || query.Get("partition") != "east" {
				http.Error(w, "ACL not found", http.StatusForbidden)
				return
			}
			_, _ = io.WriteString(w, `{"AccessorID":"accessor","SecretID":"secret"}`)
		}))
		address, _ := url.Parse(server.URL)
		client, err := New(Options{URL: address, Transport: server.Client().Transport, Namespace: "team", Partition: "east"})
		if err != nil {
			t.Fatal(err)
		}
		_, err = client.Login(t.Context(), "machines", secret.New("jwt"), "registration")
		server.Close()
		if err != nil || !slices.Equal(asked, want) {
			t.Errorf("with the method in %q: asked in %q, and got %v", methodIn, asked, err)
		}
	}
}
