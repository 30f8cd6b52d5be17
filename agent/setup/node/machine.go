package node

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"regkeep/agent/config"
	"regkeep/agent/connect"
	"regkeep/agent/control"
	"regkeep/agent/gateway"
	"regkeep/registry/consul"
	"regkeep/tokens/secret"
)

// Machine is what runs on a node: systemd, regkeep and the Consul agent. Its methods are safe to repeat.
type Machine interface {
	// Unit says of a unit that does not exist that it is inactive.
	Unit(ctx context.Context, name string) (UnitState, error)
	Systemctl(ctx context.Context, args ...string) error
	AddGroup(ctx context.Context, name string) error
	// Version returns what a program's version command prints. It runs as the given user, who may own the program.
	Version(ctx context.Context, program string, uid, gid int) (string, error)

	Status(context.Context, *config.Settings) (*control.Status, error)
	// TokensFile fails unless agent_tokens_file has regkeep's current tokens.
	TokensFile(context.Context, *config.Settings) (control.TokensFile, error)
	// CallGateway makes the first request that Nomad makes.
	CallGateway(ctx context.Context, s *config.Settings, key secret.Token) error
	// AskAbout returns secret.ErrDead for a token that the Consul servers do not know.
	AskAbout(ctx context.Context, s *config.Settings, token secret.Token) (TokenFacts, error)
}

// UnitState is what systemd says of a unit.
type UnitState struct {
	Active string
	// Invocation differs at each start.
	Invocation string
}

// isUp reports whether the unit has started, and runs whether it has or is starting.
func (u UnitState) isUp() bool { return u.Active == "active" || u.Active == "reloading" }
func (u UnitState) runs() bool { return u.isUp() || u.Active == "activating" }

// TokenFacts is what Consul says of a living token.
type TokenFacts struct {
	Accessor   string
	WritesACLs bool
}

// ThisMachine is the Machine on which the process runs.
type ThisMachine struct{}

const answerWithin = 15 * time.Second

func command(ctx context.Context, name string, args ...string) (string, error) {
	out, err := exec.CommandContext(ctx, name, args...).CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%s: %w: %s", name, err, strings.TrimSpace(string(out)))
	}
	return string(out), nil
}

// Unit implements Machine.
func (ThisMachine) Unit(ctx context.Context, name string) (UnitState, error) {
	out, err := command(ctx, "systemctl", "show", "-p", "ActiveState,InvocationID", "--", name)
	if err != nil {
		return UnitState{}, fmt.Errorf("%w; setup node needs systemd, or -root for an image", err)
	}
	properties := parseVariables("", out)
	return UnitState{properties.last("ActiveState").text(), properties.last("InvocationID").text()}, nil
}

// Systemctl implements Machine.
func (ThisMachine) Systemctl(ctx context.Context, args ...string) error {
	_, err := command(ctx, "systemctl", append([]string{"--no-ask-password"}, args...)...)
	return err
}

// AddGroup implements Machine.
func (ThisMachine) AddGroup(ctx context.Context, name string) error {
	_, err := command(ctx, "groupadd", "--force", "--system", "--", name)
	return err
}

// Version implements Machine.
func (ThisMachine) Version(ctx context.Context, program string, uid, gid int) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, answerWithin)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, "version")
	cmd.Env, cmd.Dir, cmd.WaitDelay = []string{}, "/", time.Second
	if os.Geteuid() == 0 {
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}}
	}
	out, err := cmd.Output()
	return string(out), err
}

// Status implements Machine.
func (ThisMachine) Status(ctx context.Context, s *config.Settings) (*control.Status, error) {
	return control.Client{StateDir: s.StateDir}.Status(ctx)
}

// TokensFile implements Machine.
func (ThisMachine) TokensFile(ctx context.Context, s *config.Settings) (control.TokensFile, error) {
	return control.Client{StateDir: s.StateDir}.AwaitTokensFile(ctx, answerWithin)
}

// CallGateway implements Machine.
func (ThisMachine) CallGateway(ctx context.Context, s *config.Settings, key secret.Token) error {
	ctx, cancel := context.WithTimeout(ctx, answerWithin)
	defer cancel()
	network, address := gateway.SplitAddress(s.Gateway)
	transport := &http.Transport{DisableKeepAlives: true}
	transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, address)
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://localhost/v1/agent/self", nil)
	if err != nil {
		return err
	}
	req.Header.Set("X-Consul-Token", key.Reveal())
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("it answers %d to /v1/agent/self, for which Nomad's token needs agent:read", resp.StatusCode)
	}
	return nil
}

// AskAbout implements Machine.
func (ThisMachine) AskAbout(ctx context.Context, s *config.Settings, token secret.Token) (TokenFacts, error) {
	ctx, cancel := context.WithTimeout(ctx, answerWithin)
	defer cancel()
	client, err := connect.Network{}.Consul(s.Consul, true)
	if err != nil {
		return TokenFacts{}, err
	}
	defer client.CloseIdle()
	accessor, err := client.Accessor(ctx, token)
	if err != nil {
		return TokenFacts{}, err
	}
	has, err := client.Has(ctx, token, consul.Right{Resource: "acl", Access: "write"})
	return TokenFacts{Accessor: accessor, WritesACLs: len(has) > 0}, err
}
