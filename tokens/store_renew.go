package tokens

import (
	"context"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/time/rate"

	"regkeep/tokens/internal/timing"
)

// renewAll renews the stored leases of one issuer, and its login, until ctx ends.
// No Keeper may run meanwhile. It logs failures, since no State shows them.
func (s *Store) renewAll(ctx context.Context, from issuer, log hclog.Logger) {
	roles := map[string]*roleTokens{}
	for _, role := range s.Roles() {
		roles[role] = new(s.role(role))
	}
	status := from.Status()
	warnings := rate.Sometimes{Interval: 10 * time.Minute}
	for {
		var next timing.NextWake
		parentOf(from).RenewLoginIfDue(ctx, &next)
		for role, tokens := range roles {
			for _, rec := range tokens.kept() {
				if rec.issuerName() != status.Name || !rec.renewable(time.Now()) || !next.Due(rec.Term.RenewAt(), rec.renewal.At) {
					continue
				}
				err := rec.renew(ctx, from)
				switch {
				case err == nil:
					_ = s.saveRole(role, tokens) // keepers report and retry a failed write
				case ctx.Err() != nil:
					return
				default:
					warnings.Do(func() { log.Warn("token problem", "code", status.ProblemCode, "problem", err.Error()) })
				}
			}
		}
		if !next.Sleep(ctx, nil) {
			return
		}
	}
}
