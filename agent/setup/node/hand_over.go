package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"regkeep/agent/config"
	"regkeep/agent/control"
	"regkeep/reconcile/report"
	"regkeep/tokens/secret"
)

// The Consul agent keeps a service on the token that registered it, and Nomad does not register its services
// again when it restarts. Left on regkeep's lease, their health would freeze when that ends. So before regkeep
// stops, it runs with Nomad's static token in place of that lease, and moves them there.

const (
	handOverDir    = "/etc/regkeep/hand-over"
	handOverDropIn = localUnits + "/" + serviceUnit + ".d/hand-over.conf"
)

// handOver is what the planner knows of that.
type handOver struct {
	// status is regkeep's before any change. It is nil if regkeep does not run.
	status *control.Status
	// heir names the token whose source becomes Nomad's static token, or is "".
	heir string
	// handsOver is set if regkeep may hold leases, and startsHandOver if this run is the one that changes it over.
	handsOver, startsHandOver bool
}

func (p *planner) readStatus(ctx context.Context) (err error) {
	if p.isImage() {
		return nil
	}
	p.status, err = p.Machine.Status(ctx, p.settings)
	if errors.Is(err, control.ErrNotRunning) {
		return nil
	}
	return err
}

// isLease reports whether regkeep holds a token that ends without it.
func (p *planner) isLease(token secret.Fingerprint) bool {
	return p.status != nil && slices.ContainsFunc(p.status.Tokens, func(held control.TokenStatus) bool {
		return held.Fingerprint == token && !held.Expires.IsZero()
	})
}

func isLivingLease(held control.TokenStatus) bool {
	return !held.Expires.IsZero() && held.State != "dead"
}

// onLeases returns the entries that the agent keeps on a living lease, with the names of those tokens.
func onLeases(status *control.Status) (ids, names []string) {
	for _, held := range status.Tokens {
		for _, e := range status.Entries {
			// The services in Consul's configuration take the token of their slot.
			if e.Token == held.Fingerprint && isLivingLease(held) && e.Origin != report.OriginConfig {
				ids, names = append(ids, e.ID), with(names, held.Role)
			}
		}
	}
	return ids, names
}

// nomadsWayBack returns the static token that Nomad will use. It is zero if Nomad needs none from setup.
func (p *planner) nomadsWayBack(ctx context.Context) (secret.Token, error) {
	made := p.madeFragment()
	nomad, err := p.readNomad(made)
	if err != nil {
		return secret.Token{}, err
	}
	if at := strings.TrimPrefix(addressOf(nomad), "http://"); at != "" && at == p.settings.Gateway {
		return secret.Token{}, fmt.Errorf("%s points Nomad at the gateway; "+
			"give it Consul's address, then run this again", nomad.last("consul.address", "CONSUL_HTTP_ADDR"))
	}
	static := nomad.nomadsStatic()
	lasts, err := p.lasts(ctx, static)
	needsOne := made != "" && (p.nomad.hasUnit && !p.isImage() || slices.Contains(p.record.HadStatic, nomadUnit))
	switch {
	case lasts:
		return static.Value, nil
	case !needsOne:
		return secret.Token{}, nil
	}
	return secret.Token{}, cmp.Or(err, errors.New("without regkeep, Nomad would have no living Consul token; "+
		"put one in Nomad's configuration as consul.token, then run this again"+p.whyNotBack(nomadUnit)))
}

func (p *planner) planHandOver(ctx context.Context) error {
	static, err := p.nomadsWayBack(ctx)
	if err != nil || p.isImage() || p.status == nil && !p.record.Served {
		return err
	}
	p.handsOver = true
	if t, ok := p.nomadsToken(); ok && !static.IsZero() {
		p.heir = t.Name
		content := file{Text: []byte(static.Reveal() + "\n"), access: p.user.owning(0o600)}
		name := path.Join(handOverDir, t.Name+".token")
		if err := p.putForNow(name, content, serviceUnit); err != nil {
			return err
		}
	}
	if err := p.checkOtherLeases(); err != nil {
		return err
	}
	text := fmt.Appendf(nil, "[Service]\nEnvironment=%s=%s\n", config.HandOverVariable, handOverDir)
	if err := p.putForNow(handOverDropIn, file{Text: text, access: rootsOwn(0o644)}, dueReload,
		serviceUnit); err != nil {
		return err
	}
	p.planReload()
	p.startsHandOver = p.due[serviceUnit]
	if p.startsHandOver || p.status == nil {
		p.planRestartOfRegkeep(UnitState{Active: "active"})
	}
	if p.startsHandOver || p.madeFragment() != "" {
		p.add(await, "entries", serviceUnit, "until none is on a lease", p.awaitHandOver)
	}
	return nil
}

// putForNow plans a file that this same run takes away again, and so enters it in the record at once.
func (p *planner) putForNow(name string, content file, affects ...string) error {
	entry := p.record.Files[name]
	inForce, err := p.put(want{path: name, kind: kindHandOver, file: content, affects: affects})
	if err != nil || !inForce {
		return cmp.Or(err, fmt.Errorf("%s is in the way; remove it", name))
	}
	p.record.Files[name] = made{Kind: kindHandOver, Digests: with(entry.Digests, digest(content.Text)),
		Affects: affects}
	return nil
}

// checkOtherLeases refuses while others than Consul and Nomad depend on a lease.
func (p *planner) checkOtherLeases() error {
	_, inUse := onLeases(cmp.Or(p.status, &control.Status{}))
	for _, t := range p.settings.Tokens() {
		isHandedOn := t.TokenSink != "" || t.GatewayKeyFile != "" && p.isOthersKey(t)
		if t.Leased() && isHandedOn && p.record.Served {
			inUse = with(inUse, t.Name)
		}
	}
	for _, name := range without(inUse, p.heir) {
		if t := p.settings.Token(name); t.Kind == nil || t.Leased() {
			return fmt.Errorf("the %s token is in use, and would end without regkeep; "+
				"give its block a token_file with a token that lasts, in place of its source, "+
				"and run regkeep setup node -apply first", name)
		}
	}
	return nil
}

// isOthersKey reports whether a token's gateway key is meant for another caller than Nomad.
func (p *planner) isOthersKey(t config.Token) bool {
	nomads, _ := p.nomadsToken()
	return t.Name != nomads.Name
}

func (p *planner) awaitHandOver(ctx context.Context) error {
	if err := p.until(ctx, p.checkHandOver); err != nil {
		return fmt.Errorf("%w; see regkeep status, then run this again, or without -remove to go back to leases", err)
	}
	return nil
}

func (p *planner) checkHandOver(ctx context.Context) error {
	status, err := p.Machine.Status(ctx, p.settings)
	if err != nil {
		return err
	}
	hasLease := slices.ContainsFunc(status.Tokens, isLivingLease)
	switch ids, _ := onLeases(status); {
	case len(ids) > 0:
		return explain(status, p.heir, "the entry "+ids[0]+" is still on a lease")
	case (hasLease || p.record.Served) && (!status.Adopting || status.LastPass.IsZero()):
		return explain(status, "", "regkeep cannot see which entries are on its leases")
	}
	return nil
}
