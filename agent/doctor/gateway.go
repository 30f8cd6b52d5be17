package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"time"

	"regkeep/agent/control"
	"regkeep/agent/gateway"
	"regkeep/registry/consul"
	"regkeep/tokens/problem"
	"regkeep/tokens/rolename"
)

func (e *checker) checkGateway(ctx context.Context) {
	s := e.settings
	if s.Gateway == "" && s.GatewayGRPC == "" {
		return
	}
	for _, t := range s.Tokens() {
		if t.GatewayKeyFile != "" {
			e.checkGatewayKeys(t.Name, t.GatewayKeyFile)
		}
	}
	for _, setting := range []string{s.Gateway, s.GatewayGRPC} {
		if setting != "" {
			e.checkGatewayAt(ctx, setting)
		}
	}
}

// checkXDSPort needs what the agent has said of itself.
func (e *checker) checkXDSPort(ctx context.Context) {
	if e.settings.GatewayGRPC == "" || e.self.Node == "" {
		return
	}
	const check = string(problem.GatewayClosed)
	address, err := e.settings.XDSServer(e.self.XDS).Parse()
	if err != nil {
		e.add(Problem, check, "the agent has no xDS port, so the gateway cannot serve Envoy",
			"set ports.grpc in Consul's configuration, or remove gateway_grpc")
		return
	}
	network := "unix"
	if address.Socket == "" {
		network = "tcp"
	}
	conn, err := (&net.Dialer{Timeout: 3 * time.Second}).DialContext(ctx, network, cmp.Or(address.Socket, address.URL.Host))
	if err != nil {
		e.add(Problem, check, "the agent's xDS port gives no answer: "+err.Error(), "check consul_grpc_addr, and ports.grpc in Consul")
		return
	}
	_ = conn.Close()
}

// checkProxies shows each proxy's stream. Without a daemon, none has one.
func (e *checker) checkProxies(running *control.Status) {
	remedy := e.settings.ProxyRemedy()
	if running != nil {
		for _, p := range running.Proxies {
			if p.AtRisk {
				e.add(Warning, "proxy", "the proxy "+p.ID+" has no stream that outlives a rotation", remedy)
			} else if p.Stream != control.NoStream {
				e.add(OK, "proxy", fmt.Sprintf("the proxy %s has a stream through the gateway (%s)", p.ID, p.Stream), "")
			}
		}
		return
	}
	for _, entry := range e.Entries {
		mayHaveIt := entry.Proxy && entry.Role != "" && e.settings.NeedsStream(rolename.Block(entry.Role))
		if mayHaveIt && e.self.XDS != (consul.XDSPorts{}) && e.settings.GatewayGRPC == "" {
			e.add(Warning, "proxy", "a rotation may cut off the proxy "+entry.ID, remedy)
		}
	}
}

func (e *checker) checkGatewayAt(ctx context.Context, setting string) {
	network, address := gateway.SplitAddress(setting)
	if info, err := os.Stat(address); network == "unix" && err == nil && info.Mode().Perm()&0o002 != 0 {
		e.add(Warning, "gateway", "every user can reach Consul through "+address, "set SocketMode=0600 in the socket unit")
	}
	switch outcome, err := probeGateway(ctx, network, address); {
	case errors.Is(err, os.ErrPermission):
		e.add(Unknown, "gateway", "the gateway was not checked, since this user may not open "+address, "run doctor as the socket's owner, which under systemd is root")
	case err != nil:
		e.add(Warning, "gateway", "the gateway does not answer: "+err.Error(), startDaemon+", before anything that uses the gateway")
	case outcome == "":
		e.add(Problem, "gateway", "something other than the gateway answers at "+setting, "stop it, or choose another -gateway; change the key if callers have sent it there")
	case outcome == "busy":
		e.add(Problem, "gateway", "the gateway is full, and turns away callers without the key", "find who holds its connections with `ss -p`; regkeep status names the limit")
	default:
		e.add(OK, "gateway", "the gateway answers at "+setting, "")
	}
}

func (e *checker) checkGatewayKeys(role, path string) {
	keys, err := gateway.ReadKeys(path)
	if err != nil {
		e.addFor(role, Problem, "gateway-key", err.Error(),
			"write the output of `openssl rand -hex 32` to it, readable by regkeep's user, and give that new key to "+
				"the gateway's callers, since their old one no longer works. "+
				"If the file is missing, `regkeep setup node -apply -restart` does both for Nomad")
		return
	}
	if info, err := os.Stat(path); err == nil && info.Mode().Perm()&0o006 != 0 {
		e.addFor(role, Warning, "gateway-key", "every user can read or change "+path+", and so use the "+role+" token", "chmod o-rw "+path)
	}
	if len(keys) > 1 {
		e.addFor(role, Warning, "gateway-key", fmt.Sprintf("%s holds %d keys", path, len(keys)), "remove the old one when every caller has the new one")
	} else {
		e.addFor(role, OK, "gateway-key", path+" holds a key", "")
	}
}

// probeGateway sends no key, since it does not yet know who is listening.
func probeGateway(ctx context.Context, network, address string) (outcome string, err error) {
	ctx, cancel := context.WithTimeout(ctx, 15*time.Second) // a full gateway answers after 10 s
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://localhost/v1/status/leader", nil)
	if err != nil {
		return "", err
	}
	transport := &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, address)
	}}
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	return resp.Header.Get(gateway.OutcomeHeader), nil
}
