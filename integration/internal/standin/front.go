package standin

import (
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"time"
)

// Request is one request that was received.
type Request struct {
	Time         time.Time
	Method, Path string
	Query, Token string
	Body         string
}

// front takes the requests of a Consul or a Vault. It records each, and fails those that it is told to.
type front struct {
	mux         *http.ServeMux
	tokenHeader string

	recording sync.Mutex
	failures  map[string]int
	requests  []Request
}

func newFront(tokenHeader string) front {
	return front{mux: http.NewServeMux(), tokenHeader: tokenHeader, failures: map[string]int{}}
}

// Fail answers every request under a path with a status. The status 0 ends that.
func (f *front) Fail(pathPrefix string, status int) {
	f.recording.Lock()
	defer f.recording.Unlock()
	f.failures[pathPrefix] = status
}

// Requests returns the requests under a path, oldest first.
func (f *front) Requests(pathPrefix string) []Request {
	f.recording.Lock()
	defer f.recording.Unlock()
	elsewhere := func(r Request) bool { return !strings.HasPrefix(r.Path, pathPrefix) }
	return slices.DeleteFunc(slices.Clone(f.requests), elsewhere)
}

// record returns the status with which the request is to fail, or 0.
func (f *front) record(r Request) (failure int) {
	f.recording.Lock()
	defer f.recording.Unlock()
	f.requests = append(f.requests, r)
	for prefix, status := range f.failures {
		if strings.HasPrefix(r.Path, prefix) {
			failure = max(failure, status)
		}
	}
	return failure
}

// ServeHTTP implements http.Handler.
func (f *front) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var body []byte
	if r.Body != nil {
		body, _ = io.ReadAll(r.Body)
	}
	r.Body = io.NopCloser(strings.NewReader(string(body)))
	request := Request{time.Now(), r.Method, r.URL.Path, r.URL.RawQuery, r.Header.Get(f.tokenHeader), string(body)}
	switch failure := f.record(request); failure {
	case 0:
		f.mux.ServeHTTP(w, r)
	case http.StatusForbidden:
		http.Error(w, "Permission denied", failure)
	default:
		http.Error(w, "No cluster leader", failure)
	}
}

// RoundTrip implements http.RoundTripper.
func (f *front) RoundTrip(r *http.Request) (*http.Response, error) {
	w := httptest.NewRecorder()
	f.ServeHTTP(w, r.Clone(r.Context()))
	if err := r.Context().Err(); err != nil {
		return nil, err
	}
	response := w.Result()
	response.Request = r
	return response, nil
}

// Do sends one request, and returns the answer's status and body.
func (f *front) Do(token, method, path, body string) (int, string) {
	request, w := httptest.NewRequest(method, path, strings.NewReader(body)), httptest.NewRecorder()
	request.Header.Set(f.tokenHeader, token)
	f.ServeHTTP(w, request)
	return w.Code, w.Body.String()
}
