package nomad

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
)

func TestNowIsByTheClockOfTheAgentThatAnswers(t *testing.T) {
	want := time.Unix(1e9, 0)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Date", want.UTC().Format(http.TimeFormat))
	}))
	defer server.Close()
	client, err := api.NewClient(&api.Config{Address: server.URL})
	if err != nil {
		t.Fatal(err)
	}
	if got := New(client, "").Now(t.Context()); !got.Equal(want) {
		t.Errorf("got %s", got)
	}
}
