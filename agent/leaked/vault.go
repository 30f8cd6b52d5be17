package leaked

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	vaultapi "github.com/hashicorp/vault/api"

	"regkeep/reconcile/leak"
	"regkeep/tokens/problem"
)

const vaultWithin = 30 * time.Second

// engines reads the roles and leases of every Consul secrets engine in one Vault.
type engines struct {
	client *vaultapi.Client
	mount  string // the one whose tokens are judged, without slashes at its ends
}

// engine has the longest TTL that its mount allows.
type engine struct {
	mount  string
	maxTTL time.Duration
}

// read takes the age of the oldest token of each role name.
func (e *engines) read(ctx context.Context, ages map[string]time.Duration) (*leak.Leases, error) {
	all, err := e.list(ctx)
	if err != nil {
		return nil, err
	}
	names := slices.Sorted(maps.Keys(ages))
	roles := make([][]leak.Role, len(names))
	err = forEach(ctx, names, func(ctx context.Context, i int, name string) (err error) {
		roles[i], err = e.readRoles(ctx, all, name, ages[name])
		return err
	})
	leases := &leak.Leases{Mount: e.mount, Roles: make(map[string][]leak.Role, len(names))}
	for i, name := range names {
		leases.Roles[name] = roles[i]
	}
	return leases, err
}

func (e *engines) list(ctx context.Context) (all []engine, err error) {
	mounts, _, err := ask[map[string]struct{ Type string }](ctx, e, "read", "sys/mounts", nil)
	if err != nil {
		return nil, err
	}
	for path, mount := range mounts {
		if !strings.Contains(mount.Type, "consul") { // a plugin has a longer name
			continue
		}
		tuning, _, err := ask[struct {
			MaxTTL int64 `json:"max_lease_ttl"`
		}](ctx, e, "read", "sys/mounts/"+path+"tune", nil)
		if err != nil {
			return nil, err
		}
		all = append(all, engine{strings.TrimSuffix(path, "/"), time.Duration(tuning.MaxTTL) * time.Second})
	}
	if !slices.ContainsFunc(all, func(one engine) bool { return one.mount == e.mount }) {
		return nil, fmt.Errorf("-vault-mount: Vault has no Consul engine at %q; see vault secrets list", e.mount)
	}
	return all, nil
}

// readRoles reads the leases only if a token is older than every maximum TTL. Otherwise they decide nothing.
func (e *engines) readRoles(ctx context.Context, all []engine, name string, age time.Duration) ([]leak.Role, error) {
	var roles []leak.Role
	for _, one := range all {
		role, err := e.readRole(ctx, one, name)
		if err != nil {
			return nil, err
		}
		roles = append(roles, role)
	}
	if slices.ContainsFunc(roles, func(role leak.Role) bool { return age <= role.MaxTTL }) {
		return roles, nil
	}
	for i, role := range roles {
		issued, err := e.readLeases(ctx, role.Mount+"/creds/"+name+"/")
		if err != nil {
			return nil, err
		}
		roles[i].Issued = issued
	}
	return roles, nil
}

func (e *engines) readRole(ctx context.Context, at engine, name string) (leak.Role, error) {
	stored, exists, err := ask[struct {
		Policies    []string `json:"consul_policies"`
		OldPolicies []string `json:"policies"` // their name before Vault 1.11
		Roles       []string `json:"consul_roles"`
		Services    []string `json:"service_identities"`
		Nodes       []string `json:"node_identities"`
		Local       bool     `json:"local"`
		MaxTTL      int64    `json:"max_ttl"`
	}](ctx, e, "read", at.mount+"/roles/"+name, nil)
	if err != nil || !exists {
		return leak.Role{Mount: at.mount}, err
	}
	return leak.Role{
		Mount: at.mount, MaxTTL: cmp.Or(time.Duration(stored.MaxTTL)*time.Second, at.maxTTL),
		Gives: &leak.Rights{
			Policies: append(stored.Policies, stored.OldPolicies...), Roles: stored.Roles, Local: stored.Local,
			Services: withoutDatacenters(stored.Services), Nodes: withoutDatacenters(stored.Nodes),
		},
	}, nil
}

func withoutDatacenters(identities []string) (names []string) {
	for _, identity := range identities {
		name, _, _ := strings.Cut(identity, ":")
		names = append(names, name)
	}
	return names
}

// readLeases returns when each lease under a prefix was issued.
func (e *engines) readLeases(ctx context.Context, prefix string) ([]time.Time, error) {
	list, _, err := ask[struct{ Keys []string }](ctx, e, "list", "sys/leases/lookup/"+prefix, nil)
	if err != nil {
		return nil, err
	}
	issued := make([]time.Time, len(list.Keys))
	err = forEach(ctx, list.Keys, func(ctx context.Context, i int, key string) error {
		lease, exists, err := ask[struct {
			Issued time.Time `json:"issue_time"`
		}](ctx, e, "update", "sys/leases/lookup", &leaseID{prefix + key})
		if err == nil && exists && lease.Issued.IsZero() {
			return fmt.Errorf("it is not known when Vault issued a lease under %s", prefix)
		}
		issued[i] = lease.Issued
		return err
	})
	return slices.DeleteFunc(issued, time.Time.IsZero), err // those were revoked meanwhile
}

type leaseID struct {
	ID string `json:"lease_id"`
}

// ask is named by the capability that the request needs. exists is false only on Vault's own word.
func ask[T any](ctx context.Context, e *engines, capability, path string, lease *leaseID) (data T, exists bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, vaultWithin)
	defer cancel()
	var response *vaultapi.Response
	switch capability {
	case "update":
		body, _ := json.Marshal(lease) // it holds only a string
		response, err = e.client.Logical().WriteRawWithContext(ctx, path, body)
	case "list":
		response, err = e.client.Logical().ReadRawWithDataWithContext(ctx, path, map[string][]string{"list": {"true"}})
	default:
		response, err = e.client.Logical().ReadRawWithContext(ctx, path)
	}
	if response != nil {
		defer func() { _ = response.Body.Close() }()
	}
	if refusal, answered := errors.AsType[*vaultapi.ResponseError](err); answered {
		return data, false, explainRefusal(refusal, capability, path)
	} else if err != nil {
		return data, false, fmt.Errorf("no answer from Vault: %s; check -vault-addr", problem.Excerpt(err.Error()))
	}
	var answer struct{ Data *T }
	if response.DecodeJSON(&answer) != nil || answer.Data == nil {
		return data, false, fmt.Errorf("the answer for %s is not what Vault sends; check -vault-addr", path)
	}
	return *answer.Data, true, nil
}

// explainRefusal returns nil if Vault says that there is nothing at the path.
func explainRefusal(refusal *vaultapi.ResponseError, capability, path string) error {
	says := problem.Excerpt(strings.Join(refusal.Errors, "; "))
	switch {
	case refusal.StatusCode == http.StatusNotFound && says == "" && !refusal.RawError,
		refusal.StatusCode == http.StatusBadRequest && says == "invalid lease":
		return nil
	case refusal.StatusCode == http.StatusForbidden:
		return fmt.Errorf("the Vault token is dead, or may not %s %s; regkeep init policy-audit lists its rights", capability, path)
	}
	return fmt.Errorf("%s %s: Vault answered %d: %s", capability, path, refusal.StatusCode, says)
}
