// Package intentlog keeps the intent log in step with the readings: which tokens
// regkeep has held, what is registered, what was deregistered, and what was lost with
// the agent's data directory. It also writes the history of actions.
package intentlog

import (
	"github.com/hashicorp/go-hclog"

	"regkeep/reconcile/internal/task"
	"regkeep/registry"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
)

// History adds to the log's history and to the daemon's own log. It is safe for concurrent use.
type History struct {
	Log    *intent.Log
	Logger hclog.Logger
}

// Add records something that happened to an entry.
func (h History) Add(action string, key registry.Key, reason string) { h.add(action, key, reason, "") }

// Announce records a task before it is carried out.
func (h History) Announce(t task.Task, reason string, token secret.Fingerprint) {
	h.add(string(t.Action), t.Key, reason, token)
}

func (h History) add(action string, key registry.Key, reason string, token secret.Fingerprint) {
	h.Log.Append(intent.Event{Action: action, Kind: string(key.Kind), ID: key.ID, Reason: reason, Token: token})
	h.Logger.Info("action", "action", action, "kind", string(key.Kind), "id", key.ID, "reason", reason)
}

// Failed records that an announced task failed.
func (h History) Failed(t task.Task, err error) {
	h.Log.Append(intent.Event{Action: string(t.Action) + "-failed", Kind: string(t.Key.Kind), ID: t.Key.ID, Reason: err.Error()})
	h.Logger.Warn("action failed", "action", t.Action, "kind", t.Key.Kind, "id", t.Key.ID, "error", err.Error())
}
