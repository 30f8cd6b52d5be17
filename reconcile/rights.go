package reconcile

import (
	"context"
	"fmt"
	"slices"
	"time"

	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens/secret"
)

// A proxy, a gateway and a check with AliasNode read the catalog with the token
// that registered them. Consul filters what that token may not read in silence, so
// on too weak a token a proxy has no upstreams while all its checks pass.

const (
	// anyName stands for every node or service: only a prefix rule covers it.
	anyName = "7f3a-no-such-name"
	// askLackingEvery is how often a missing rule is asked about again.
	askLackingEvery = 5 * time.Second
)

// readsOf lists the rights that an entry uses by itself.
func readsOf(e *registry.Entry, self consul.Self) []consul.Right {
	if e.Kind == registry.KindCheck {
		return readsOfProbe(e.Probe)
	}
	return readsOfProxy(e.Proxy, self)
}

func readsOfProxy(proxy registry.Proxy, self consul.Self) []consul.Right {
	if proxy.Kind == "" {
		return nil
	}
	rights := []consul.Right{{Resource: "node", Segment: anyName, Access: "read"}}
	for _, name := range proxy.Upstreams {
		rights = append(rights, consul.Right{Resource: "service", Segment: name, Access: "read"})
	}
	if proxy.Kind != "connect-proxy" {
		rights = append(rights, consul.Right{Resource: "service", Segment: anyName, Access: "read"})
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

func readsOfDeclaration(d registry.Declaration) (rights []consul.Right) {
	for _, check := range d.RemoteAliases() {
		rights = append(rights, readsOfProbe(check.Probe)...)
	}
	return rights
}

// readsOfDeclaredProxy is for a node whose files cannot be read.
func (s *snapshot) readsOfDeclaredProxy(d registry.Declaration) []consul.Right {
	if s.local.files != nil {
		return nil
	}
	return readsOfProxy(d.Proxy(), s.self)
}

// spell gives the policy rule that grants a right.
func spell(right consul.Right) string {
	switch right.Segment {
	case anyName:
		return rule(right.Resource+"_prefix", "", right.Access)
	case "":
		return fmt.Sprintf("%s = %q", right.Resource, right.Access)
	}
	return right.Rule()
}

// rights is what the agent said of the registration token.
type rights struct {
	token secret.Token
	has   map[consul.Right]bool // without a key for what has not been answered
	asked time.Time
}

// missing says which of the rights the token is not known to have, or is "".
func (r rights) missing(wanted []consul.Right) (reason string, known bool) {
	for _, right := range wanted {
		switch has, answered := r.has[right]; {
		case !answered:
			return "the registration token's rights are not known yet", false
		case !has:
			return "the registration token lacks " + spell(right), true
		}
	}
	return "", true
}

// askRights learns whether the registration token has what the entries in scope read with.
func (p *pass) askRights(ctx context.Context, s *snapshot) {
	if s.current == nil {
		return
	}
	if p.rights.token != *s.current || p.rights.has == nil {
		p.rights = rights{token: *s.current, has: map[consul.Right]bool{}}
	}
	s.rights = p.rights
	var wanted []consul.Right
	for _, u := range slices.Concat(s.units, s.lost) {
		for _, e := range u.Entries() {
			wanted = append(wanted, readsOf(e, s.self)...)
		}
	}
	for _, d := range s.wanted() {
		wanted = append(append(wanted, readsOfDeclaration(d)...), s.readsOfDeclaredProxy(d)...)
	}
	again := s.now.Sub(p.rights.asked) >= askLackingEvery
	ask := map[consul.Right]bool{}
	wanted = slices.DeleteFunc(wanted, func(right consul.Right) bool {
		has, answered := p.rights.has[right]
		skip := ask[right] || has || answered && !again
		ask[right] = true
		return skip
	})
	if len(wanted) == 0 {
		return
	}
	lacking, err := p.Consul.Lacks(ctx, *s.current, wanted...)
	if err != nil {
		p.problem(codePermission, fmt.Errorf("%w; no proxy or gateway moves until the agent answers", err))
		p.wakeAt(time.Now().Add(retryEvery))
		return
	}
	p.rights.asked = s.now
	for _, right := range wanted {
		p.rights.has[right] = !slices.Contains(lacking, right)
	}
}

// planReads reports an entry that is on the registration token already, and cannot read with it.
func (pl *planner) planReads() {
	for _, u := range pl.units {
		for _, e := range u.Entries() {
			if !pl.isCurrent(e) {
				continue
			}
			if reason, known := pl.rights.missing(readsOf(e, pl.self)); reason != "" && known {
				pl.problem(codePermission, "%s reads the catalog with its token and gets only a part of it: %s", e.Key, reason)
				return
			}
		}
	}
}
