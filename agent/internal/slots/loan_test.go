package slots

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"net/url"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
)

// fakeAgent is an http.RoundTripper. Its catalog has the service "far", and the agent itself has "near".
type fakeAgent struct {
	may     map[string]string // the one thing that each token may write, as "resource name"
	refuses string            // the beginning of the paths that fail
	sets    int               // of the slot default
}

func (a *fakeAgent) RoundTrip(r *http.Request) (*http.Response, error) {
	w := httptest.NewRecorder()
	switch path := r.URL.Path; {
	case a.refuses != "" && strings.HasPrefix(path, a.refuses):
		http.Error(w, "no", http.StatusInternalServerError)
	case path == "/v1/internal/acl/authorize":
		var asked []struct {
			consul.Right
			Allow bool
		}
		_ = json.NewDecoder(r.Body).Decode(&asked)
		for i, right := range asked {
			asked[i].Allow = a.may[r.Header.Get("X-Consul-Token")] == right.Resource+" "+right.Segment
		}
		_ = json.NewEncoder(w).Encode(asked)
	case path == "/v1/agent/token/default":
		a.sets++
	default:
		_, _ = w.WriteString(map[string]string{
			"/v1/agent/self":       `{"Config": {"NodeName": "n", "Datacenter": "dc1", "Version": "1.16.4"}}`,
			"/v1/agent/services":   `{"near-1": {"Service": "near"}}`,
			"/v1/catalog/services": `{"far": []}`,
			"/v1/acl/token/self":   `{"ServiceIdentities": [{"ServiceName": "own"}]}`,
		}[path])
	}
	return w.Result(), nil
}

func (a *fakeAgent) slots(t *testing.T, defaultWriter string) *Slots {
	client, err := consul.New(consul.Options{URL: &url.URL{Scheme: "http", Host: "agent"}, Transport: a})
	if err != nil {
		t.Fatal(err)
	}
	return New(Options{
		Settings: Settings{
			Names: map[string]string{"agent": "web", "default": "web"}, DefaultWriter: defaultWriter, Consul: client,
			File: File{Path: filepath.Join(t.TempDir(), "tokens.json")},
		},
		Log: intent.InMemory(), Changed: func() {},
		Cleanup: func() *secret.Token { return new(secret.New("cleanup")) },
		IsDead:  func(string, secret.Token) bool { return false },
	})
}

func TestWhichTokensGoInTheDefaultSlot(t *testing.T) {
	for name, c := range map[string]struct {
		token, anonymous, refuses, writer string
		want                              bool
	}{
		"one that reads":                   {want: true},
		"a writer of a local service":      {token: "service near"},
		"a writer of another service":      {token: "service far"},
		"a writer of its identity":         {token: "service own"},
		"a writer of its namesake":         {token: "service web"},
		"a writer of the node":             {token: "node n"},
		"an operator":                      {token: "operator "},
		"a write that everyone has":        {token: "service near", anonymous: "service near", want: true},
		"a writer that the settings name":  {token: "service near", writer: "web", want: true},
		"a writer, with another one named": {token: "service near", writer: "db"},
		"rights that cannot be asked":      {refuses: "/v1/internal"},
		"a catalog that cannot be read":    {refuses: "/v1/catalog"},
		"an agent that is down":            {refuses: "/"},
	} {
		t.Run(name, func(t *testing.T) {
			agent := &fakeAgent{may: map[string]string{"new": c.token, "anonymous": c.anonymous}, refuses: c.refuses}
			s := agent.slots(t, c.writer)

			err := s.Sink("web").Put(t.Context(), secret.New("new"))
			_ = s.refresh(t.Context(), true)

			file, _ := s.File.Read()
			if (err == nil) != c.want || (agent.sets > 0) != c.want || file["default"].IsZero() == c.want {
				t.Errorf("it was set %d times, and the file has %d slots: %v", agent.sets, len(file), err)
			}
			if inFile, _ := s.InFile(); file["agent"].IsZero() || c.refuses != "" && inFile["web"].IsZero() {
				t.Error("the agent's start is held up")
			}
		})
	}
}

func TestATokenInTheDefaultSlotThatGainsAWriteIsReported(t *testing.T) {
	agent := &fakeAgent{may: map[string]string{}}
	s := agent.slots(t, "")
	if err := s.Sink("web").Put(t.Context(), secret.New("new")); err != nil {
		t.Fatal(err)
	}
	for _, write := range []string{"service far", ""} {
		agent.may["new"], s.checked = write, time.Now().Add(-recheckEvery)
		_ = s.refresh(t.Context(), true)
		agent.sets = 0
		_ = s.refresh(t.Context(), true)
		if problems := s.Problems(); (len(problems) == 1) != (write != "") || (agent.sets == 0) != (write != "") {
			t.Errorf("with the write %q it was set %d times, and the problems are %v", write, agent.sets, problems)
		}
	}
}
