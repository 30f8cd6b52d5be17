//go:build soak

package chaos

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"regkeep/integration/cluster"
)

const (
	quietFor = 10 * time.Second
	// vaultRetries is how long Vault may take over a revocation that failed while
	// its Consul server was down.
	vaultRetries = 3 * time.Minute
)

// rest ends the rotations, and checks the promises that only an idle node can show.
func (w *world) rest() {
	w.logf("the leases grow long")
	for _, l := range w.workloads {
		if !l.isOver() {
			w.endWorkload(l)
		}
	}
	for _, n := range w.nodes {
		w.setLifetimes(n, time.Hour)
		w.WriteFile(n.settings, w.flatSettings(n)+w.laterSettings(n, time.Hour))
		n.daemon.Signal(syscall.SIGHUP)
		if n.doomed.id != "" { // Its end would fall in the quiet time.
			_ = n.Do(http.MethodPut, "/v1/agent/service/deregister/"+n.doomed.id, nil, nil) // It may just have been reaped.
			n.doomed = doomed{}
		}
	}
	for _, n := range w.nodes {
		n.waitForLongLeases()
		// Expiry would hide a lease that regkeep forgets to revoke, but not this one.
		n.daemon.Rotate()
		n.waitForLongLeases()
	}
	w.require(w.waitMended())
	w.followRunbook()
	// regkeep looks only for the last tokens that it revoked, and here there are hundreds.
	for accessor := range w.restored {
		w.deleteToken(accessor, "revived tokens that status did not name")
	}
	w.requireNoLeaks()
	w.requireQuiet()
	w.showEverything()
	w.require(append(w.lasting, w.audit()...))
	w.requireStoppingChangesNothing()
}

func (n *node) waitForLongLeases() {
	n.daemon.WaitStatus("regkeep holds long leases and no others", func(s cluster.Status) bool {
		return s.Ready && !slices.ContainsFunc(s.Tokens, func(t cluster.TokenStatus) bool {
			return t.State != "current" || !t.Expires.IsZero() && time.Until(t.Expires) < 10*time.Minute
		})
	})
}

func (w *world) requireNoLeaks() {
	deadline := time.Now().Add(vaultRetries)
	for err := w.leaks(w.currentTokens()); err != nil; err = w.leaks(w.currentTokens()) {
		if time.Now().After(deadline) {
			w.t.Fatalf("leaked: %v", err)
		}
		<-time.After(time.Second)
	}
}

// leaks returns nil if the tokens that live are just those that the daemons hold, and no role has
// more than one lease. A token that regkeep never saw is one whose answer was lost, as when Vault
// is sealed or cut from Consul as it mints, or regkeep is killed as it logs in.
func (w *world) leaks(held map[string]bool) (err error) {
	used, lost := map[string]bool{}, 0
	for _, n := range w.nodes {
		maps.Copy(used, n.consulTokens())
		for _, role := range n.allRoles() {
			if leases := w.runningLeases(role); len(leases) > 1 {
				err = errors.Join(err, fmt.Errorf("%s has the leases %v", role, leases))
			}
		}
	}
	missing := maps.Clone(held)
	for _, listed := range w.regkeepTokens() {
		var token cluster.Token
		if readErr := w.Server().Do(http.MethodGet, "/v1/acl/token/"+listed.AccessorID, nil, &token); readErr != nil {
			return readErr // It has just been revoked.
		}
		switch {
		case held[token.Fingerprint()]:
			delete(missing, token.Fingerprint())
		case used[token.Secret]:
			err = errors.Join(err, fmt.Errorf("%s lives on: %s", token.Fingerprint(), listed.Description))
		default:
			lost++
		}
	}
	if len(missing) > 0 {
		err = errors.Join(err, fmt.Errorf("the daemons' tokens %v are dead", missing))
	}
	w.tally["tokens whose answer was lost"] = lost
	return err
}

// currentTokens returns the fingerprints of the daemons' current tokens.
func (w *world) currentTokens() map[string]bool {
	current := map[string]bool{}
	for _, n := range w.nodes {
		for _, token := range n.daemon.WaitReady().Tokens {
			if token.State == "current" {
				current[token.Fingerprint] = true
			}
		}
	}
	return current
}

// runningLeases leaves out those that have run out. Vault lists one for ever if a
// recent Consul had already lost its token. A token that lived on would show by itself.
func (w *world) runningLeases(role string) []string {
	return slices.DeleteFunc(w.vault.Leases(role), func(id string) bool {
		var lease struct{ Data struct{ TTL int } }
		err := w.vault.Do(http.MethodPut, "/v1/sys/leases/lookup", object{"lease_id": id}, &lease)
		return err == nil && lease.Data.TTL <= 0
	})
}

// changes leaves out the writes that go on at rest: to the fleet's session, and to the agent's slots.
func (n *node) changes() []cluster.Request {
	return slices.DeleteFunc(n.writes(), func(r cluster.Request) bool {
		return strings.HasPrefix(r.Path, "/v1/session/") || strings.HasPrefix(r.Path, "/v1/agent/token/")
	})
}

// activity describes all that the daemons have written, to Consul, Vault and disk.
func (w *world) activity() map[string]string {
	seen := map[string]string{}
	for _, n := range w.nodes {
		seen[n.Node+" to Consul"] = fmt.Sprint(len(n.changes()))
		seen[n.Node+" to Vault"] = fmt.Sprint(len(n.vault.Requests("/v1/consul/")), len(n.vault.Requests("/v1/sys/leases/revoke")))
		files, err := os.ReadDir(n.daemon.StateDir)
		w.must(err)
		for _, file := range files {
			if info, err := file.Info(); err == nil { // Else it was renamed, which shows too.
				seen[n.Node+" "+file.Name()] = clock(info.ModTime())
			}
		}
	}
	return seen
}

// requireQuiet lets the last tombstones be cleared, and then allows no write.
func (w *world) requireQuiet() {
	// regkeep keeps its note on a workload's token until that has expired, and then writes once to drop it.
	<-time.After(time.Until(w.workloads[len(w.workloads)-1].expires))
	w.rescueGuests()
	w.waitFleet("ok")
	before, since := w.activity(), time.Now()
	unchanged := func() error {
		if now := w.activity(); !maps.Equal(now, before) {
			return fmt.Errorf("regkeep has written: from %v to %v", before, now)
		}
		return nil
	}
	cluster.Eventually(w.t, "regkeep comes to rest", func() error {
		if err := unchanged(); err != nil {
			before, since = w.activity(), time.Now()
			return err
		}
		if time.Since(since) < quietFor {
			return errors.New("it has written lately")
		}
		return nil
	})
	cluster.Holds(w.t, quietFor, "regkeep is quiet", unchanged)
}

// rescueGuests leaves no entry on a dead foreign token. Without drift, regkeep finds
// one only by a slow routine probe, whose move would fall in the quiet time.
// A restart has it probe them all. A TTL check may wait for a heartbeat, which shows that its owner has another token.
func (w *world) rescueGuests() {
	for _, n := range w.nodes {
		n.daemon.Stop()
		n.daemon.Start()
		cluster.Eventually(w.t, "no entry is on a revoked token", func() error {
			for _, o := range n.owners {
				if o.check == byTTL && o.last().registered {
					w.must(o.report(o.last().status))
				}
			}
			for key, file := range n.Stored() {
				if _, dead := w.revoked[file.Token.Secret]; dead && !strings.HasPrefix(key, "check/_service_maintenance:") {
					return fmt.Errorf("%s on %s is", key, n.Node)
				}
			}
			return nil
		})
		n.daemon.WaitHealthy()
	}
}

// showEverything has regkeep print all that it can, to be searched for secrets.
func (w *world) showEverything() {
	w.noteSecrets()
	client := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: cluster.Patience}
	for _, n := range w.nodes {
		for _, command := range [][]string{{"status"}, {"status", "-json"}, {"log"}, {"log", "-json"}} {
			if result := n.daemon.Run(command[0], command[1:]...); result.Code != 0 || result.Stdout == "" {
				w.t.Errorf("regkeep %v on %s: %s", command, n.Node, result)
			}
		}
		response, err := client.Get("http://" + n.metrics + "/metrics")
		w.must(err)
		metrics, err := io.ReadAll(response.Body)
		w.must(errors.Join(err, response.Body.Close()))
		w.ForbidSecrets("the metrics", string(metrics))
	}
}

func (w *world) requireStoppingChangesNothing() {
	held := w.currentTokens()
	for _, n := range w.nodes {
		toConsul, toVault := len(n.changes()), len(n.vault.Writes())
		n.daemon.Stop()
		if sent := slices.Concat(n.changes()[toConsul:], n.vault.Writes()[toVault:]); len(sent) > 0 {
			w.t.Errorf("as it stopped, regkeep on %s sent %v", n.Node, sent)
		}
	}
	w.require(w.waitMended())
	w.must(w.leaks(held))
	w.waitFleet("missing")
}
