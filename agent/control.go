package agent

import (
	"context"
	"encoding/json"
	"net/http"
	"strconv"
	"time"

	"regkeep/agent/internal/control"
	"regkeep/reconcile/undo"
	"regkeep/registry"
	"regkeep/registry/intent"
)

func (d *daemon) controlHandler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /status", func(w http.ResponseWriter, _ *http.Request) { control.Answer(w, d.status(), nil) })
	mux.HandleFunc("GET /fixed-settings", func(w http.ResponseWriter, _ *http.Request) {
		control.Answer(w, fixedSettingsOf(d.session.Load().settings), nil)
	})
	mux.HandleFunc("GET /log", func(w http.ResponseWriter, r *http.Request) {
		n, _ := strconv.Atoi(r.FormValue("n"))
		events, err := d.log.History(max(n, 0))
		control.Answer(w, events, err)
	})
	// timed gives a handler the time that the request names.
	timed := func(handle func(ctx context.Context, w http.ResponseWriter, r *http.Request)) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			timeout, _ := time.ParseDuration(r.FormValue("timeout"))
			ctx, cancel := context.WithTimeout(r.Context(), timeout)
			defer cancel()
			handle(ctx, w, r)
		}
	}
	rotate := timed(func(ctx context.Context, w http.ResponseWriter, r *http.Request) {
		rotation, err := d.session.Load().rotate(ctx, RotateOptions{
			Name: r.FormValue("name"), RevokeNow: r.FormValue("revoke-now") == "true", Force: r.FormValue("force") == "true",
		})
		control.Answer(w, rotation, err)
	})
	mux.HandleFunc("POST /rotate", rotate)
	// A route of its own, since a daemon that knows no names would rotate them all.
	mux.HandleFunc("POST /rotate-one", rotate)
	mux.HandleFunc("POST /wait", timed(func(ctx context.Context, w http.ResponseWriter, _ *http.Request) {
		control.Answer(w, d.awaitAgentTokens(ctx), nil)
	}))
	mux.HandleFunc("POST /evict", timed(func(ctx context.Context, w http.ResponseWriter, r *http.Request) {
		asked := EvictOptions{Accessor: r.FormValue("accessor"), To: r.FormValue("to")}
		for _, topic := range r.URL.Query()["vouch"] {
			asked.Vouch = append(asked.Vouch, Topic(topic))
		}
		eviction, err := d.session.Load().evict(ctx, asked)
		control.Answer(w, eviction, err)
	}))
	mux.HandleFunc("GET /deletes", func(w http.ResponseWriter, _ *http.Request) { control.Answer(w, d.deletes(), nil) })
	mux.HandleFunc("POST /undo", timed(func(ctx context.Context, w http.ResponseWriter, r *http.Request) {
		undone, err := d.session.Load().undo(ctx, r.FormValue("id"))
		control.Answer(w, undone, err)
	}))
	mux.HandleFunc("POST /undo-record", timed(func(ctx context.Context, w http.ResponseWriter, r *http.Request) {
		var deleted intent.Deleted
		var undone undo.Outcome
		err := json.NewDecoder(r.Body).Decode(&deleted)
		if err == nil {
			undone, err = d.session.Load().putBack(ctx, deleted)
		}
		control.Answer(w, undone, err)
	}))
	mux.HandleFunc("POST /spare", func(w http.ResponseWriter, r *http.Request) {
		var keys []registry.Key
		for _, kind := range []registry.Kind{registry.KindService, registry.KindCheck} {
			for _, id := range r.URL.Query()[string(kind)] {
				keys = append(keys, registry.Key{Kind: kind, ID: id})
			}
		}
		control.Answer(w, true, d.spare(r.Context(), keys))
	})
	return mux
}
