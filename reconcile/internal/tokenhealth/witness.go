package tokenhealth

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
)

// UsesOf lists what an entry would do with a token besides writing its own rows. Unlike
// ReadsOf, it has what the entry could get from a strong token, not what it needs from a weak one.
func UsesOf(e *registry.Entry, self consul.Self) []consul.Right {
	uses := ReadsOf(e, self)
	switch {
	case e.Probe.AliasNode != "" && e.AliasOf != "":
		return append(uses, consul.ReadOn(consul.AnyName)) // it names its target by ID, and rules go by name
	case e.Proxy.Kind == "terminating-gateway":
		return append(uses, consul.WriteOn(consul.AnyName)) // it gets the private key of each linked service
	case e.Proxy.Kind != "connect-proxy":
	case e.Proxy.Unlisted:
		return append(uses, consul.ReadOn(consul.AnyName))
	case len(e.Proxy.Upstreams) == 0:
		return nil
	}
	return uses
}

// Witness asks what someone else's token may do while it lives, and records that in the
// intent log. When the token is dead, nobody can say any more.
type Witness struct {
	consul *consul.Client
	log    *intent.Log
	asked  map[secret.Fingerprint]map[consul.Right]time.Time
	failed map[secret.Fingerprint]error
}

// NewWitness returns a Witness that has asked nothing yet.
func NewWitness(client *consul.Client, log *intent.Log) *Witness {
	return &Witness{
		consul: client, log: log,
		asked: map[secret.Fingerprint]map[consul.Right]time.Time{}, failed: map[secret.Fingerprint]error{},
	}
}

// Question is what a plan needs to know of one token.
type Question struct {
	Rights []consul.Right
	Dead   bool
	// Leaving is set if entries are about to be moved off it, so that an old answer will not do.
	Leaving bool
}

// Failure returns why the last question about a token got no answer, or nil.
func (w *Witness) Failure(token secret.Fingerprint) error { return w.failed[token] }

// Forget drops what is remembered of the tokens that are not in use.
func (w *Witness) Forget(inUse map[secret.Fingerprint]bool) {
	maps.DeleteFunc(w.asked, func(token secret.Fingerprint, _ map[consul.Right]time.Time) bool { return !inUse[token] })
	maps.DeleteFunc(w.failed, func(token secret.Fingerprint, _ error) bool { return !inUse[token] })
}

// Ask puts the questions that are due. After one that fails it puts no more, and returns that error.
func (w *Witness) Ask(ctx context.Context, questions map[secret.Token]Question) (failure error) {
	for token, question := range questions {
		fingerprint := token.Fingerprint()
		open := w.due(fingerprint, question)
		if len(open) == 0 {
			continue
		}
		if failure == nil {
			failure = w.ask(ctx, token, open)
		}
		w.failed[fingerprint] = failure
	}
	return failure
}

func (w *Witness) due(token secret.Fingerprint, question Question) (open []consul.Right) {
	had, _ := w.log.Rights.Get(token)
	for _, right := range question.Rights {
		at, asked := w.asked[token][right]
		due := !asked || time.Since(at) >= proxyRound || question.Leaving && time.Since(at) >= askLackingEvery
		if question.Dead { // the agent may still have it in its cache, but perhaps without its policies
			due = !asked && !slices.Contains(had, right)
		}
		if due && !slices.Contains(open, right) {
			open = append(open, right)
		}
	}
	return open
}

func (w *Witness) ask(ctx context.Context, token secret.Token, open []consul.Right) error {
	fingerprint := token.Fingerprint()
	lacking, err := w.consul.Lacks(ctx, token, open...)
	if err != nil && !errors.Is(err, secret.ErrDead) {
		return err
	}
	if w.asked[fingerprint] == nil {
		w.asked[fingerprint] = map[consul.Right]time.Time{}
	}
	for _, right := range open {
		w.asked[fingerprint][right] = time.Now()
	}
	if err != nil {
		return nil // the last answer stands
	}
	had, _ := w.log.Rights.Get(fingerprint)
	has := slices.DeleteFunc(slices.Clone(had), func(right consul.Right) bool { return slices.Contains(lacking, right) })
	for _, right := range open {
		if !slices.Contains(lacking, right) && !slices.Contains(has, right) {
			has = append(has, right)
		}
	}
	if !slices.Equal(has, had) {
		w.log.Rights.Put(fingerprint, has)
	}
	return nil
}
