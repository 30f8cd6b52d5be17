package cluster

import (
	"maps"
	"net/http"
	"net/http/httptest"
)

// Around lets hook choose when a request is passed on, and whether its answer arrives. pass returns
// when the server has answered. Like that of [Proxy.Before], the hook must not call Fatalf.
func (p *Proxy) Around(hook func(seen Request, pass func()) (arrives bool)) {
	p.add("", func(w http.ResponseWriter, r *http.Request, seen Request) bool {
		answer := httptest.NewRecorder()
		if !hook(seen, func() { p.forward.ServeHTTP(answer, r) }) {
			panic(http.ErrAbortHandler)
		}
		maps.Copy(w.Header(), answer.Header())
		w.WriteHeader(answer.Code)
		_, _ = answer.Body.WriteTo(w)
		return true
	})
}
