package standin

import (
	"encoding/json"
	"fmt"
	"net/http"
	"path"
	"strings"
	"sync"
	"time"
)

// Vault mints the tokens of a Consul in memory, at consul/creds/ROLE for any role. They are called
// lease-1, lease-2 and so on. Each lease lasts an hour, can be renewed for ever, and ends only when it is revoked.
// Any Vault token is accepted. Vault is an http.Handler and an http.RoundTripper, and is safe for concurrent use.
type Vault struct {
	front
	consul *Consul

	mu    sync.Mutex
	mints int
	// revoked has the entries that were still on each token when it was revoked.
	revoked map[string][]string
}

type vaultAnswer struct {
	Version   string `json:"version,omitempty"`
	LeaseID   string `json:"lease_id,omitempty"`
	Seconds   int    `json:"lease_duration,omitempty"`
	Renewable bool   `json:"renewable,omitempty"`
	Data      struct {
		Token string `json:"token,omitempty"`
		TTL   int    `json:"ttl"`
	} `json:"data"`
}

// NewVault returns a Vault that has minted nothing.
func NewVault(consul *Consul) *Vault {
	v := &Vault{front: newFront("X-Vault-Token"), consul: consul, revoked: map[string][]string{}}
	v.route("/v1/sys/seal-status", func(*http.Request) vaultAnswer { return vaultAnswer{Version: "1.16.0"} })
	v.route("/v1/auth/token/lookup-self", func(*http.Request) vaultAnswer { return vaultAnswer{} })
	v.route("/v1/consul/creds/{role}", v.mint)
	for _, form := range []string{"", "/{lease...}"} {
		v.route("/v1/sys/leases/renew"+form, func(r *http.Request) vaultAnswer { return freshLease(leaseOf(r)) })
		v.route("/v1/sys/leases/revoke"+form, v.revoke)
	}
	return v
}

func (v *Vault) route(pattern string, answer func(*http.Request) vaultAnswer) {
	v.mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		v.mu.Lock()
		defer v.mu.Unlock()
		_ = json.NewEncoder(w).Encode(answer(r)) // the caller has gone
	})
}

// leaseOf finds the lease in a request's path or in its body.
func leaseOf(r *http.Request) string {
	body := vaultAnswer{LeaseID: r.PathValue("lease")}
	_ = json.NewDecoder(r.Body).Decode(&body) // it may be empty
	return body.LeaseID
}

func freshLease(id string) vaultAnswer {
	return vaultAnswer{LeaseID: id, Seconds: int(time.Hour.Seconds()), Renewable: true}
}

func (v *Vault) mint(r *http.Request) vaultAnswer {
	v.mints++
	token := fmt.Sprint("lease-", v.mints)
	v.consul.Mint(token)
	answer := freshLease(strings.TrimPrefix(r.URL.Path, "/v1/") + "/" + token)
	answer.Data.Token = token
	return answer
}

func (v *Vault) revoke(r *http.Request) vaultAnswer {
	token := path.Base(leaseOf(r))
	v.revoked[token] = v.consul.EntriesOn(token)
	v.consul.Revoke(token)
	return vaultAnswer{}
}

// Mints counts the tokens so far.
func (v *Vault) Mints() int {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.mints
}

// Revocation reports whether a token's lease has been revoked, and which entries were on it then.
func (v *Vault) Revocation(token string) (entries []string, revoked bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	entries, revoked = v.revoked[token]
	return entries, revoked
}
