// Package leaked finds and deletes the Consul tokens that Nomad or Vault has left behind, and puts
// them back. It reads the evidence from the three servers, and package leak judges it.
package leaked

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"regkeep/agent/config"
	"regkeep/agent/connect"
	"regkeep/reconcile/leak"
	"regkeep/reconcile/orphan"
	"regkeep/reconcile/scope"
	"regkeep/registry/consul"
	"regkeep/registry/nomad"
	"regkeep/tokens/secret"
)

// parallel is the number of reads in flight to one server.
const parallel = 8

// Reader takes readings, and writes nothing.
type Reader struct {
	Consul *consul.Client
	Token  secret.Token
	Nomad  *nomad.Client // nil if Nomad is not consulted
	Rules  scope.Rules

	leaks config.Leaks
	vault *engines // nil if Vault is not consulted
}

// NewReader contacts no server.
func NewReader(s *config.Settings, client *consul.Client, token secret.Token) (r Reader, err error) {
	r = Reader{Consul: client, Token: token, Rules: s.Rules, leaks: s.Leaks}
	r.Nomad, err = connect.Network{}.Nomad(s.Nomad)
	if err != nil || s.Leaks.VaultMount == "" {
		return r, err
	}
	vault, err := connect.Network{}.VaultReader(s.Vault)
	r.vault = &engines{client: vault, mount: s.Leaks.VaultMount}
	return r, err
}

// Read takes a whole reading.
func (r Reader) Read(ctx context.Context) (leak.Facts, error) {
	list, err := r.Tokens(ctx)
	if err != nil {
		return leak.Facts{}, err
	}
	var logins *leak.Logins
	var gap leak.Gap
	if len(loginMethods(list)) > 0 {
		logins, gap = r.readLogins(ctx)
	}
	return r.Facts(ctx, list, logins, gap)
}

// Tokens must be read before anything that a token is judged by.
func (r Reader) Tokens(ctx context.Context) (consul.TokenList, error) {
	list, err := r.Consul.Tokens(ctx, r.Token)
	if errors.Is(err, consul.ErrDenied) {
		err = errors.New(`the token lacks acl = "read"`)
	}
	return list, err
}

// Census returns a Gap unless the census is whole. It is nil if Nomad gave none.
func (r Reader) Census(ctx context.Context) (*nomad.Census, leak.Gap) {
	if r.Nomad == nil {
		return nil, leak.Gap{Finding: leak.Unasked, Reason: orphan.NomadUnasked}
	}
	census, err := r.Nomad.Census(ctx)
	if err == nil {
		err = r.Nomad.ReadGroups(ctx, census)
	}
	if err != nil {
		return nil, unread(err)
	}
	switch hidden, err := r.Nomad.Hidden(ctx); {
	case err != nil:
		return census, unread(fmt.Errorf("it is not known whether Nomad hides a namespace: %w", err))
	case hidden != "":
		return census, unread(fmt.Errorf("%s, so allocations may be hidden; regkeep init policy-nomad prints the policy", hidden))
	}
	return census, leak.Gap{}
}

func unread(err error) leak.Gap { return leak.Gap{Finding: leak.Unread, Reason: err.Error()} }

func (r Reader) readLogins(ctx context.Context) (*leak.Logins, leak.Gap) {
	census, gap := r.Census(ctx)
	if gap != (leak.Gap{}) {
		return nil, gap
	}
	logins := &leak.Logins{Census: census}
	hidden, err := r.Consul.CatalogHidden(ctx, r.Token)
	if hidden != "" {
		err = fmt.Errorf("%s, so services may be hidden; regkeep init policy-audit prints the policy", hidden)
	}
	if err == nil {
		logins.Members, err = r.Consul.Members(ctx, r.Token)
	}
	if err == nil {
		logins.Instances, err = r.instances(ctx)
	}
	if err != nil {
		return nil, unread(err)
	}
	return logins, leak.Gap{}
}

func (r Reader) instances(ctx context.Context) (all []consul.Instance, err error) {
	names, err := r.Consul.ServiceNames(ctx, r.Token)
	if err != nil {
		return nil, err
	}
	var mu sync.Mutex
	err = forEach(ctx, names, func(ctx context.Context, _ int, name string) error {
		rows, err := r.Consul.Instances(ctx, r.Token, name)
		if err != nil {
			return fmt.Errorf("%q: %w", name, err)
		}
		mu.Lock()
		defer mu.Unlock()
		all = append(all, rows...)
		return nil
	})
	return all, err
}

// forEach stops at the first error.
func forEach[T any](ctx context.Context, items []T, f func(ctx context.Context, i int, item T) error) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallel)
	for i, item := range items {
		group.Go(func() error { return f(ctx, i, item) })
	}
	return group.Wait()
}

// Facts reads the auth methods and Vault. logins is nil, and gap says why, unless its lists are whole.
func (r Reader) Facts(ctx context.Context, list consul.TokenList, logins *leak.Logins, gap leak.Gap) (leak.Facts, error) {
	facts := leak.Facts{TokenList: list, MinAge: r.leaks.MinAge, Rules: r.Rules, Logins: logins, NoLogins: gap}
	if !r.Token.IsZero() {
		own, err := r.Consul.Describe(ctx, r.Token, consul.Stale)
		if err != nil {
			return facts, err
		}
		facts.Own = own.Accessor
	}
	if logins != nil {
		logins.Methods = r.readMethods(ctx, logins, loginMethods(list))
	}
	facts.Leases, facts.NoLeases = r.readLeases(ctx, list)
	return facts, nil
}

func loginMethods(list consul.TokenList) (names []string) {
	for i, t := range list.Tokens {
		if t.AuthMethod == "" || slices.Contains(names, t.AuthMethod) {
			continue
		}
		if _, ofNomad := leak.ParseLogin(&list.Tokens[i]); ofNomad {
			names = append(names, t.AuthMethod)
		}
	}
	return names
}

func (r Reader) readLeases(ctx context.Context, list consul.TokenList) (*leak.Leases, leak.Gap) {
	if r.vault == nil {
		return nil, leak.Gap{Finding: leak.Unasked, Reason: "Vault was not asked; name its Consul engine with -vault-mount"}
	}
	ages := map[string]time.Duration{}
	for i := range list.Tokens {
		if mint, ok := leak.ParseMint(&list.Tokens[i]); ok {
			ages[mint.Role] = max(ages[mint.Role], list.Now.Sub(mint.At))
		}
	}
	leases, err := r.vault.read(ctx, ages)
	if err != nil {
		return nil, unread(err)
	}
	return leases, leak.Gap{}
}
