package leaked

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"regkeep/reconcile/leak"
	"regkeep/reconcile/orphan"
	"regkeep/reconcile/scope"
	"regkeep/registry/consul"
	"regkeep/tokens/wait"
)

// Unchecked is the result of a token that Nomad or Vault made, and that may be in use.
const Unchecked orphan.Result = "unchecked"

// restPerDelete is how many times as long as a delete the pause after it is. Every write waits its
// turn in the servers' log, so they are left to others for most of the time, and for longer when they are slow.
const restPerDelete = 4

// Token is a token in a report. It has no secret.
type Token struct {
	Accessor string    `json:"accessor"`
	Kind     leak.Kind `json:"kind"`
	// Name is that of its service, task or Vault role.
	Name    string    `json:"name,omitempty"`
	Created time.Time `json:"created"`
	// Evidence says why it is leaked, or why it is not known to be.
	Evidence string        `json:"evidence"`
	Result   orphan.Result `json:"result"`
	Detail   string        `json:"detail,omitempty"`

	modifyIndex uint64
}

// Describe gives a token that is leaked the result planned.
func Describe(v leak.Verdict) *Token {
	t := &Token{
		Accessor: v.Token.Accessor, Kind: v.Kind, Name: v.Name, Created: v.Token.Created,
		Evidence: v.Reason, Result: Unchecked, modifyIndex: v.Token.ModifyIndex,
	}
	if v.Finding == leak.Leaked {
		t.Result = orphan.Planned
	}
	return t
}

// Findings is the outcome of a collection. It has no orphans.
type Findings struct {
	orphan.Findings
	Tokens []*Token `json:"tokens"`
}

// Collection is one run of cleanup -tokens.
type Collection struct {
	Reader
	// An empty list narrows nothing.
	Kinds            []leak.Kind
	Names, Accessors scope.Globs
	Apply            bool
	Progress         func(phase string, done, total int)
	// Record is given the tokens that are about to be deleted, with their secrets, and returns where it
	// has kept them. If it fails, nothing is deleted.
	Record func([]json.RawMessage) (path string, err error)
}

// Run says what it did also when ctx ends during the deletes. An error means that nothing was changed.
func (c Collection) Run(ctx context.Context) (Findings, error) {
	if err := c.checkRight(ctx); err != nil {
		return Findings{}, err
	}
	found, err := c.judge(ctx)
	if err == nil && len(found.planned()) > 0 {
		found, err = c.confirm(ctx, found)
	}
	if err := cmp.Or(ctx.Err(), err); err != nil {
		return Findings{}, err
	}
	due := found.planned()
	if len(due) > c.Rules.MaxDeletes {
		for _, t := range due {
			t.Result = orphan.Capped
		}
		found.Notes = []string{fmt.Sprintf("%d deletes rest on absence alone, more than -max-deletes %d, so none of them is made; "+
			"check the evidence, then raise the limit", len(due), c.Rules.MaxDeletes)}
	} else if c.Apply && len(due) > 0 {
		found.UndoFile, err = c.record(ctx, due)
		if err != nil {
			return Findings{}, err
		}
		c.remove(ctx, found.planned())
	}
	return found, nil
}

func (c Collection) checkRight(ctx context.Context) error {
	if !c.Apply {
		return nil
	}
	lacking, err := c.Consul.Lacks(ctx, c.Token, consul.Right{Resource: "acl", Access: "write"})
	if len(lacking) > 0 {
		return errors.New(`the token lacks acl = "write", which deleting a token needs`)
	}
	return err
}

func (f Findings) planned() []*Token {
	return slices.DeleteFunc(slices.Clone(f.Tokens), func(t *Token) bool { return t.Result != orphan.Planned })
}

// judge takes one reading.
func (c Collection) judge(ctx context.Context) (Findings, error) {
	facts, err := c.Read(ctx)
	if err != nil {
		return Findings{}, err
	}
	found := Findings{Findings: orphan.Findings{Orphans: []*orphan.Orphan{}}, Tokens: []*Token{}}
	gaps := orphan.Gaps{}
	for _, v := range leak.Judge(facts) {
		if v.Finding == leak.NotOurs || !c.selects(v) {
			continue
		}
		found.Tokens = append(found.Tokens, Describe(v))
		if v.Finding != leak.Leaked {
			gaps.Add(orphan.Unchecked{Reason: v.Reason, Count: 1, Examples: []string{v.Token.Accessor}, Failure: v.Finding == leak.Unread})
		}
	}
	if facts.NoLeases.Finding == leak.Unread { // a wrong mount shows also where Vault has made no token
		gaps.Add(orphan.Unchecked{Reason: facts.NoLeases.Reason, Failure: true})
	}
	slices.SortStableFunc(found.Tokens, func(a, b *Token) int { return a.Created.Compare(b.Created) })
	found.Unchecked = gaps
	return found, nil
}

func (c Collection) selects(v leak.Verdict) bool {
	return (len(c.Kinds) == 0 || slices.Contains(c.Kinds, v.Kind)) && (len(c.Names) == 0 || c.Names.Match(v.Name)) &&
		(len(c.Accessors) == 0 || c.Accessors.Match(v.Token.Accessor))
}

// confirm takes a second reading after the grace, and leaves planned only what both agree on.
func (c Collection) confirm(ctx context.Context, first Findings) (Findings, error) {
	before := map[string]uint64{}
	for _, t := range first.planned() {
		before[t.Accessor] = t.modifyIndex
	}
	if !wait.Sleep(ctx, scope.ShortGrace(c.Rules)) {
		return Findings{}, ctx.Err()
	}
	second, err := c.judge(ctx)
	gaps := orphan.Gaps(second.Unchecked)
	for _, t := range second.planned() {
		if index, held := before[t.Accessor]; !held || index != t.modifyIndex {
			t.Result, t.Evidence = Unchecked, "the evidence did not hold through the whole grace; run again"
			gaps.Add(orphan.Unchecked{Reason: t.Evidence, Count: 1, Examples: []string{t.Accessor}})
		}
	}
	second.Unchecked = gaps
	return second, err
}

// record reads each token with its secret. One that has changed since it was judged is kept.
func (c Collection) record(ctx context.Context, due []*Token) (path string, err error) {
	var whole []json.RawMessage
	step := orphan.Counter(c.Progress, "recording", len(due))
	// One at a time, since many at once would take all of a small server's time.
	for _, t := range due {
		stored, err := c.Consul.ReadToken(ctx, c.Token, t.Accessor)
		step()
		if errors.Is(err, consul.ErrNoToken) {
			t.Result, t.Detail = orphan.Kept, "something else has deleted it"
			continue
		} else if err != nil {
			return "", err
		}
		switch now, itsSecret, err := stored.Parse(); {
		case err != nil || itsSecret.IsZero():
			return "", fmt.Errorf("the secret of %s cannot be read, so it could not be put back", t.Accessor)
		case now.ModifyIndex != t.modifyIndex:
			t.Result, t.Detail = orphan.Kept, "it has just been changed"
		default:
			whole = append(whole, json.RawMessage(stored))
		}
	}
	if len(whole) == 0 {
		return "", nil
	}
	return c.Record(whole)
}

// remove leaves planned what it does not reach, and stops after a few failures in a row.
func (c Collection) remove(ctx context.Context, due []*Token) {
	const mostFailures, finishWithin = 3, 5 * time.Second
	finishing, cancel := wait.Outlive(ctx, finishWithin)
	defer cancel()
	failures, step := 0, orphan.Counter(c.Progress, "removing", len(due))
	for _, t := range due {
		began := time.Now()
		if err := c.Consul.DeleteToken(finishing, c.Token, t.Accessor); err != nil && !errors.Is(err, consul.ErrNoToken) {
			t.Result, t.Detail, failures = orphan.Failed, err.Error(), failures+1
		} else {
			t.Result, failures = orphan.Removed, 0
		}
		step()
		if failures == mostFailures || !wait.Sleep(ctx, min(restPerDelete*time.Since(began), time.Second)) {
			break
		}
	}
	c.readBack(finishing, due)
}

func (c Collection) readBack(ctx context.Context, due []*Token) {
	list, err := c.Tokens(ctx)
	listed := make(map[string]bool, len(list.Tokens))
	for _, t := range list.Tokens {
		listed[t.Accessor] = true
	}
	for _, t := range due {
		switch {
		case t.Result != orphan.Removed:
		case err != nil:
			t.Result, t.Detail = orphan.Failed, "the delete was accepted, but could not be read back: "+err.Error()
		case listed[t.Accessor]:
			t.Result, t.Detail = orphan.CameBack, "it was deleted and is still listed; if this is a secondary datacenter, check its ACL replication"
		}
	}
}
