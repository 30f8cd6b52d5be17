package consul

import (
	"io"
	"net/http"
	"net/url"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"regkeep/tokens/secret"
)

func TestALongQueryThatEndsWithNoAnswerIsNoFailure(t *testing.T) {
	for _, timeout := range []time.Duration{30 * time.Second, 10 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			var lost, failures atomic.Int32
			var down atomic.Bool
			server := &restorable{}
			agent := roundTripper(func(r *http.Request) (*http.Response, error) {
				began := time.Now()
				resp, err := server.RoundTrip(r)
				if err == nil && (down.Load() || time.Since(began) > timeout) {
					lost.Add(1)
					_ = resp.Body.Close()
					return nil, io.EOF
				}
				return resp, err
			})
			client, err := New(Options{URL: &url.URL{Scheme: "http", Host: "agent"}, Transport: agent})
			if err != nil {
				t.Fatal(err)
			}
			var watch atomic.Pointer[Watch]
			watch.Store(client.Watch(t.Context(), secret.Token{}, Self{Node: "n"}, func() {
				if w := watch.Load(); w != nil {
					if _, err := w.Latest(); err != nil {
						failures.Add(1)
					}
				}
			}))
			defer watch.Load().Stop()

			<-time.After(50 * time.Minute)
			if failures.Load() > 0 || lost.Load() > 6 {
				t.Errorf("with a time-out of %s, %d queries were lost and %d reported", timeout, lost.Load(), failures.Load())
			}
			down.Store(true)
			<-time.After(time.Minute)
			if failures.Load() == 0 {
				t.Error("an agent that answers nothing is not reported")
			}
		})
	}
}
