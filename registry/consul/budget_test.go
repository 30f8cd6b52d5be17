package consul

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"regkeep/registry"
	"regkeep/tokens/secret"
)

// stalledAgent answers reads of its own state. It works on every other request until
// the servers are back, whether or not the caller is still there.
type stalledAgent struct {
	serversBack chan struct{}
	working     atomic.Int32
}

func (a *stalledAgent) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.Method != http.MethodGet || !strings.HasPrefix(req.URL.Path, "/v1/agent/") {
		a.working.Add(1)
		select {
		case <-a.serversBack:
		case <-req.Context().Done():
			return nil, req.Context().Err()
		}
	}
	body := io.NopCloser(strings.NewReader("{}"))
	return &http.Response{StatusCode: http.StatusOK, Header: http.Header{}, Body: body}, nil
}

func (a *stalledAgent) client(t *testing.T, budget *Budget) *Client {
	t.Helper()
	client, err := New(Options{URL: &url.URL{Scheme: "http", Host: "agent"}, Transport: a, Budget: budget})
	if err != nil {
		t.Fatal(err)
	}
	return client
}

func TestAbandonedRequestsKeepTheirPlaceInTheBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		agent, budget, token := &stalledAgent{serversBack: make(chan struct{})}, NewBudget(), secret.New("token")
		for range 20 { // each round is a reload
			client := agent.client(t, budget)
			ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
			watch := client.Watch(ctx, token, Self{Node: "node"}, func() {})
			for range 200 {
				go func() { _ = client.Verify(ctx, token) }()
				go func() { _ = client.Logout(ctx, token) }()
				go func() { _ = client.RenewSession(ctx, token, "id") }()
				go func() { _ = client.Register(ctx, token, registry.KindService, nil) }()
			}
			<-ctx.Done()
			cancel()
			watch.Stop()
			if _, err := client.NotPassing(t.Context(), token); err != nil {
				t.Fatalf("a read that needs no server: %v", err)
			}
		}
		if working := int(agent.working.Load()); working > budget.Size() {
			t.Errorf("the agent works on %d requests", working)
		}

		client := agent.client(t, budget)
		err := client.Verify(t.Context(), token)
		if !errors.Is(err, context.DeadlineExceeded) || errors.Is(err, secret.ErrNoAnswer) {
			t.Errorf("a request that found no place should be a time-out: %v", err)
		}
		if err := client.Deregister(t.Context(), token, registry.ServiceKey("a")); !errors.Is(err, errStalled) {
			t.Errorf("a write after one that is overdue: %v", err)
		}
		close(agent.serversBack)
		synctest.Wait()
		err = errors.Join(client.Verify(t.Context(), token), client.Deregister(t.Context(), token, registry.ServiceKey("a")))
		if err != nil {
			t.Errorf("once the servers are back: %v", err)
		}
	})
}

func TestRequestsThatAreNeverAnsweredAreGivenUpEverMoreSlowly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		agent, budget := &stalledAgent{serversBack: make(chan struct{})}, NewBudget()
		defer close(agent.serversBack)
		client := agent.client(t, budget)
		for began := time.Now(); time.Since(began) < 24*time.Hour; {
			_ = client.Verify(t.Context(), secret.New("token"))
		}
		if extra := int(agent.working.Load()) - cap(budget.tokens.places); extra != 8 {
			t.Errorf("in a day %d more requests were sent than the lane holds, want 8", extra)
		}
	})
}
