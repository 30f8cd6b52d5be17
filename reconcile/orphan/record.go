package orphan

import (
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/registry"
	"regkeep/registry/intent"
)

// record returns all that removing an orphan removes. local is nil for another node.
func record(o *Orphan, local *node.Local, marksSidecars bool) intent.Deleted {
	d := intent.Deleted{
		Time: time.Now(), Kind: string(o.Kind), Node: o.Node, ServiceID: o.ServiceID, CheckID: o.CheckID, Name: o.Name, Evidence: o.Evidence,
		Row: o.Row, Services: o.Services,
	}
	for _, check := range o.checks { // with their headers
		if o.key.Kind == registry.KindCheck {
			d.Row = check.Raw
		} else {
			d.Checks = append(d.Checks, check.Raw)
		}
	}
	if local != nil {
		d.Files = intent.FilesOf(o.key, local.Files, marksSidecars)
		d.AddSidecarChecks(local.Agent)
	}
	return d
}
