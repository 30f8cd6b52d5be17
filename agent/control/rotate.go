package control

import (
	"context"
	"time"

	"regkeep/reconcile/report"
	"regkeep/tokens/secret"
)

// RotateOptions say what to rotate, and how.
type RotateOptions struct {
	Name string // all if empty
	// RevokeNow skips the overlap. Force then also revokes the old tokens that are still in use.
	RevokeNow, Force bool
}

// Rotation is what `regkeep rotate -json` prints.
type Rotation struct {
	// Changed is false if the source still holds the token that was current.
	Changed bool               `json:"changed"`
	Token   secret.Fingerprint `json:"token"`
	Entries int                `json:"entries"` // now on that token
	// Tokens has the same three for each name. Above, they are those of the one that
	// was asked for, or of the registration token, or else of the first.
	Tokens []RotatedToken `json:"tokens"`
	// Waiting counts the entries that are still on an old token, and move after their check's next probe.
	Waiting int `json:"waiting"`
	// Stranded are the entries in scope that could not be moved.
	Stranded []report.EntryStatus `json:"stranded"`
	// Unseen counts the entries whose token cannot be read, for want of their files. None of them has moved.
	Unseen int `json:"unseen"`
	// Kept are the replaced leases that -revoke-now left alive, as entries are on them.
	Kept []secret.Fingerprint `json:"kept"`
	// Holding are the entries that -revoke-now found on an old lease, kept or not.
	Holding []report.EntryStatus `json:"holding"`
	// Alive are the replaced tokens that regkeep has let go under -revoke-now, and that Consul still knows.
	Alive []LivingToken `json:"alive"`
	// AgentDown is set if the Consul agent is not running. Its entries move when it is back.
	AgentDown bool `json:"agent_down"`
}

// RotatedToken is the outcome for one name.
type RotatedToken struct {
	Role    string             `json:"role"`
	Changed bool               `json:"changed"`
	Token   secret.Fingerprint `json:"token"`
	Entries int                `json:"entries"`
}

// LivingToken is a token that an operator wanted gone, and that Consul still knows.
type LivingToken struct {
	Token    secret.Fingerprint `json:"token"`
	Accessor string             `json:"accessor"`
}

// Rotate rotates now, and returns when the entries have moved.
func (c Client) Rotate(ctx context.Context, asked RotateOptions, timeout time.Duration) (*Rotation, error) {
	return ask[*Rotation](ctx, c, routeRotate, asked, timeout)
}
