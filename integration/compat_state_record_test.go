package integration

import (
	"encoding/json"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	bolt "go.etcd.io/bbolt"

	"regkeep/integration/cluster"
)

// The recorded TTL check was moved this long after its last sign of life.
const (
	recordedTTL     = 45 * time.Second
	recordedSilence = 39 * time.Second
)

// stateRig is the set-up in which a state directory is recorded, and opened again.
// Its policies in Consul and Vault are those that the release printed.
type stateRig struct {
	*lead
	release          string // the directory of its record
	named            bool   // the release has named tokens
	gateway          string
	roleID, secretID string
}

func newStateRig(t *testing.T, release string) *stateRig {
	t.Helper()
	r := &stateRig{lead: newLead(t, time.Hour, 24*time.Hour), release: release}
	r.named = hasRecordFile(release, "printed", "vault-roles.sh")
	r.vault.AddRole("web", r.printed("policy-registration.hcl"), time.Hour, 24*time.Hour)
	cleanup := r.vault.AddRole("cleanup", r.printed("policy-cleanup.hcl"), time.Hour, 24*time.Hour)
	login := r.printed("policy-vault.hcl")
	r.roleID, r.secretID = r.vault.NewAppRoleWith(login, time.Hour, 24*time.Hour, "regkeep-services")
	r.WriteFile("services/kept.hcl", `service { name = "declared-kept" }`)
	r.daemon.Flags = append(r.daemon.Flags, "-cleanup-vault-creds", cleanup, "-overlap", "0s", "-grace", "1h",
		"-vault-role-id-file", r.WriteFile("role-id", r.roleID), "-vault-secret-id-file", r.WriteFile("secret-id", r.secretID),
		"-services-dir", r.Path("services"), "-on-rotate", "touch "+r.Path("handed-on"))
	if r.named {
		r.addNames()
	}
	return r
}

// stateFiles lists the files of a state directory that a record keeps.
func stateFiles(stateDir string) []string {
	names := []string{"intent.db", "leases.json"}
	services, _ := fs.Glob(os.DirFS(stateDir), "leases.d/*.json") // The pattern is well formed.
	return append(names, services...)
}

func recordedSilentService() object {
	return object{"Name": "silent", "Check": object{"CheckID": "silent-ttl", "TTL": recordedTTL.String(), "Status": "passing"}}
}

// recordState has the daemon fill every bucket, and stops it with revocations pending.
func recordState(t *testing.T) {
	recordPrinted(t)
	r := newStateRig(t, filepath.Join(releasesDir, *recordRelease))
	d := r.daemon
	waitListed := func(id string, listed bool) {
		d.WaitStatus("regkeep has noticed "+id, func(s cluster.Status) bool { return (s.Entry(id).ID == id) == listed })
	}
	r.WriteFile("services/dropped.hcl", `service { name = "declared-dropped" }`)
	d.Start()
	first := r.waitTokenAfter(cluster.Token{})
	r.Agent.WaitServices("declared-dropped", "declared-kept")
	d.Rotate("-revoke-now")
	r.WaitRevoked(first)

	r.strand("deleted") // Its removal leaves a tombstone.
	waitListed("deleted", true)
	r.Agent.Deregister("deleted")
	d.WaitEvent("delete", "deleted")

	r.recordNames()

	second := r.ReadToken(r.sink)
	r.Agent.Register(second, recordedSilentService())
	r.Agent.Register(second, object{"Name": "departed"})
	r.Agent.WaitCheck("silent-ttl", "passing")
	cluster.Holds(t, recordedSilence, "the TTL has not run out", func() error { return r.Agent.CheckIs("silent-ttl", "passing") })

	r.vaultProxy.Answer("/v1/sys/leases/revoke", http.StatusServiceUnavailable, `{"errors":["Vault is sealed"]}`)
	d.Rotate()
	r.Agent.Register(r.waitTokenAfter(second), object{
		"Name": "lost", "Port": 8080, "Tags": []string{"blue"}, "Meta": object{"team": "web"}, "Check": object{"CheckID": "lost-ttl", "TTL": "1h"},
	})
	r.Agent.Deregister("departed")
	waitListed("lost", true)
	waitListed("departed", false)
	d.WaitProblem("vault")
	d.Stop()

	for _, name := range stateFiles(d.StateDir) {
		content := r.ReadFile(filepath.Join(d.StateDir, name))
		if strings.Contains(content, r.Dir) {
			t.Fatalf("%s names a path of this machine", name)
		}
		writeRecordFile(t, "state/"+name, content)
	}
}

// rawBuckets is an intent log as bucket, key and value.
type rawBuckets map[string]map[string]string

func readRawBuckets(t *testing.T, stateDir string) rawBuckets {
	t.Helper()
	buckets := rawBuckets{}
	inIntentLog(t, stateDir, func(tx *bolt.Tx) error {
		return tx.ForEach(func(name []byte, b *bolt.Bucket) error {
			rows := map[string]string{}
			buckets[string(name)] = rows
			return b.ForEach(func(key, value []byte) error {
				rows[string(key)] = string(value)
				return nil
			})
		})
	})
	return buckets
}

func inIntentLog(t *testing.T, stateDir string, f func(*bolt.Tx) error) {
	t.Helper()
	db, err := bolt.Open(filepath.Join(stateDir, "intent.db"), 0o600, &bolt.Options{Timeout: cluster.Patience})
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	if err := db.Update(f); err != nil {
		t.Fatal(err)
	}
}

func decodeRecorded[T any](t *testing.T, text string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%v in %s", err, text)
	}
	return value
}

// recordedLeases is the part of leases.json that names things in the servers.
type recordedLeases struct {
	Login struct {
		Token, Vault string
		RoleID       string `json:"role_id"`
	}
	Roles map[string]recordedRole
	Ended []struct{ Token string }
}

type recordedRole struct {
	Current  recordedLease
	Retiring []recordedLease
}

// recordedService is a file of leases.d.
type recordedService struct {
	Role   string
	Tokens recordedRole
}

type recordedLease struct{ Token, Source, Lease string }

// revivedState is a recorded state directory whose tokens exist in a new cluster.
type revivedState struct {
	current  map[string]cluster.Token // by role
	retiring []cluster.Token
	// earlierOf has, by role, a token that is known only by its fingerprint.
	earlierOf map[string]cluster.Token
	dead      cluster.Token // someone else's
	renames   []string      // pairs of recorded and new text
}

// replace has token take the place of the one with a recorded fingerprint.
func (r *stateRig) replace(buckets rawBuckets, state *revivedState, fingerprint string, token cluster.Token) {
	state.renames = append(state.renames, fingerprint, token.Fingerprint())
	if accessor := buckets["accessors"][strconv.Quote(fingerprint)]; accessor != "" {
		state.renames = append(state.renames, decodeRecorded[struct{ ID string }](r.t, accessor).ID, token.Accessor)
	}
}

// counterpart mints a token in place of a recorded one that had no lease.
func (r *stateRig) counterpart(buckets rawBuckets, state *revivedState, fingerprint string) cluster.Token {
	token := r.Mint(r.policy)
	r.replace(buckets, state, fingerprint, token)
	return token
}

// reviveTokens makes a live counterpart of each recorded login, lease and token.
func (r *stateRig) reviveTokens(buckets rawBuckets) *revivedState {
	leases := decodeRecorded[recordedLeases](r.t, r.ReadFile(filepath.Join(r.daemon.StateDir, "leases.json")))
	for _, name := range stateFiles(r.daemon.StateDir) {
		if strings.HasPrefix(name, "leases.d/") {
			file := decodeRecorded[recordedService](r.t, r.ReadFile(filepath.Join(r.daemon.StateDir, name)))
			leases.Roles[file.Role] = file.Tokens
		}
	}
	state := &revivedState{current: map[string]cluster.Token{}, earlierOf: map[string]cluster.Token{}}
	fingerprint := func(secret string) string { return cluster.Token{Secret: secret}.Fingerprint() }
	rename := func(from, to string) { state.renames = append(state.renames, from, to) }

	var login struct {
		Auth struct {
			Token string `json:"client_token"`
		}
	}
	r.vault.As("").Must(http.MethodPut, "/v1/auth/approle/login", object{"role_id": r.roleID, "secret_id": r.secretID}, &login)
	rename(leases.Login.Token, r.Secret("a Vault token", login.Auth.Token))
	rename(fingerprint(leases.Login.Token), fingerprint(login.Auth.Token))
	rename(leases.Login.RoleID, fingerprint(r.roleID))
	rename(strings.Fields(leases.Login.Vault)[0], r.vaultProxy.URL)

	mint := func(old recordedLease) cluster.Token {
		var creds struct {
			LeaseID string `json:"lease_id"`
			Data    struct{ Token, Accessor string }
		}
		r.vault.As(login.Auth.Token).Get("/v1/"+strings.TrimPrefix(old.Source, "vault "), &creds)
		token := cluster.Token{Accessor: creds.Data.Accessor,
			Secret: r.Secret("a Consul token from Vault", creds.Data.Token)}
		rename(old.Token, token.Secret)
		rename(old.Lease, creds.LeaseID)
		r.replace(buckets, state, fingerprint(old.Token), token)
		return token
	}
	for role, tokens := range leases.Roles {
		state.current[role] = mint(tokens.Current)
		for _, old := range tokens.Retiring {
			state.retiring = append(state.retiring, mint(old))
		}
	}
	roleOf := map[string]string{} // by fingerprint
	for key := range buckets["held"] {
		roleOf[decodeRecorded[string](r.t, key)] = "registration"
	}
	for key, holder := range buckets["named"] {
		roleOf[decodeRecorded[string](r.t, key)] = decodeRecorded[struct{ Role string }](r.t, holder).Role
	}
	for old, role := range roleOf {
		if !slices.Contains(state.renames, old) {
			state.earlierOf[role] = r.counterpart(buckets, state, old)
		}
	}
	// A token whose lease has ended lives again, as after the restore of a snapshot.
	for _, ended := range leases.Ended {
		rename(ended.Token, r.Mint(r.policy).Secret)
	}
	return state
}

var recordedTime = regexp.MustCompile(`\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-]\d\d:\d\d)`)

// rewriteState puts the new tokens in the state directory, and shifts its times
// so that the last move has just ended. The history, and all else, stays as written.
func (r *stateRig) rewriteState(buckets rawBuckets, renames []string) {
	var shift time.Duration
	for key, deadline := range buckets["deadlines"] {
		if strings.Contains(key, "silent-ttl") {
			shift = time.Since(decodeRecorded[struct{ Moved time.Time }](r.t, deadline).Moved)
		}
	}
	replacer := strings.NewReplacer(renames...)
	rewrite := func(text string) []byte {
		return []byte(recordedTime.ReplaceAllStringFunc(replacer.Replace(text), func(stamp string) string {
			return decodeRecorded[time.Time](r.t, `"`+stamp+`"`).Add(shift).Format(time.RFC3339Nano)
		}))
	}
	for _, name := range stateFiles(r.daemon.StateDir) {
		if path := filepath.Join(r.daemon.StateDir, name); filepath.Ext(name) == ".json" {
			r.WriteFile(path, string(rewrite(r.ReadFile(path))))
		}
	}
	inIntentLog(r.t, r.daemon.StateDir, func(tx *bolt.Tx) error {
		for name, rows := range buckets {
			if name == "history" {
				continue
			}
			bucket := tx.Bucket([]byte(name))
			for key, value := range rows {
				if err := bucket.Delete([]byte(key)); err != nil {
					return err
				}
				if err := bucket.Put(rewrite(key), rewrite(value)); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

func (r *stateRig) copyState() {
	if err := os.Mkdir(r.daemon.StateDir, 0o700); err != nil {
		r.t.Fatal(err)
	}
	for _, name := range stateFiles(filepath.Join(r.release, "state")) {
		r.WriteFile(filepath.Join(r.daemon.StateDir, name), readRecordFile(r.t, r.release, "state", name))
	}
}
