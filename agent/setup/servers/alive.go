package servers

import (
	"context"
	"strings"
)

// countAlive counts what each of the objects has given out and that still lives.
func (r *run) countAlive(ctx context.Context, candidates objects) error {
	for _, token := range r.found {
		if role := candidates[token.issuer]; role != nil && role.kind == consulRole {
			role.alive++
		}
	}
	list := candidates.sorted()
	return each(ctx, r.count("Counting leases", len(list)), list, func(o *object) (err error) {
		switch o.kind {
		case vaultRole:
			o.alive, err = r.countLeases(ctx, credsOf(o.ref))
		case engine:
			o.alive, err = r.countStrayLeases(ctx, o.key)
		}
		return err
	})
}

func (r *run) countLeases(ctx context.Context, creds string) (int, error) {
	leases, err := listVault(ctx, r.vault, "sys/leases/lookup/"+creds+"/")
	return len(leases), err
}

// countStrayLeases counts the leases of roles that an engine no longer has. They would end with the engine.
func (r *run) countStrayLeases(ctx context.Context, mount string) (total int, err error) {
	roles, err := listVault(ctx, r.vault, "sys/leases/lookup/"+mount+"/creds/")
	if err != nil {
		return 0, err
	}
	for _, name := range roles {
		role := ref{vaultRole, mount + "/roles/" + strings.TrimSuffix(name, "/")}
		if r.lookUp(role) != nil {
			continue
		}
		leases, err := r.countLeases(ctx, credsOf(role))
		if err != nil {
			return 0, err
		}
		total += leases
	}
	return total, nil
}
