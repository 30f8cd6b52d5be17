package control

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"time"

	"regkeep/reconcile/orphan"
	"regkeep/reconcile/undo"
	"regkeep/registry"
	"regkeep/registry/intent"
)

const (
	routeStatus        = "GET /status"
	routeFixedSettings = "GET /fixed-settings"
	routeDeletes       = "GET /deletes"
	routeHistory       = "POST /history"
	routeRotate        = "POST /rotation"
	routeEvict         = "POST /eviction"
	routeWait          = "POST /wait"
	routeUndo          = "POST /put-back"
	routeSpare         = "POST /spared"
	routeTombstones    = "POST /tombstones"
)

// nothing is a request or a reply that has no content.
type nothing struct{}

// Daemon answers the requests. The Client's methods say what each means. A context ends when
// the caller has gone, or the time that it gave has run out.
type Daemon interface {
	Status() *Status
	FixedSettings() FixedSettings
	Deletes() []DeleteSummary
	History(ctx context.Context, n int) ([]intent.Event, error)
	Rotate(context.Context, RotateOptions) (*Rotation, error)
	Evict(context.Context, EvictOptions) (*Eviction, error)
	AwaitAgentTokens(context.Context) AgentTokens
	Undo(context.Context, UndoOptions) (undo.Outcome, error)
	Spare(context.Context, []registry.Key) error
	TakeTombstones(context.Context, []orphan.Tombstone) error
}

// Handler takes the socket's requests to the daemon.
func Handler(d Daemon) http.Handler {
	mux := http.NewServeMux()
	mux.Handle(routeStatus, show(d.Status))
	mux.Handle(routeFixedSettings, show(d.FixedSettings))
	mux.Handle(routeDeletes, show(d.Deletes))
	mux.Handle(routeHistory, answer(d.History))
	mux.Handle(routeRotate, answer(d.Rotate))
	mux.Handle(routeEvict, answer(d.Evict))
	mux.Handle(routeWait, answer(func(ctx context.Context, _ nothing) (AgentTokens, error) {
		return d.AwaitAgentTokens(ctx), nil
	}))
	mux.Handle(routeUndo, answer(d.Undo))
	mux.Handle(routeSpare, carryOut(d.Spare))
	mux.Handle(routeTombstones, carryOut(d.TakeTombstones))
	return mux
}

func show[Reply any](read func() Reply) http.Handler {
	return answer(func(context.Context, nothing) (Reply, error) { return read(), nil })
}

func carryOut[Request any](do func(context.Context, Request) error) http.Handler {
	return answer(func(ctx context.Context, request Request) (nothing, error) { return nothing{}, do(ctx, request) })
}

func answer[Request, Reply any](do func(context.Context, Request) (Reply, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var request Request
		if err := json.NewDecoder(r.Body).Decode(&request); err != nil && !errors.Is(err, io.EOF) {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		timeout, _ := time.ParseDuration(r.URL.Query().Get("timeout"))
		ctx, cancel := context.WithTimeout(r.Context(), timeout)
		defer cancel()
		reply, err := do(ctx, request)
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		_ = json.NewEncoder(w).Encode(reply) // the caller has gone
	})
}
