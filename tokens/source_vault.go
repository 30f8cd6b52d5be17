package tokens

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strings"

	"github.com/hashicorp/go-hclog"
	vaultapi "github.com/hashicorp/vault/api"

	"regkeep/tokens/internal/lease"
	"regkeep/tokens/internal/vault"
	"regkeep/tokens/secret"
)

// unnamedIssuer made the leases whose records name no issuer.
const unnamedIssuer = vault.Name

// The ways to log in to Vault.
const (
	AuthToken      = "token"
	AuthAppRole    = "approle"
	AuthJWT        = "jwt"
	AuthKubernetes = "kubernetes"
	AuthCert       = "cert"
	AuthProxy      = "proxy"
)

// serviceAccountFile is where Kubernetes puts a pod's JWT.
const serviceAccountFile = "/var/run/secrets/kubernetes.io/serviceaccount/token"

// ErrNotSpent is wrapped by Borrow's error when the login would use up a credential: see Vault.OneShot.
var ErrNotSpent = vault.ErrNotSpent

// VaultLogin says how to authenticate. Without Auth, that is with AppRole if RoleIDFile
// is set, else with TokenFile if that is set, else with Token.
type VaultLogin struct {
	Token        secret.Token
	TokenFile    string
	RoleIDFile   string
	SecretIDFile string
	AppRoleMount string // "approle" if empty

	Auth            string
	Role            string
	Mount           string // Auth if empty; it beats AppRoleMount
	JWTFile         string
	SecretIDWrapped bool
	// CertFile and KeyFile are those that the client presents.
	CertFile, KeyFile string
}

// method chooses the way to log in, and says where it is mounted.
func (l VaultLogin) method() (method vault.Method, mount string) {
	appRole, defaultMount := vault.AppRole{RoleIDFile: l.RoleIDFile, SecretIDFile: l.SecretIDFile}, l.Auth
	switch {
	case l.Auth == AuthJWT || l.Auth == AuthKubernetes:
		method = vault.JWT{Role: l.Role, File: cmp.Or(l.JWTFile, serviceAccountFile)}
	case l.Auth == AuthCert:
		method = vault.Cert{Role: l.Role, CertFile: l.CertFile, KeyFile: l.KeyFile}
	case l.Auth == AuthProxy:
		method = vault.Proxy{}
	case l.Auth == AuthToken || l.RoleIDFile == "":
		method, defaultMount = vault.GivenToken{Token: l.Token, File: l.TokenFile}, l.AppRoleMount
	case l.SecretIDWrapped:
		method, defaultMount = &vault.Wrapped{AppRole: appRole, Role: l.Role}, l.AppRoleMount
	default:
		method, defaultMount = appRole, l.AppRoleMount
	}
	return method, cmp.Or(strings.TrimPrefix(strings.Trim(cmp.Or(l.Mount, defaultMount), "/"), "auth/"), AuthAppRole)
}

// MountPath is where the method is mounted, under auth/.
func (l VaultLogin) MountPath() string {
	_, mount := l.method()
	return mount
}

// Vault is one login to Vault, shared by all the sources made from it.
type Vault struct{ session *vault.Session }

var (
	_ parentLogin    = (*vault.Session)(nil)
	_ cautiousIssuer = (*vault.Session)(nil)
)

// NewVault takes over client: it clears its token and turns off its retries,
// which would mint spare leases. The client should have DisableRedirects set.
// The store may be nil, and is not read until the login is first needed.
func NewVault(client *vaultapi.Client, login VaultLogin, store *Store, log hclog.Logger) *Vault {
	return &Vault{vault.NewSession(vaultConfig(client, login, store, log))}
}

func vaultConfig(client *vaultapi.Client, login VaultLogin, store *Store, log hclog.Logger) vault.Config {
	if store == nil {
		store = memoryStore()
	}
	config := vault.Config{
		Client: client, Store: vaultStore{store}, StateDir: store.dir(), LoginLock: store.loginLock,
		WatchFile: watchFile, Log: orQuiet(log),
	}
	config.Method, config.Mount = login.method()
	return config
}

// Run keeps the login alive until ctx ends: it renews the Vault token, logs in
// again before that runs out, and follows the token file. It revokes nothing.
// Keepers of the sources from Creds need it; Borrow does not.
func (v *Vault) Run(ctx context.Context) { v.session.Run(ctx) }

// Version asks Vault for its version, which needs no login. The error has a
// method Remedy() string.
func (v *Vault) Version(ctx context.Context) (string, error) { return v.session.Version(ctx) }

// OneShot is for a command that runs once, perhaps beside the daemon that owns
// stateDir. Call it before the first use. A nil Vault ignores it.
//
// Requests that Vault postpones are then retried, and nothing that the daemon
// holds is accepted as new. A refused login is recorded in stateDir if a daemon
// has used that, and else in the user's cache directory. No wrapping token is
// unwrapped, and the daemon's login stands in for a secret ID that it has yet to use.
func (v *Vault) OneShot(stateDir string) {
	if v != nil {
		v.session.OneShot(stateDir, func() vault.Store { return vaultStore{peekStore(stateDir)} })
	}
}

// SpendCredential lets a command that runs once use what may be good for one use. Call it
// right after OneShot. A nil Vault ignores it.
func (v *Vault) SpendCredential() {
	if v != nil {
		v.session.SpendCredential()
	}
}

// SharesLogin reports whether the daemon's login stands in for the credential.
func (v *Vault) SharesLogin(ctx context.Context) bool { return v.session.SharesLogin(ctx) }

// Creds returns a source that mints tokens at a path such as consul/creds/web.
func (v *Vault) Creds(path string) Source { return vaultSource{v.session, strings.Trim(path, "/")} }

// issuer returns nil for a nil Vault.
func (v *Vault) issuer() issuer {
	if v == nil {
		return nil
	}
	return v.session
}

type vaultSource struct {
	session *vault.Session
	path    string
}

func (s vaultSource) name() string                              { return "vault " + s.path }
func (s vaultSource) issuer() issuer                            { return s.session }
func (s vaultSource) watch(ctx context.Context, changed func()) { s.session.Subscribe(ctx, changed) }

func (s vaultSource) obtain(ctx context.Context) (lease.Lease, error) {
	return s.session.Mint(ctx, s.path)
}

// vaultStore makes a Store a vault.Store without exporting more of it.
type vaultStore struct{ store *Store }

func (s vaultStore) Login() json.RawMessage        { return s.store.login() }
func (s vaultStore) Holds(token secret.Token) bool { return s.store.holds(token) }

func (s vaultStore) SaveLogin(login json.RawMessage, parent lease.Parent) error {
	return s.store.saveLogin(login, parent)
}

var vaultKind = SourceKind{
	Keys: []SourceKey{{Name: "vault-creds", Check: checkCreds,
		Help: "get {name} tokens from Vault at `PATH`, such as consul/creds/web"}},
	Issuer: ByVault,
	open:   func(_ string, args []string, i Issuers) Source { return i.Vault.Creds(args[0]) },
}

func checkCreds(path string) error {
	if !IsVaultPath(path) || !strings.Contains(strings.Trim(path, "/"), "/") {
		return errors.New("is not a path in Vault; give one such as consul/creds/web")
	}
	return nil
}

// IsVaultPath reports whether a path can follow /v1/ in a URL as it is.
func IsVaultPath(path string) bool {
	parts := strings.Split(strings.Trim(path, "/"), "/")
	return parts[0] != "v1" && !slices.Contains(parts, "") && !slices.Contains(parts, "..") &&
		!strings.ContainsAny(path, " ?#")
}

// VaultCreds returns the value of vault_creds, which is empty for another kind of source.
func (o Origin) VaultCreds() string {
	if o.Kind != &vaultKind {
		return ""
	}
	return o.Args[0]
}
