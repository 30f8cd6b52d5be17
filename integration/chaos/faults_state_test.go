//go:build soak

package chaos

import (
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"regkeep/integration/cluster"
)

// upgrade is the first two rounds, in which the second node gets this regkeep and then this Consul.
// If the cluster runs the pinned Consul, its agent is only restarted.
func (w *world) upgrade() {
	n := w.nodes[1]
	w.require(w.round([]fault{{name: "upgrade regkeep at work", on: n, hinders: true, prepare: upgradeRegkeep}}))
	w.addLaterOwners(n)
	w.require(w.round([]fault{{name: "upgrade the agent", on: n, upsetsConsul: true, prepare: func(w *world, n *node) (begin, end func()) {
		n.Upgrade()
		n.twin.Upgrade()
		return restartAgent(w, n)
	}}}))
}

// upgradeRegkeep kills the release in the middle of a rotation, and starts this build with all its features.
func upgradeRegkeep(w *world, n *node) (begin, end func()) {
	kill, _ := killRegkeepAtWork(w, n)
	return func() {
		w.WriteFile(n.settings, w.flatSettings(n)+w.laterSettings(n, lease))
		n.daemon.Binary = ""
		kill()
	}, nil
}

// restoreSnapshot takes the servers back by a few seconds: to rows and tokens that have gone, and before others.
func restoreSnapshot(w *world, _ *node) (begin, end func()) {
	var snapshot []byte
	save := func() {
		cluster.Eventually(w.t, "a snapshot is saved", func() (err error) {
			snapshot, err = w.Server().Raw(http.MethodGet, "/v1/snapshot", nil)
			return err
		})
	}
	return save, func() {
		cluster.Eventually(w.t, "the snapshot is restored", func() error {
			_, err := w.Server().Raw(http.MethodPut, "/v1/snapshot", snapshot)
			return err
		})
		for _, n := range w.nodes {
			n.twin.upsets++
			n.awaitsSync = false
		}
		for secret := range maps.Clone(w.revoked) {
			w.revoke(cluster.Token{Secret: secret})
		}
		for _, token := range w.regkeepTokens() {
			w.restored[token.AccessorID] = true
		}
	}
}

// repeatWhatIsOutOfScope does what the owner of an entry has to do after a restore, if regkeep does not answer for it.
func (w *world) repeatWhatIsOutOfScope() {
	for _, n := range w.nodes {
		o := n.ownerOf("service/private")
		last := o.last()
		w.must(o.deregister())
		w.must(o.repeat(last))
	}
}

var revivedAccessor = regexp.MustCompile(`token delete -id ([0-9a-f-]{36})`)

// followRunbook deletes each token that status says a restore has brought back. It waits until
// all is recorded that a full disk held up, since a kill before that is an exception to the promises.
func (w *world) followRunbook() {
	for _, n := range w.nodes {
		w.restartAfterDamage(n)
		status := n.daemon.WaitStatus("the state can be written", func(s cluster.Status) bool {
			return !slices.ContainsFunc(s.Problems, func(p cluster.Problem) bool { return p.Code == "state" })
		})
		for _, match := range revivedAccessor.FindAllStringSubmatch(fmt.Sprint(status.Problems), -1) {
			w.deleteToken(match[1], "revived tokens that status named")
		}
		if status.Code == 0 {
			w.tally[cleanEnds]++
		}
	}
}

// deleteToken counts the token under a name if it was there.
func (w *world) deleteToken(accessor, name string) {
	if w.Server().Do(http.MethodGet, "/v1/acl/token/"+accessor, nil, nil) == nil && w.Server().Do(http.MethodDelete, "/v1/acl/token/"+accessor, nil, nil) == nil {
		w.tally[name]++
	}
}

type listedToken struct{ AccessorID, Description string }

// isRegkeeps is true for a lease from Vault, and for a login of regkeep's.
func (t listedToken) isRegkeeps() bool {
	return strings.HasPrefix(t.Description, "Vault ") || t.isLogin()
}

func (t listedToken) isLogin() bool {
	return strings.Contains(t.Description, `"requested_by":"regkeep"`)
}

func (w *world) regkeepTokens() (tokens []listedToken) {
	cluster.Eventually(w.t, "the tokens are listed", func() error { return w.Server().Do(http.MethodGet, "/v1/acl/tokens", nil, &tokens) })
	return slices.DeleteFunc(tokens, func(t listedToken) bool { return !t.isRegkeeps() })
}
