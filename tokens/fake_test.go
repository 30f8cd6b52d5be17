package tokens

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"time"

	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

const (
	credsPath  = "consul/creds/web"
	givenToken = "SECRET-vault-given"
	// forbiddenPath stands for any request that the policy does not allow.
	forbiddenPath = "forbidden"
)

// grant is a lease or a Vault token in the fake.
type grant struct {
	token      string
	parent     *grant
	ttl        time.Duration
	start, end time.Time
	limit      time.Time
	revoked    bool
}

func newGrant(token string, ttl, maxTTL time.Duration) *grant {
	now := time.Now()
	return &grant{token: token, ttl: ttl, start: now, end: now.Add(ttl), limit: now.Add(maxTTL)}
}

func (g *grant) alive() bool {
	return g != nil && !g.revoked && time.Now().Before(g.end) && (g.parent == nil || g.parent.alive())
}

// renew counts in whole seconds, as Vault does.
func (g *grant) renew() int {
	ttl := min(g.ttl, time.Until(g.limit)).Truncate(time.Second)
	g.end = time.Now().Add(ttl)
	return int(ttl.Seconds())
}

// servers is Vault, as an http.RoundTripper, and Consul, as an Inspector.
type servers struct {
	mu sync.Mutex

	leaseTTL, leaseMax time.Duration
	loginTTL, loginMax time.Duration
	logins, leases     map[string]*grant
	known              map[string]bool // Consul tokens that are not Vault's

	vaultStatus int           // answer every request with this
	sealed      bool          // revoke no token whose lease is over
	notVault    bool          // answer as a TLS listener does to plain HTTP
	vaultHangs  bool          // answer none
	denied      string        // refuse this path and all below it
	oldVault    bool          // never say "invalid token", as OpenBao does not
	consulDown  bool          // give no answer
	lag         time.Duration // a new token is unknown for this long
	denials     int           // deny this many times, whatever the token
	mintTakes   time.Duration
	stalled     map[string]time.Duration // how long a request takes, by the start of its path
	loginLag    time.Duration            // a new login is unknown for this long
	retryAfter  string

	revokesByParameter bool // the policy allows that form, and not the lease in the path

	repeatMints    bool // as a cache that does not say so
	repeatRenewals bool // as a cache that does, and renews the lease itself
	lastMint       string

	life              secret.Lifetime // of every token, as Consul sees it
	agentRefusesUntil time.Time
	// agentRefusesOne has the agent refuse only the first token that it is asked about, which is agentRefused.
	agentRefusesOne bool
	agentRefused    secret.Token

	requests, mints, appRoleLogins, revocations, verifications, mostAlive, forbidden, hangUps int
}

func (s *servers) with(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

func (s *servers) count(field *int) (n int) {
	s.with(func() { n = *field })
	return n
}

func (s *servers) leaseOf(token secret.Token) *grant {
	for _, g := range s.leases {
		if g.token == token.Reveal() {
			return g
		}
	}
	return nil
}

func (s *servers) alive(token secret.Token) (alive bool) {
	s.with(func() { alive = s.leaseOf(token).alive() })
	return alive
}

func (s *servers) kill(token secret.Token) { s.with(func() { s.leaseOf(token).revoked = true }) }

func (s *servers) Verify(_ context.Context, token secret.Token) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.verifications++
	g := s.leaseOf(token)
	switch {
	case s.consulDown:
		return errors.New("500 No cluster leader")
	case s.denials > 0:
		s.denials--
	case s.known[token.Reveal()], s.sealed && g != nil && !g.revoked, g.alive() && time.Since(g.start) >= s.lag:
		return nil
	}
	return fmt.Errorf("403: %w", secret.ErrDead)
}

func (s *servers) RoundTrip(req *http.Request) (*http.Response, error) {
	var body struct {
		LeaseID  string `json:"lease_id"`
		SecretID string `json:"secret_id"`
	}
	if req.Body != nil {
		_ = json.NewDecoder(req.Body).Decode(&body)
	}
	path := strings.TrimPrefix(req.URL.Path, "/v1/")
	if strings.HasPrefix(path, credsPath+"-") { // a service's role
		path = credsPath
	}
	id, inPath := strings.CutPrefix(path, "sys/leases/revoke/")
	if inPath {
		path, body.LeaseID = "sys/leases/revoke", id
	}
	s.mu.Lock()
	if path == "sys/leases/revoke" && inPath == s.revokesByParameter {
		path = forbiddenPath
	}
	status, reply := s.serve(path, req.Header.Get("X-Vault-Token"), body.LeaseID, body.SecretID)
	w := httptest.NewRecorder()
	w.Header().Set("Retry-After", s.retryAfter)
	switch {
	case path == credsPath && s.repeatMints:
		reply = s.lastMint
	case path == credsPath:
		s.lastMint = reply
	case path == "sys/leases/renew" && s.repeatRenewals:
		w.Header().Set("X-Cache", "HIT")
		reply = fmt.Sprintf(`{"lease_id":%q,"lease_duration":%.0f,"renewable":true}`, body.LeaseID, s.leaseTTL.Seconds())
	}
	var takes time.Duration
	if s.vaultHangs {
		takes = time.Hour
	} else if path == credsPath {
		takes = s.mintTakes
	}
	for prefix, stall := range s.stalled {
		if strings.HasPrefix(req.URL.Path, "/v1/"+prefix) {
			takes = stall
		}
	}
	s.mu.Unlock()
	select {
	case <-req.Context().Done():
		s.with(func() { s.hangUps++ })
		return nil, req.Context().Err()
	case <-time.After(takes):
	}
	w.WriteHeader(status)
	_, _ = w.WriteString(reply)
	resp := w.Result()
	resp.Request = req
	return resp, nil
}

func (s *servers) serve(path, token, leaseID, secretID string) (int, string) {
	fail := func(status int, text string) (int, string) { return status, fmt.Sprintf(`{"errors":[%q]}`, text) }
	s.requests++
	caller := s.logins[token]
	if caller != nil && time.Since(caller.start) < s.loginLag {
		caller = nil
	}
	switch {
	case s.vaultHangs:
		return 0, ""
	case s.notVault:
		return http.StatusBadRequest, "Client sent an HTTP request to an HTTPS server."
	case s.vaultStatus != 0:
		return fail(s.vaultStatus, "trouble with\n"+token+secretID)
	case path == "auth/approle/login":
		s.appRoleLogins++
		g := newGrant(fmt.Sprint("SECRET-vault-", s.appRoleLogins), s.loginTTL, s.loginMax)
		s.logins[g.token] = g
		return 200, fmt.Sprintf(`{"auth":{"client_token":%q,"lease_duration":%d,"renewable":true}}`, g.token, g.renew())
	case path == "sys/internal/ui/mounts" && (token == "" || caller.alive()):
		return 200, `{"data":{}}`
	case !caller.alive() && !s.oldVault:
		return fail(403, "permission denied; invalid token")
	case !caller.alive(), s.denied != "" && strings.HasPrefix(path, s.denied):
		return fail(403, "permission denied")
	}
	switch path {
	case forbiddenPath:
		s.forbidden++
		return fail(403, "permission denied")
	case "auth/token/lookup-self":
		return 200, fmt.Sprintf(`{"data":{"ttl":%.0f,"creation_ttl":%.0f,"renewable":true}}`, time.Until(caller.end).Seconds(), caller.ttl.Seconds())
	case "auth/token/renew-self":
		return 200, fmt.Sprintf(`{"auth":{"lease_duration":%d,"renewable":true}}`, caller.renew())
	case "auth/token/revoke-self":
		caller.revoked = true
		return 204, ""
	case "sys/leases/renew":
		if !s.leases[leaseID].alive() {
			return fail(400, "lease not found")
		}
		return 200, fmt.Sprintf(`{"lease_id":%q,"lease_duration":%d,"renewable":true}`, leaseID, s.leases[leaseID].renew())
	case "sys/leases/lookup":
		return 200, fmt.Sprintf(`{"data":{"ttl":%.0f}}`, time.Until(s.leases[leaseID].end).Seconds())
	case "sys/leases/revoke":
		s.revocations++
		s.leases[leaseID].revoked = true
		return 204, ""
	case credsPath:
		s.mints++
		g, id := newGrant(fmt.Sprintf("SECRET-consul-%d.", s.mints), s.leaseTTL, s.leaseMax), fmt.Sprint(path, "/", s.mints)
		g.parent, s.leases[id] = caller, g
		alive := 0
		for _, g := range s.leases {
			if g.alive() {
				alive++
			}
		}
		s.mostAlive = max(s.mostAlive, alive)
		return 200, fmt.Sprintf(`{"lease_id":%q,"lease_duration":%d,"renewable":true,"data":{"token":%q}}`, id, g.renew(), g.token)
	}
	return 404, `{"errors":[]}`
}

// manualFile is a token file whose changes the test announces, since polling
// for simulated days would be slow.
type manualFile struct {
	Source
	changes wait.Signal
}

func (f manualFile) watch(ctx context.Context, changed func()) { relay(ctx, f.changes, changed) }

func relay(ctx context.Context, changes wait.Signal, changed func()) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-changes:
			changed()
		}
	}
}
