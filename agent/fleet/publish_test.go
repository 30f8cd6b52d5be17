package fleet

import (
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"regkeep/registry/consul"
	"regkeep/tokens/wait"
)

// store is one key and its sessions, as an http.RoundTripper.
type store struct {
	mu               sync.Mutex
	value            string
	writes, renewals int
	refuseWrites     bool
	down             bool
	summary          Summary
}

func (s *store) with(f func()) { s.mu.Lock(); defer s.mu.Unlock(); f() }

func (s *store) RoundTrip(r *http.Request) (*http.Response, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	w := httptest.NewRecorder()
	switch path := r.URL.Path; {
	case s.down:
		http.Error(w, "No cluster leader", http.StatusInternalServerError)
	case r.Method == http.MethodGet:
		_, _ = fmt.Fprintf(w, `[{"Session": "s", "Value": %q}]`, base64.StdEncoding.EncodeToString([]byte(s.value)))
	case strings.Contains(path, "/renew/"):
		s.renewals++
	case strings.Contains(path, "/destroy/"):
		s.value = ""
	case strings.Contains(path, "/create"):
		_, _ = w.WriteString(`{"ID": "s"}`)
	case s.refuseWrites:
		http.Error(w, "Permission denied", http.StatusForbidden)
	default:
		body, _ := io.ReadAll(r.Body)
		s.value, s.writes = string(body), s.writes+1
		_, _ = w.WriteString("true")
	}
	return w.Result(), nil
}

func publishing(t *testing.T, test func(*store, *Publisher)) {
	synctest.Test(t, func(t *testing.T) {
		s := &store{summary: Summary{Version: "1", Well: true}}
		client, err := consul.New(consul.Options{URL: &url.URL{Scheme: "http", Host: "agent"}, Transport: s})
		if err != nil {
			t.Fatal(err)
		}
		p := NewPublisher(func() (target Target, summary Summary, known bool) {
			s.with(func() { summary = s.summary })
			return Target{Consul: client, Prefix: "p", Node: "n", TTL: 30 * time.Second}, summary, true
		})
		ctx, cancel := context.WithCancel(t.Context())
		var running sync.WaitGroup
		running.Go(func() { p.Run(ctx) })
		defer running.Wait()
		defer cancel()
		time.Sleep(2*wait.Beat + lookEvery/2) // between two looks, so that no step of a test races with one
		test(s, p)
	})
}

func TestAtRestOnlyTheSessionIsRenewed(t *testing.T) {
	publishing(t, func(s *store, _ *Publisher) {
		time.Sleep(time.Hour)
		s.with(func() {
			if s.writes != 1 || s.renewals < 3600/22 || s.renewals > 3600/15 {
				t.Errorf("%d writes and %d renewals", s.writes, s.renewals)
			}
		})
	})
}

func TestAFlappingProblemIsWrittenAtABoundedRateAndNeverHidden(t *testing.T) {
	publishing(t, func(s *store, _ *Publisher) {
		for range 1800 {
			s.with(func() { s.summary.Well = !s.summary.Well })
			time.Sleep(2 * time.Second)
			s.with(func() {
				if !s.summary.Well && strings.Contains(s.value, `"well":true`) {
					t.Fatal("the key says that all is well")
				}
			})
		}
		s.with(func() {
			if s.writes > writeBurst+int(time.Hour/writeEvery) {
				t.Errorf("%d writes in an hour", s.writes)
			}
		})
	})
}

func TestASummaryThatCannotBeReplacedIsRemoved(t *testing.T) {
	publishing(t, func(s *store, p *Publisher) {
		s.with(func() { s.refuseWrites, s.summary.Well = true, false })
		time.Sleep(time.Second)
		s.with(func() {
			if s.value != "" || !strings.Contains(p.Failure(), "policy-cleanup") {
				t.Errorf("the key has %q, and the failure is %q", s.value, p.Failure())
			}
			s.refuseWrites = false
		})
		time.Sleep(time.Minute)
		if p.Failure() != "" {
			t.Errorf("it has not recovered: %s", p.Failure())
		}
	})
}

func TestTriesDuringAnOutageDoNotCountAsWrites(t *testing.T) {
	publishing(t, func(s *store, p *Publisher) {
		s.with(func() { s.down, s.summary.Well = true, false })
		time.Sleep(20 * time.Second)
		if left := p.writes.Tokens(); p.Failure() == "" || left < writeBurst-1 {
			t.Errorf("%.1f writes are left, and the failure is %q", left, p.Failure())
		}
	})
}

func TestTheLargestSummaryCanBeRead(t *testing.T) {
	s, role := Summary{Version: strings.Repeat("v", 100)}, strings.Repeat("<\x00é", 500)
	for i := range 3000 {
		s.Problems = append(s.Problems, Problem{"token-unverified", role})
		s.Tokens = append(s.Tokens, Token{Role: role, Fingerprint: "0123456789abcdef", Accessor: fmt.Sprintf("%08x-0000-0000-0000-000000000000", i)})
	}
	value, _ := s.encode()
	read, err := decode(value)
	if err != nil || !read.holds(s.Tokens[0].Accessor) || !read.holds(s.Tokens[1000].Accessor) || read.holds(s.Tokens[2000].Accessor) || !read.Incomplete {
		t.Errorf("%d bytes: %v", len(value), err)
	}
}

func TestAnOverwrittenSummaryIsMendedAtEachRenewal(t *testing.T) {
	publishing(t, func(s *store, _ *Publisher) {
		for range 20 * writeBurst {
			s.with(func() { s.value = "forged" })
			time.Sleep(22 * time.Second)
			s.with(func() {
				if !strings.Contains(s.value, `"well":true`) {
					t.Fatalf("the key has %q", s.value)
				}
			})
		}
	})
}

func TestASummaryThatLagsDoesNotDenyAToken(t *testing.T) {
	publishing(t, func(s *store, _ *Publisher) {
		published := func() (summary Summary) {
			s.with(func() { summary, _ = decode([]byte(s.value)) })
			return summary
		}
		for i := range 100 {
			accessor := fmt.Sprint("accessor-", i)
			s.with(func() { s.summary.Tokens = []Token{{Accessor: accessor}} })
			time.Sleep(2 * time.Second)
			if summary := published(); !summary.holds(accessor) && !summary.Incomplete {
				t.Fatalf("%s is denied by %+v", accessor, summary)
			}
		}
		time.Sleep(4 * writeEvery)
		if published().Incomplete {
			t.Error("at rest the summary is still incomplete")
		}
	})
}
