package agent

import (
	"context"
	"fmt"
	"slices"
	"time"

	"regkeep/agent/control"
	"regkeep/agent/internal/tokenset"
	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// replicationLag is how long a revocation may take to reach a secondary datacenter.
const replicationLag = 2 * time.Second

// tokensOf lists the current and the retiring tokens of the keepers.
func tokensOf(keepers []tokenset.Keeper) (list []secret.Token) {
	for _, k := range keepers {
		state := k.State()
		if !state.Current.IsZero() {
			list = append(list, state.Current)
		}
		for _, old := range state.Retiring {
			list = append(list, old.Token)
		}
	}
	return list
}

// noLongerCurrent returns those of the tokens that no name has as its current one.
func (d *daemon) noLongerCurrent(list []secret.Token) []secret.Token {
	current := map[secret.Token]bool{}
	for _, k := range d.keepers.Now().All() {
		current[k.State().Current] = true
	}
	return slices.DeleteFunc(slices.Clone(list), func(token secret.Token) bool { return current[token] })
}

// withdraw sees to it that nothing which is written under the tokens from now on is moved or published.
// An error means that this holds only until the daemon restarts.
func (d *daemon) withdraw(list ...secret.Token) error {
	files, _ := d.dataDir.read() // without the files, the log's own records stand in
	var fingerprints []secret.Fingerprint
	for _, token := range list {
		fingerprints = append(fingerprints, token.Fingerprint())
	}
	if err := d.log.Withdraw(files.Entries, fingerprints...); err != nil {
		return fmt.Errorf("the old token could not be recorded as withdrawn, "+
			"so a restart of regkeep would forget that: %w; see regkeep status", err)
	}
	return nil
}

// stillCurrent adds what a failure to replace a leaked token means. That token cannot be withdrawn,
// since the node's own programs have no other to register with.
func stillCurrent(failure error) error {
	if failure == nil {
		return nil
	}
	return fmt.Errorf("%w; the old token is still the current one, and is not withdrawn: run this again "+
		"when that is mended, and first look in regkeep status for entries that should not be there", failure)
}

// stillAlive asks Consul about each replaced token that is not kept on purpose. A keeper also lets go of
// tokens that it cannot revoke, and Vault reports success for a lease that it has lost.
func (d *daemon) stillAlive(
	ctx context.Context, replaced []secret.Token, kept []secret.Fingerprint,
) ([]control.LivingToken, error) {
	alive, patience := []control.LivingToken{}, time.Now().Add(replicationLag)
	for _, token := range replaced {
		if slices.Contains(kept, token.Fingerprint()) {
			continue
		}
		accessor, err := d.consul().Accessor(ctx, token)
		for err == nil && accessor != "" && time.Now().Before(patience) && wait.Sleep(ctx, replicationLag/10) {
			accessor, err = d.consul().Accessor(ctx, token)
		}
		if err != nil {
			return nil, fmt.Errorf("the token was rotated, but it is unknown whether the old token %s is revoked: %w; "+
				"when Consul answers, look for it with consul acl token read -id %s",
				token.Fingerprint(), err, d.log.AccessorOf(token.Fingerprint()))
		}
		if accessor != "" {
			alive = append(alive, control.LivingToken{Token: token.Fingerprint(), Accessor: accessor})
		}
	}
	return alive, nil
}

// hasEnded reports whether the keeper of a role is done with a token.
func (d *daemon) hasEnded(token secret.Fingerprint, role string) bool {
	k := d.keepers.Now().Of(role)
	return k.Keeper == nil || k.State().Ended(token)
}

// entriesOn picks the entries that are on one of the tokens, or have a check that is.
func (d *daemon) entriesOn(entries []report.EntryStatus, tokens ...secret.Fingerprint) []report.EntryStatus {
	found := []report.EntryStatus{}
	if len(tokens) == 0 {
		return found
	}
	owners := map[registry.Key]bool{}
	files, _ := d.dataDir.read() // a full sync reports a directory that cannot be read
	for _, e := range files.Entries {
		if e.ServiceID != "" && !e.Maintenance && slices.Contains(tokens, e.Token.Fingerprint()) {
			owners[registry.ServiceKey(e.ServiceID)] = true
		}
	}
	for _, e := range entries {
		if owners[e.Key] || slices.Contains(tokens, e.Token) {
			found = append(found, e)
		}
	}
	return found
}
