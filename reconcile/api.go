package reconcile

import (
	"regkeep/reconcile/internal/orphan"
	"regkeep/reconcile/internal/report"
	"regkeep/reconcile/internal/scope"
	"regkeep/reconcile/internal/undo"
)

// This file gives public names to what the inner packages define. Their fields and
// methods are described there: go doc ./reconcile/internal/orphan Sweep.

type (
	// Rules are the operator's choices.
	Rules = scope.Rules
	// Globs are patterns in which "*" matches any characters. They ignore letter case.
	Globs = scope.Globs

	// EntryStatus describes a service with its checks, or a node-level check.
	EntryStatus = report.EntryStatus
	// State is how an entry stands.
	State = report.State
	// Problem is something wrong that regkeep cannot mend by itself. Codes are stable.
	Problem = report.Problem

	// Orphan is an entry, or a node, that should not be in the catalog.
	Orphan = orphan.Orphan
	// OrphanKind says what the evidence against an orphan is.
	OrphanKind = orphan.Kind
	// Result is what became of an orphan.
	Result = orphan.Result

	// Sweep is one run of cleanup.
	Sweep = orphan.Sweep
	// Selection narrows a Sweep.
	Selection = orphan.Selection
	// Findings is the outcome of a Sweep.
	Findings = orphan.Findings
	// Unchecked is a number of entries on which nothing could be decided, for one reason.
	Unchecked = orphan.Unchecked

	// Undo puts back what was deleted.
	Undo = undo.Undo
	// Undone is what became of one record.
	Undone = undo.Outcome
	// UndoResult says where it was put back, if it was.
	UndoResult = undo.Result
)

// The states, from best to worst.
const (
	StateOK       = report.StateOK
	StateExcluded = report.StateExcluded
	StateMoving   = report.StateMoving
	StateDrift    = report.StateDrift
	StateStranded = report.StateStranded
)

// States lists every State, from best to worst.
func States() []State { return report.States() }

// Origins of an entry.
const (
	OriginAdopted  = report.OriginAdopted
	OriginAPI      = report.OriginAPI
	OriginDeclared = report.OriginDeclared
	OriginConfig   = report.OriginConfig
	OriginUnknown  = report.OriginUnknown
)

// The kinds of orphan.
const (
	CatalogOnly       = orphan.CatalogOnly
	DeadAlloc         = orphan.DeadAlloc
	ParentlessSidecar = orphan.ParentlessSidecar
	DeadNode          = orphan.DeadNode
	Forced            = orphan.Forced
)

// The results.
const (
	Waiting  = orphan.Waiting
	Planned  = orphan.Planned
	Capped   = orphan.Capped
	Removed  = orphan.Removed
	Kept     = orphan.Kept
	CameBack = orphan.CameBack
	Failed   = orphan.Failed
)

// UndoFailed is the result of an Undo that failed.
const UndoFailed = undo.Failed

// CodeCapped is the code of the problem that -max-deletes held deletes back.
const CodeCapped = report.CodeCapped

// AgentDown is the problem that the local agent gave no usable answer.
func AgentDown(err error) Problem { return report.AgentDown(err) }
