package tokenhealth

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens/secret"
)

// A proxy, a gateway and a check with AliasNode read the catalog with the token
// that registered them. Consul filters what that token may not read in silence, so
// on too weak a token a proxy has no upstreams while all its checks pass.

const (
	// askLackingEvery is how often a missing rule is asked about again.
	askLackingEvery = 5 * time.Second
)

// ReadsOf lists the rights that an entry uses by itself.
func ReadsOf(e *registry.Entry, self consul.Self) []consul.Right {
	if e.Kind == registry.KindCheck {
		return readsOfProbe(e.Probe)
	}
	return ReadsOfProxy(e.Proxy, self)
}

// ReadsOfProxy lists the rights that a proxy or gateway uses.
func ReadsOfProxy(proxy registry.Proxy, self consul.Self) []consul.Right {
	if proxy.Kind == "" {
		return nil
	}
	rights := []consul.Right{{Resource: "node", Segment: consul.AnyName, Access: "read"}}
	for _, name := range proxy.Upstreams {
		rights = append(rights, consul.ReadOn(name))
	}
	if proxy.Kind != "connect-proxy" {
		rights = append(rights, consul.ReadOn(consul.AnyName))
	}
	if proxy.Kind == "mesh-gateway" && self.HasMeshRules() {
		rights = append(rights, consul.Right{Resource: "mesh", Access: "write"}, consul.Right{Resource: "peering", Access: "read"})
	}
	return rights
}

func readsOfProbe(probe registry.Probe) []consul.Right {
	if probe.AliasNode == "" {
		return nil
	}
	return []consul.Right{{Resource: "node", Segment: probe.AliasNode, Access: "read"}}
}

// ReadsOfDeclaration lists the rights that a declaration's checks use.
func ReadsOfDeclaration(d registry.Declaration) (rights []consul.Right) {
	for _, check := range d.RemoteAliases() {
		rights = append(rights, readsOfProbe(check.Probe)...)
	}
	return rights
}

// Spell gives the policy rule that grants a right.
func Spell(right consul.Right) string {
	switch right.Segment {
	case consul.AnyName:
		return report.Rule(right.Resource+"_prefix", "", right.Access)
	case "":
		return fmt.Sprintf("%s = %q", right.Resource, right.Access)
	}
	return right.Rule()
}

// Rights is what the agent said of each named token.
type Rights map[string]*tokenRights

type tokenRights struct {
	token secret.Token
	has   map[consul.Right]bool // without a key for what has not been answered
	asked map[consul.Right]time.Time
	err   error // why the last question got no answer
}

// Missing says which of the rights a name's token is not known to have, or is "".
func (r Rights) Missing(role string, wanted []consul.Right) (reason string, answered bool) {
	known := cmp.Or(r[role], &tokenRights{})
	for _, right := range wanted {
		switch has, answered := known.has[right]; {
		case !answered && known.err != nil:
			return fmt.Sprintf("the %s token's rights are not known: %v", role, known.err), false
		case !answered:
			return "the " + role + " token's rights are not known yet", false
		case !has:
			return "the " + role + " token lacks " + Spell(right), true
		}
	}
	return "", true
}

// Ask learns whether a name's token has the wanted rights, as far as that is not known. It
// reports whether the token has gained a right that it lacked.
func (r Rights) Ask(ctx context.Context, client *consul.Client, role string, token secret.Token, wanted []consul.Right) (gained bool, err error) {
	if r[role] == nil || r[role].token != token {
		r[role] = &tokenRights{token: token, has: map[consul.Right]bool{}, asked: map[consul.Right]time.Time{}}
	}
	known := r[role]
	var open []consul.Right
	listed := map[consul.Right]bool{}
	for _, right := range wanted {
		if !listed[right] && !known.has[right] && time.Since(known.asked[right]) >= askLackingEvery {
			open, listed[right] = append(open, right), true
		}
	}
	if len(open) == 0 {
		return false, nil
	}
	lacking, err := client.Lacks(ctx, token, open...)
	known.err = err
	if err != nil {
		return false, err
	}
	for _, right := range open {
		_, answered := known.has[right]
		known.has[right], known.asked[right] = !slices.Contains(lacking, right), time.Now()
		gained = gained || answered && known.has[right]
	}
	return gained, nil
}
