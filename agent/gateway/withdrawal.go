package gateway

import (
	"context"
	"crypto/sha256"
	"errors"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"regkeep/registry/rights"
	"regkeep/tokens/wait"
)

// This file decides what a key is lent, from the start of a request to its end.

const (
	// rewriteTakes is how long a key may be missing from its file before its requests are
	// refused. A file that is rewritten in place is empty or short for a moment. Meanwhile
	// the key's requests wait, and are lent nothing.
	rewriteTakes = 2 * time.Second
	// reviewEvery is how often the keys of open blocking queries and streams are looked for.
	reviewEvery = wait.Beat
	// refusedFor is how long KeyFaults reports that a withdrawn key was refused.
	refusedFor = time.Minute
)

var (
	errWithdrawn = refuse(http.StatusForbidden,
		"the key is not in its key file, or that file cannot be used; see regkeep status")
	errSharedKey = refuse(http.StatusForbidden, "the key is in the key files of two tokens; see regkeep status")
)

// mayHave returns a refusal unless the key with a digest may be lent a name's token.
func (files keyFiles) mayHave(digest [sha256.Size]byte, role string) error {
	holding := files.holding(digest)
	if len(holding) > 1 {
		return errSharedKey // it might be lent the wrong token
	}
	party := rights.Party{Withdrawn: len(holding) == 0}
	for _, file := range holding {
		party.Granted = append(party.Granted, file.Role)
	}
	// A key may register, and the agent then keeps the token.
	loan := rights.Loan{Party: party, Lender: rights.Lender{Name: role, Lasting: true}, Stored: true}
	if rights.Check(loan) != nil {
		return errWithdrawn
	}
	return nil
}

// mayReturn reports whether a key has only just left its file, which may be half written.
func (files keyFiles) mayReturn(key string) bool {
	return slices.ContainsFunc(files, func(file keyFile) bool {
		return time.Since(file.lostKey) < rewriteTakes && file.former.has(key)
	})
}

// settledKeys reads the key files until the call's key is back, or has been gone for rewriteTakes.
func (c *call) settledKeys(files keyFiles) keyFiles {
	if len(files.holding(digestOf(c.key))) == 0 {
		c.gateway.waitUntil(c.request.Context(), func() bool {
			files = c.gateway.readKeys()
			return !files.mayReturn(c.key)
		})
	}
	c.keyRead = time.Now()
	return files
}

// chooseToken finds the name whose token a key holder is lent.
func (c *call) chooseToken(files keyFiles) error {
	files = c.settledKeys(files)
	if holding := files.holding(digestOf(c.key)); len(holding) > 0 {
		c.role, c.tokens = holding[0].Role, holding[0].Tokens
	}
	err := files.mayHave(digestOf(c.key), c.role)
	if errors.Is(err, errWithdrawn) {
		for _, file := range files {
			file.ring.noteRefusal(digestOf(c.key))
		}
	}
	return err
}

// confirmKey is for after a wait, in which the key may have been withdrawn.
func (c *call) confirmKey() error {
	if !c.holder || time.Since(c.keyRead) < holdPoll {
		return nil
	}
	return c.settledKeys(c.gateway.readKeys()).mayHave(digestOf(c.key), c.role)
}

// stillLends is for a call that is open. A key that has only just left its file does not end it.
func (files keyFiles) stillLends(c *call) error {
	if files.mayReturn(c.key) {
		return nil
	}
	return files.mayHave(digestOf(c.key), c.role)
}

// longCalls has the key holders' open blocking queries and HTTP streams.
type longCalls struct {
	mu   sync.Mutex
	open map[*call]context.CancelCauseFunc
}

func (l *longCalls) add(c *call, end context.CancelCauseFunc) (remove func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.open[c] = end
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.open, c)
	}
}

// endWithdrawnCalls ends the context of each long call whose key is withdrawn, with the refusal as the cause.
func (g *Gateway) endWithdrawnCalls() {
	g.long.mu.Lock()
	calls := maps.Clone(g.long.open)
	g.long.mu.Unlock()
	if len(calls) == 0 {
		return
	}
	files := g.readKeys()
	for c, end := range calls {
		if err := files.stillLends(c); err != nil {
			end(err)
		}
	}
}

// whileKeyHolds is the http.RoundTripper of a key holder's blocking query or stream.
type whileKeyHolds struct{ *call }

// RoundTrip returns as soon as the key is withdrawn. The query itself keeps its slot
// until Consul has answered it, and that answer is dropped.
func (w whileKeyHolds) RoundTrip(req *http.Request) (*http.Response, error) {
	type answer struct {
		resp *http.Response
		err  error
	}
	answers, refused := make(chan answer), make(chan struct{})
	defer context.AfterFunc(req.Context(), func() {
		if _, withdrawn := errors.AsType[refusal](context.Cause(req.Context())); withdrawn {
			close(refused)
		}
	})()
	go func() {
		resp, err := w.answerIfKeyHolds(req)
		select {
		case answers <- answer{resp, err}:
		case <-refused:
			if err == nil {
				_ = resp.Body.Close()
			}
		}
	}()
	select {
	case a := <-answers:
		return a.resp, a.err
	case <-refused:
		return nil, context.Cause(req.Context())
	}
}

func (c *call) answerIfKeyHolds(req *http.Request) (*http.Response, error) {
	resp, err := c.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	if err := c.confirmKey(); err != nil {
		_ = resp.Body.Close()
		return nil, err
	}
	return resp, nil
}
