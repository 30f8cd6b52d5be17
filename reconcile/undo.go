package reconcile

import (
	"regkeep/reconcile/internal/orphan"
	"regkeep/reconcile/internal/scope"
	"regkeep/reconcile/internal/undo"
)

type (
	// UndoDaemon is what an Undo needs to register at the agent.
	UndoDaemon = undo.Daemon
	// Tombstone is a removed entry that the local agent may still be trying to deregister.
	Tombstone = orphan.Tombstone
)

// Scope returns what the last step decided scope from. It must not be called during a step.
func (r *Reconciler) Scope() scope.Policy { return r.facts.Policy }
