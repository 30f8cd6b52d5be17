package leaked

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"regkeep/reconcile/leak"
	"regkeep/reconcile/undo"
	"regkeep/registry/consul"
	"regkeep/tokens/secret"
)

// The results of putting a token back, beside undo.Exists and undo.Failed.
const (
	Recreated undo.Result = "recreated"
	Expired   undo.Result = "expired" // it would be dead by now, so nothing was written
)

// Outcome is what became of one recorded token.
type Outcome struct {
	Accessor string      `json:"accessor"`
	Result   undo.Result `json:"result"`
	Detail   string      `json:"detail,omitempty"`
}

// PutBack makes the recorded tokens again. It is safe to repeat.
func PutBack(ctx context.Context, client *consul.Client, token secret.Token, records []json.RawMessage) []Outcome {
	outcomes := make([]Outcome, len(records))
	_ = forEach(ctx, records, func(ctx context.Context, i int, record json.RawMessage) error {
		was, itsSecret, err := consul.WholeToken(record).Parse()
		outcomes[i].Accessor = was.Accessor
		if err != nil || itsSecret.IsZero() {
			err = errors.New("its record is not whole; give the unchanged file that the cleanup has named")
		} else {
			outcomes[i].Result, err = recreate(ctx, client, token, was, consul.WholeToken(record))
		}
		if err != nil {
			outcomes[i].Result, outcomes[i].Detail = undo.Failed, err.Error()
		}
		return nil
	})
	return outcomes
}

func recreate(ctx context.Context, client *consul.Client, token secret.Token, was consul.Token, whole consul.WholeToken) (undo.Result, error) {
	if !was.Expires.IsZero() && time.Now().After(was.Expires) {
		return Expired, nil
	}
	_, err := client.ReadToken(ctx, token, was.Accessor)
	if err == nil {
		return undo.Exists, nil
	}
	if errors.Is(err, consul.ErrNoToken) {
		err = client.RecreateToken(ctx, token, whole, was.Description+leak.RestoredMark)
	}
	if errors.Is(err, consul.ErrDenied) {
		err = fmt.Errorf(`%w; the token needs acl = "write"`, err)
	}
	return Recreated, err
}
