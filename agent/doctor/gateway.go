package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"time"

	"regkeep/agent/gateway"
)

func (e *checker) checkGateway(ctx context.Context) {
	if e.settings.Gateway == "" {
		return
	}
	for _, t := range e.settings.Tokens() {
		if t.GatewayKeyFile != "" {
			e.checkGatewayKeys(t.Name, t.GatewayKeyFile)
		}
	}
	network, address := gateway.SplitAddress(e.settings.Gateway)
	if info, err := os.Stat(address); network == "unix" && err == nil && info.Mode().Perm()&0o002 != 0 {
		e.add(Warning, "gateway", "every user can reach Consul through "+address, "set SocketMode=0600 in the socket unit")
	}
	switch outcome, err := probeGateway(ctx, network, address); {
	case errors.Is(err, os.ErrPermission):
		e.add(Unknown, "gateway", "the gateway was not checked, since this user may not open "+address, "run doctor as the socket's owner, which under systemd is root")
	case err != nil:
		e.add(Warning, "gateway", "the gateway does not answer: "+err.Error(), "start regkeep agent before anything that uses the gateway")
	case outcome == "":
		e.add(Problem, "gateway", "something other than the gateway answers at "+e.settings.Gateway, "stop it, or choose another -gateway; change the key if callers have sent it there")
	case outcome == "busy":
		e.add(Problem, "gateway", "the gateway is full, and turns away callers without the key", "find who holds its connections with `ss -p`; regkeep status names the limit")
	default:
		e.add(OK, "gateway", "the gateway answers at "+e.settings.Gateway, "")
	}
}

func (e *checker) checkGatewayKeys(role, path string) {
	keys, err := gateway.ReadKeys(path)
	if err != nil {
		e.addFor(role, Problem, "gateway-key", err.Error(), "write the output of `openssl rand -hex 32` to it, readable by regkeep's user")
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
