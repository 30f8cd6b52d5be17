package tokens

import (
	"context"

	"regkeep/tokens/secret"
)

// Sink is a place that each new token is put in, for someone else to use. A
// replaced token is kept alive until every sink has its successor. Each kind has
// a file of its own, sink_KIND.go.
//
// A sink that can tell what it contains should also have the method
//
//	Holds(secret.Token) bool
//
// It is then left alone while it is right, and if a new Keeper finds that it has
// lost the token, the OnRotate command runs again. With the method
//
//	HoldsUnknown(known []secret.Token) bool
//
// a token that may be newer than the Store's is not overwritten until Consul has confirmed the Store's.
type Sink interface {
	// Name completes the sentence "cannot write the token to ...".
	Name() string
	// Put is idempotent: it is repeated after a restart, and while any sink fails.
	// It must return when ctx ends. An error names the cause and the next step.
	Put(context.Context, secret.Token) error
}

// readableSink is the optional method of a Sink.
type readableSink interface {
	Holds(secret.Token) bool
}

// comparableSink is the other optional method of a Sink.
type comparableSink interface {
	HoldsUnknown(known []secret.Token) bool
}
