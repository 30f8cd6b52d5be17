//go:build soak

package chaos

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"time"

	"regkeep/integration/cluster"
)

const faultsPerRound = 3

// A fault prepares itself while all is well, and returns how it begins and ends.
// Both steps must work whatever other faults are under way; end may be nil.
type fault struct {
	name    string
	prepare func(w *world, n *node) (begin, end func())
	// on is the node that it strikes. If it is nil, one is drawn.
	on *node
	// upsetsConsul is set if Consul may keep its callers waiting, whatever regkeep does.
	upsetsConsul bool
	// hinders is set if it keeps regkeep from a server or from a fresh token.
	hinders bool
	// needsMemory is set if only the running daemon has the whole state meanwhile. After a kill it has
	// forgotten its last tokens, and can only say so.
	needsMemory bool
}

const restore = "restore a snapshot"

func hasFault(faults []fault, name string) bool {
	return slices.ContainsFunc(faults, func(f fault) bool { return f.name == name })
}

func allFaults() []fault {
	return []fault{
		{name: "kill the leader", prepare: killLeader, upsetsConsul: true},
		{name: "suspend the leader", prepare: suspendLeader, upsetsConsul: true},
		{name: "cut the leader off", prepare: cutOffLeader, upsetsConsul: true},
		{name: "cut a node off with one server", prepare: cutOffNode, upsetsConsul: true},
		{name: "lose the quorum", prepare: loseQuorum, upsetsConsul: true},
		{name: "reload regkeep", prepare: reloadRegkeep},
		{name: "restart the agent", prepare: restartAgent, upsetsConsul: true},
		{name: "reload the agent", prepare: reloadAgent, upsetsConsul: true},
		{name: restore, prepare: restoreSnapshot, upsetsConsul: true},
		{name: "fill the disk", prepare: fillDisk, needsMemory: true},
		{name: "make the disk read-only", prepare: lockDisk, needsMemory: true},
		{name: "damage a state file", prepare: damageState, needsMemory: true},
		{name: "cut regkeep from Consul", hinders: true, prepare: func(_ *world, n *node) (begin, end func()) { return n.daemon.Consul.Cut, n.daemon.Consul.Heal }},
		{name: "cut regkeep from Vault", hinders: true, prepare: func(_ *world, n *node) (begin, end func()) { return n.vault.Cut, n.vault.Heal }},
		{name: "cut regkeep from Nomad", prepare: func(w *world, _ *node) (begin, end func()) { return w.jobs.proxy.Cut, w.jobs.proxy.Heal }},
		{name: "delay Consul", hinders: true, prepare: func(w *world, n *node) (begin, end func()) { return delay(w, n.daemon.Consul) }},
		{name: "delay Vault", hinders: true, prepare: func(w *world, n *node) (begin, end func()) { return delay(w, n.vault) }},
		{name: "seal Vault", hinders: true, prepare: func(w *world, _ *node) (begin, end func()) { return w.vault.Seal, w.vault.Unseal }},
		{name: "revoke regkeep's leases", prepare: revokeLeases},
		{name: "delete regkeep's token", prepare: deleteSinkToken},
		{name: "revoke the guests' token", prepare: revokeGuests},
		{name: "revoke Nomad's token", prepare: revokeNomad},
		{name: "kill regkeep", hinders: true, prepare: killRegkeep},
		{name: "kill regkeep at work", hinders: true, prepare: killRegkeepAtWork},
	}
}

// drawFaults goes through all faults in random order, so that even a short run has most of them.
func (w *world) drawFaults() []fault {
	if len(w.undrawn) < faultsPerRound {
		w.undrawn = allFaults()
		w.random.Shuffle(len(w.undrawn), func(i, j int) { w.undrawn[i], w.undrawn[j] = w.undrawn[j], w.undrawn[i] })
	}
	drawn := w.undrawn[:faultsPerRound]
	w.undrawn = w.undrawn[faultsPerRound:]
	if slices.ContainsFunc(drawn, func(f fault) bool { return f.needsMemory }) {
		return slices.DeleteFunc(drawn, func(f fault) bool { return strings.HasPrefix(f.name, "kill regkeep") })
	}
	return drawn
}

func reloadRegkeep(_ *world, n *node) (begin, end func()) {
	reload := func() {
		if n.daemon.Run("status").Code != 1 { // It answers, and so is past the start, in which the signal would end it.
			n.daemon.Signal(syscall.SIGHUP)
		}
	}
	return reload, reload
}

func delay(w *world, proxy *cluster.Proxy) (begin, end func()) {
	by := between(w.random, 100*time.Millisecond, 800*time.Millisecond)
	return func() { proxy.Delay("", by) }, proxy.Heal
}

func revokeLeases(w *world, n *node) (begin, end func()) {
	revoke := func() {
		for _, role := range n.allRoles() {
			// Another fault may have sealed Vault, or taken its Consul server.
			if err := w.vault.Do(http.MethodPut, "/v1/sys/leases/revoke-prefix/consul/creds/"+role, nil, nil); err != nil {
				w.logf("no revocation: %v", err)
			}
		}
		n.leasesRevoked = time.Now()
	}
	return revoke, revoke
}

// deleteSinkToken deletes the token in Consul, so Vault does not know.
func deleteSinkToken(w *world, n *node) (begin, end func()) {
	return func() { w.revoke(w.ReadToken(n.sink)) }, nil
}

func revokeGuests(w *world, n *node) (begin, end func()) {
	old := n.guest
	n.guest = w.Mint(cluster.RegistrationPolicy(n.Node))
	return func() { w.revoke(old) }, func() { w.WriteFile(n.guestFile, n.guest.Secret) }
}

func revokeNomad(w *world, _ *node) (begin, end func()) {
	old := w.jobs.token
	w.jobs.token = w.mintForNomad()
	return func() { w.revoke(old) }, nil // The round's end restarts Nomad with the new one.
}

// revoke deletes a token, waiting out an election if need be.
func (w *world) revoke(token cluster.Token) {
	if _, earlier := w.revoked[token.Secret]; !earlier {
		w.revoked[token.Secret] = time.Now()
	}
	cluster.Eventually(w.t, "a token is deleted", func() error {
		err := w.Server().As(token.Secret).Do(http.MethodGet, "/v1/acl/token/self", nil, &token)
		if err == nil {
			return w.Server().Do(http.MethodDelete, "/v1/acl/token/"+token.Accessor, nil, nil)
		}
		if isDead(err) {
			return nil
		}
		return err
	})
}

func isDead(err error) bool { return strings.Contains(fmt.Sprint(err), "ACL not found") }

func killRegkeep(_ *world, n *node) (begin, end func()) {
	killed := false // Both kinds of kill may meet on one node.
	begin = func() {
		killed = n.daemon.Running()
		if killed {
			n.daemon.Kill()
			n.kills = append(n.kills, time.Now())
		}
	}
	return begin, func() {
		if killed {
			n.daemon.Start()
		}
	}
}

// killRegkeepAtWork kills regkeep during the next moves, and restarts it at once.
func killRegkeepAtWork(w *world, n *node) (begin, end func()) {
	kill, start := killRegkeep(w, n)
	count := 1 + w.random.IntN(4)
	return func() {
		replays := make(chan struct{}, count)
		n.daemon.Consul.Before("/v1/agent/service/register", func(cluster.Request) {
			select {
			case replays <- struct{}{}:
			default:
			}
		})
		for deadline := time.Now().Add(lease); count > 0; count-- {
			select {
			case <-replays:
			case <-time.After(time.Until(deadline)):
			}
		}
		kill()
		start()
	}, nil
}
