package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"path"
	"slices"
	"strconv"
	"strings"

	"regkeep/agent/config"
	"regkeep/registry"
	"regkeep/tokens/secret"
)

const (
	// Nomad loads a directory's files in the order of their names, and a later value that is not empty wins.
	fragmentName = "zz-regkeep.hcl"

	tokenVariable = "CONSUL_HTTP_TOKEN"
)

// fragment puts Nomad behind the gateway. Nomad would derive its gRPC address from the other one, and cannot
// from that of a unix socket.
const fragment = `# Written by regkeep setup node. The token is a key of regkeep's gateway, which Consul does not know.
consul {
  address      = %q
  token        = %q
  ssl          = false
  grpc_address = %q
}
`

// nomadsToken returns the token whose gateway key is Nomad's.
func (p *planner) nomadsToken() (config.Token, bool) {
	for _, name := range []string{"nomad", registry.RegistrationRole} {
		if t := p.settings.Token(name); t.GatewayKeyFile != "" && p.settings.Gateway != "" {
			return t, true
		}
	}
	return config.Token{}, false
}

// madeFragment returns the path of the fragment that setup has written, or "".
func (p *planner) madeFragment() string {
	for name, entry := range p.record.Files {
		if entry.Kind == kindNomad {
			return name
		}
	}
	return ""
}

// fragmentPath is in the last directory that Nomad loads. It is "" if there is none.
func (p *planner) fragmentPath() (string, error) {
	for _, source := range slices.Backward(p.nomad.sources) {
		if dir, err := p.tree.readDir(source); dir != nil || err != nil {
			return path.Join(source, fragmentName), err
		}
	}
	return "", nil
}

// readNomad returns Nomad's configuration without one file, and without the blocks for other Consul clusters.
func (p *planner) readNomad(but string) (configuration, error) {
	all, err := p.readConfiguration(p.nomad, but)
	return slices.DeleteFunc(all, func(s setting) bool {
		isConsuls := strings.HasPrefix(s.Path, "consul.")
		return s.text() == "" || isConsuls && s.Owner != "" && s.Owner != "default"
	}), err
}

func (c configuration) nomadsStatic() setting { return c.last("consul.token", tokenVariable) }

func (p *planner) planNomad(ctx context.Context) error {
	t, hasKey := p.nomadsToken()
	made := p.madeFragment()
	switch {
	case made != "" && !hasKey:
		return errors.New("these settings have no gateway key for Nomad, which is behind the gateway; " +
			"change them back, or take the way back first, with -remove")
	case !hasKey || p.settings.DryRun || !p.nomad.hasUnit && !p.isImage():
		return nil
	}
	name, err := p.fragmentPath()
	if err != nil {
		return err
	}
	if name == "" {
		if p.nomad.hasUnit {
			p.leave(kindNomad, nomadUnit, "it has Nomad load no directory; add -config with one, such as /etc/nomad.d")
		}
		return nil
	}
	name = cmp.Or(made, name)
	keys, keysErr := p.readGatewayKeys(t)
	nomad, nomadErr := p.readNomad(name)
	consul, consulErr := p.readConsul()
	if err := cmp.Or(keysErr, nomadErr, consulErr); err != nil {
		return err
	}
	if why := p.nomadMustStay(ctx, name, nomad, consul); why != "" {
		p.leave(kindNomad, name, why)
		return nil
	}
	forProxies := p.proxiesAddress(nomad, consul)
	if err := p.checkCutOff(made, keys, forProxies, grpcAddress(nomad, consul)); err != nil {
		return err
	}
	user, err := p.findUser(p.nomad.user)
	if err != nil {
		return err
	}
	had, err := p.read(name)
	if err != nil {
		return err
	}
	text := fmt.Appendf(nil, fragment, p.settings.Gateway, keys[len(keys)-1].Reveal(), forProxies)
	inForce, err := p.put(want{
		path: name, kind: kindNomad, file: file{Text: text, access: user.owning(0o600)}, affects: []string{nomadUnit},
	})
	if !inForce {
		return err
	}
	p.fragment = name
	hadAddress := had != nil && strings.Contains(string(had.Text), strconv.Quote(forProxies))
	if forProxies == p.settings.GatewayGRPC && !hadAddress {
		p.note("Setup sets Nomad's grpc_address to %s, so that proxies reach Consul through regkeep. Restart each "+
			"proxy that is already running once, after Nomad has restarted: until then it keeps its old address "+
			"and token.", forProxies)
	}
	if nomad.nomadsStatic().IsToken {
		p.record.HadStatic = with(p.record.HadStatic, nomadUnit)
	}
	return nil
}

// nomadMustStay says why Nomad would be worse off behind the gateway, or is "".
func (p *planner) nomadMustStay(ctx context.Context, name string, nomad, consul configuration) string {
	if len(p.nomad.flag("consul-address", "consul-token", "consul-ssl")) > 0 {
		return "a -consul flag in " + nomadUnit + " would override it; move that to Nomad's configuration"
	}
	if p.nomad.position(name) == "" {
		return nomadUnit + " does not have Nomad load it; add -config " + path.Dir(name)
	}
	for _, s := range nomad {
		isLater := !s.isVariable && p.nomad.position(s.file) > p.nomad.position(name)
		turnsOnTLS := (s.Path == "CONSUL_HTTP_SSL" || isLater && s.Path == "consul.ssl") && s.text() != "false"
		if turnsOnTLS || s.Path == "CONSUL_HTTP_TOKEN_FILE" || isLater && s.Path == "consul.address" {
			return s.String() + " would override it; move that to a file that Nomad loads before this one"
		}
	}
	// With TLS off, Nomad tells Envoy so too, and looks for a plain gRPC port when it places a proxy.
	usesTLS := nomad.last("consul.ssl").text() == "true" || strings.HasPrefix(addressOf(nomad), "https://")
	if usesTLS && hasXDSPort(consul) {
		return "Nomad's proxies reach Consul's gRPC port by TLS, and would not with the gateway's plain address"
	}
	static := nomad.nomadsStatic()
	usesIdentities := slices.ContainsFunc(nomad, func(s setting) bool {
		return strings.HasPrefix(s.Path, "consul.service_identity")
	})
	if nomad.last("server.enabled").text() != "true" || !static.IsToken || usesIdentities || p.madeFragment() != "" {
		return ""
	}
	const advice = "; give the workloads identities, or if it makes none, take the token out yourself"
	switch facts, err := p.askAbout(ctx, static.Value); {
	case errors.Is(err, secret.ErrDead):
	case err != nil:
		return "it is unknown whether this Nomad server makes Consul tokens, which the gateway does not allow: " +
			err.Error() + advice
	case facts.WritesACLs:
		return "this Nomad server can make Consul tokens, which the gateway does not allow" + advice
	}
	return ""
}

func (p *planner) askAbout(ctx context.Context, token secret.Token) (TokenFacts, error) {
	if p.isImage() {
		return TokenFacts{}, errors.New("no server is asked for an image")
	}
	if t, ok := p.nomadsToken(); ok {
		// A Nomad that was put behind the gateway by hand has the key for its token, and Consul must not see that.
		if keys, _ := p.readGatewayKeys(t); slices.Contains(keys, token) {
			return TokenFacts{}, secret.ErrDead
		}
	}
	return p.Machine.AskAbout(ctx, p.settings, token)
}

// checkCutOff refuses to take the address or the key from a Nomad that is not restarted.
// forProxies are the addresses that will serve its proxies.
func (p *planner) checkCutOff(made string, keys []secret.Token, forProxies ...string) error {
	if made == "" || !p.nomad.state.runs() || p.Restart {
		return nil
	}
	have, err := p.readKeys(made)
	isServed := have.last("consul.address").text() == p.settings.Gateway &&
		slices.Contains(keys, have.last("consul.token").Value) && slices.Contains(forProxies, have.last("consul.grpc_address").text())
	if err != nil || len(have) == 0 || isServed {
		return err
	}
	return errors.New("the gateway's address or key changes, which cuts Nomad off until it restarts; give -restart")
}

func addressOf(nomad configuration) string {
	return nomad.last("consul.address", "CONSUL_HTTP_ADDR").text()
}

func portOf(consul configuration, name string) int {
	port, _ := strconv.Atoi(consul.last("ports." + name).text()) // one that is not set is closed
	return port
}

// grpcAddress returns the one that Nomad has used so far.
func grpcAddress(nomad, consul configuration) string {
	address := strings.NewReplacer("http://", "", "https://", "", "unix:", "").Replace(addressOf(nomad))
	host, _, _ := net.SplitHostPort(address) // a socket has none
	port := cmp.Or(max(portOf(consul, "grpc"), 0), 8502)
	derived := net.JoinHostPort(cmp.Or(host, "127.0.0.1"), strconv.Itoa(port))
	return cmp.Or(nomad.last("consul.grpc_address").text(), derived)
}
