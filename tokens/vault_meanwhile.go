package tokens

import (
	"context"
	"time"
)

// RenewStored renews the stored leases and their login until ctx ends. It is for
// the time before Store.Bind, so it mints and revokes nothing, and v itself takes
// up nothing from the store. It must have returned before any Keeper is made.
func (v *Vault) RenewStored(ctx context.Context) {
	interim := NewVault(v.client, v.how, v.store, v.log)
	interim.renewOnly = true
	rings := map[string]*ring{}
	for _, role := range v.store.Roles() {
		rings[role] = new(v.store.ring(role))
	}
	failures := troubles{log: v.log}
	for {
		var a alarm
		interim.renewLoginIfDue(ctx, &a)
		for role, r := range rings {
			for _, h := range r.kept() {
				if !h.renewable(time.Now()) || !a.due(h.Term.renewAt(), h.renewal.at) {
					continue
				}
				err := interim.renew(ctx, h)
				switch {
				case err == nil:
					h.renewal = retry{}
					failures.clear("renew")
					_ = v.store.saveRing(role, r) // keepers report and retry a failed write
				case ctx.Err() != nil:
					return
				default:
					h.renewal.failed(vaultPace())
					failures.set("renew", codeVault, err.Error())
				}
			}
		}
		if !a.sleep(ctx, interim.wake) {
			return
		}
	}
}
