package tokens

import (
	"context"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/go-hclog"
	vaultapi "github.com/hashicorp/vault/api"

	"regkeep/tokens/secret"
)

// VaultLogin says how to authenticate: with AppRole if RoleIDFile is set, else
// with TokenFile if that is set, else with Token.
type VaultLogin struct {
	Token        secret.Token
	TokenFile    string
	RoleIDFile   string
	SecretIDFile string
	AppRoleMount string // "approle" if empty
}

// Vault is one login to Vault, shared by all the sources made from it.
type Vault struct {
	client *vaultapi.Client
	how    VaultLogin
	store  *Store
	log    hclog.Logger
	watch  func(ctx context.Context, path string, changed func())

	oneShot   bool   // see OneShot
	daemonDir string // the state directory beside which it runs once
	renewOnly bool   // see RenewStored

	wake         signal
	filesChanged atomic.Bool

	// turn is a lock that can be given up on. It is held across requests, and
	// guards the fields below it.
	turn             chan struct{}
	resumed          bool
	login            *login // nil while there is none; replaced, never changed
	stale            bool   // the token file may hold another token
	loginErr         error
	logins, renewals retry
	losses           int // logins in a row that died young
	refusals         refusals
	troubles         troubles
	borrowers        int

	mu          sync.Mutex
	shown       vaultView
	subscribers []*func()
	postponed   map[string]*vaultError // by path, until their Retry-After
}

// vaultView is what keepers may know of the login without waiting for Vault.
type vaultView struct {
	login    login // zero while there is none
	problems []Problem
}

// NewVault takes over client: it clears its token and turns off its retries,
// which would mint spare leases. The client should have DisableRedirects set.
// The store may be nil, and is not read until the login is first needed.
func NewVault(client *vaultapi.Client, login VaultLogin, store *Store, log hclog.Logger) *Vault {
	client.ClearToken()
	client.SetMaxRetries(0)
	if store == nil {
		store = memoryStore()
	}
	if login.AppRoleMount = strings.TrimPrefix(strings.Trim(login.AppRoleMount, "/"), "auth/"); login.AppRoleMount == "" {
		login.AppRoleMount = "approle"
	}
	log = orQuiet(log)
	v := &Vault{
		client: client, how: login, store: store, log: log, watch: watchFile,
		wake: newSignal(), turn: make(chan struct{}, 1), troubles: troubles{log: log},
		postponed: map[string]*vaultError{},
	}
	if store.path != "" {
		v.refusals.dirs = []string{filepath.Dir(store.path)}
	}
	return v
}

// Run keeps the login alive until ctx ends: it renews the Vault token, logs in
// again before that runs out, and follows the token file. It revokes nothing.
func (v *Vault) Run(ctx context.Context) {
	var watchers sync.WaitGroup
	defer watchers.Wait()
	for _, path := range []string{v.how.TokenFile, v.how.RoleIDFile, v.how.SecretIDFile} {
		if path != "" {
			watchers.Go(func() {
				v.watch(ctx, path, func() {
					v.filesChanged.Store(true)
					v.wake.send()
				})
			})
		}
	}
	for {
		var a alarm
		_ = v.locked(ctx, func() { v.maintain(ctx, &a) }) // it fails only when ctx has ended
		if !a.sleep(ctx, v.wake) {
			return
		}
	}
}

// locked runs f with the turn held, then tells keepers what has changed.
func (v *Vault) locked(ctx context.Context, f func()) error {
	select {
	case v.turn <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	defer func() { <-v.turn }()
	if !v.resumed {
		v.resumed = true
		v.resume()
	}
	f()

	view := vaultView{problems: v.troubles.appendTo(nil)}
	if v.login != nil {
		view.login = *v.login
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	if view.login != v.shown.login || !slices.Equal(view.problems, v.shown.problems) {
		v.shown = view
		v.wake.send()
		for _, changed := range v.subscribers {
			(*changed)()
		}
	}
	return nil
}

// view never blocks on I/O. A nil Vault has no login and no problems.
func (v *Vault) view() vaultView {
	if v == nil {
		return vaultView{}
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.shown
}

func (v *Vault) subscribe(ctx context.Context, changed func()) {
	v.mu.Lock()
	v.subscribers = append(v.subscribers, &changed)
	v.mu.Unlock()
	changed()
	<-ctx.Done()
	v.mu.Lock()
	defer v.mu.Unlock()
	v.subscribers = slices.DeleteFunc(v.subscribers, func(f *func()) bool { return f == &changed })
}

// withLogin calls f with the login. If Vault refuses because that has died, it
// logs in and calls f once more; a refused request has minted nothing.
func (v *Vault) withLogin(ctx context.Context, f func(login) error) error {
	l, err := v.loginAfter(ctx, login{}, nil)
	if err != nil {
		return err
	}
	refusal := f(l)
	if !answered(refusal, http.StatusForbidden) {
		return refusal
	}
	next, err := v.loginAfter(ctx, l, refusal)
	if err != nil {
		return err
	}
	if next.ID == l.ID {
		return refusal
	}
	return f(next)
}

// loginAfter returns a login, having dropped the refused one if it is dead.
func (v *Vault) loginAfter(ctx context.Context, refused login, refusal error) (l login, err error) {
	interrupted := v.locked(ctx, func() {
		if refusal != nil && v.login != nil && v.login.ID == refused.ID {
			v.dropIfDead(ctx, refusal)
		}
		if v.login == nil {
			v.logInIfDue(ctx, &alarm{})
		}
		if v.login == nil {
			err = v.loginErr
		} else {
			l = *v.login
		}
	})
	if interrupted != nil {
		return login{}, interrupted
	}
	return l, err
}
