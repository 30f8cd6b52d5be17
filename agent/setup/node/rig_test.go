package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/agent/config"
	"regkeep/agent/control"
	"regkeep/agent/internal/slots"
	"regkeep/agent/setup"
	"regkeep/reconcile/report"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

const (
	settingsFile = "/etc/regkeep/regkeep.hcl"
	tokensFile   = "/etc/consul.d/tokens.json"
	consulFile   = "/etc/consul.d/consul.hcl"
	nomadFile    = "/etc/nomad.d/nomad.hcl"
	nomadsPart   = "/etc/nomad.d/" + fragmentName
	keyFile      = "/etc/regkeep/gateway-key"

	agentStatic, nomadStatic = "SECRET-of-the-agent", "SECRET-of-nomad"

	fleetSettings = `
vault_addr           = "https://vault.invalid:8200"
vault_role_id_file   = "/etc/regkeep/role-id"
vault_secret_id_file = "/etc/regkeep/secret-id"
agent_tokens_file    = "/etc/consul.d/tokens.json"
gateway              = "unix:///run/regkeep-gateway.sock"
token "agent" {
  vault_creds = "consul/creds/agent-{node}"
  agent_slots = ["agent"]
}
token "registration" {
  vault_creds      = "consul/creds/registration"
  gateway_key_file = "/etc/regkeep/gateway-key"
}
`
	teamBlock = `
token "payments" {
  vault_creds      = "consul/creds/payments"
  token_sink       = "/srv/tokens/payments"
  token_sink_group = "payments"
}
`
)

// rig is a node below a directory, with a stand-in for all that runs on it. Consul and Nomad have static tokens.
type rig struct {
	t          *testing.T
	root, from string
	isImage    bool

	// consulVersion is what consul version prints.
	consulVersion string

	units map[string]UnitState
	// calls has the arguments of each systemctl.
	calls []string
	// vaultIsSealed keeps regkeep from getting tokens, and hasLeases is set once it has had them.
	vaultIsSealed, hasLeases bool
	// unconfirmed keeps Consul from confirming them, and gatewayFails has the gateway refuse the key.
	unconfirmed, gatewayFails bool
	deleted, writesACLs       []string
	// jobsToken is the token on which the agent keeps Nomad's service. With jobIsStuck, regkeep never moves it.
	jobsToken  string
	jobIsStuck bool
	// loaded has the drop-ins as they were at the last daemon-reload.
	loaded map[string]string
	// running has the configuration with which Consul and Nomad were last started.
	running map[string]string
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	return newRigIn(t)
}

func newRigIn(t *testing.T) *rig {
	r := &rig{t: t, root: inMemory(t), from: inMemory(t), units: map[string]UnitState{}, running: map[string]string{}}
	if err := errors.Join(os.Chmod(r.root, 0o755), os.Chmod(r.from, 0o700)); err != nil {
		t.Fatal(err)
	}
	uid, gid := consulsIDs()
	r.write("/etc/passwd", fmt.Sprintf("consul:x:%d:%d::/:/bin/false\n", uid, gid))
	r.write("/etc/group", "root:x:0:\ntaken:x:999:\n")
	r.write("/usr/lib/systemd/system/consul.service",
		"[Service]\nUser=consul\nExecStart=/usr/bin/consul agent \\\n -config-dir=/etc/consul.d/\n")
	r.write("/usr/lib/systemd/system/nomad.service",
		"[Service]\nEnvironmentFile=-/etc/nomad.d/nomad.env\nExecStart=/usr/bin/nomad agent -config /etc/nomad.d\n")
	r.write("/usr/lib/systemd/system/regkeep.service", string(printed(
		"systemd", "-bin", "/usr/bin/regkeep", "-user", "consul", "-config", settingsFile, "-state-dir",
		"/var/lib/regkeep")))
	r.write("/var/lib/dpkg/status", "")
	r.write(settingsFile, string(printed("config", "-token-file", "/etc/regkeep/consul-token")))
	r.write(consulFile, "# The agent.\nacl {\n  enabled = true\n  tokens {\n    agent = \""+agentStatic+"\"\n  }\n}\n")
	r.write(nomadFile, "consul {\n  address = \"10.0.0.1:8500\"\n  token = \""+nomadStatic+"\"\n}\n")
	r.must(os.Chown(r.path("/etc/consul.d"), uid, gid))
	r.give(fromSettings, fleetSettings)
	r.give(fromNodeName, "client-1\n")
	r.give("role-id", "SECRET-role\n")
	r.give("secret-id", "SECRET-id\n")
	r.started(consulUnit)
	r.started(nomadUnit)
	r.jobsToken = nomadStatic
	return r
}

// inMemory is t.TempDir, but where syncing a file costs nothing, if there is such a place.
func inMemory(t *testing.T) string {
	dir, err := os.MkdirTemp("/dev/shm", "regkeep-test-")
	if err != nil {
		return t.TempDir()
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// consulsIDs are another user's only if the test can give files away.
func consulsIDs() (uid, gid int) {
	if os.Geteuid() == 0 {
		return 4242, 4243
	}
	return os.Geteuid(), os.Getegid()
}

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) path(name string) string { return filepath.Join(r.root, name) }

func (r *rig) writeAt(name, text string) {
	r.t.Helper()
	r.must(errors.Join(os.MkdirAll(filepath.Dir(name), 0o755), os.WriteFile(name, []byte(text), 0o644)))
}

func (r *rig) write(name, text string) { r.writeAt(r.path(name), text) }
func (r *rig) give(name, text string)  { r.writeAt(filepath.Join(r.from, name), text) }

// read returns "" for a file that is missing.
func (r *rig) read(name string) string {
	text, _ := os.ReadFile(r.path(name))
	return string(text)
}

// snapshot describes every file but the record, with the random key in a fixed form.
func (r *rig) snapshot() map[string]string {
	all, key := map[string]string{}, cmp.Or(strings.TrimSpace(r.read(keyFile)), "no key")
	r.must(filepath.WalkDir(r.root, func(name string, entry fs.DirEntry, err error) error {
		info, infoErr := os.Lstat(name)
		if err != nil || infoErr != nil {
			return cmp.Or(err, infoErr)
		}
		name = strings.TrimPrefix(name, r.root)
		target, _ := os.Readlink(r.path(name))
		all[name] = fmt.Sprint(accessOf(info), target)
		if entry.Type().IsRegular() && name != recordFile {
			all[name] += strings.ReplaceAll(r.read(name), key, "KEY")
		}
		return nil
	}))
	return all
}

// try runs with the switches whose names are given, and fails the test if a secret shows.
func (r *rig) try(ctx context.Context, switches string) (setup.Plan, error) {
	r.t.Helper()
	has := func(name string) bool { return slices.Contains(strings.Fields(switches), name) }
	o := Options{
		Root: r.root, Config: settingsFile, Bin: "/usr/bin/regkeep", Documents: standInDocuments{},
		Apply: has("apply"), Remove: has("remove"), Force: has("force"), Restart: has("restart"),
	}
	if has("from") {
		o.From = r.from
	}
	if !r.isImage {
		o.Machine, o.HostName = r, "client-1"
	}
	plan, err := Run(ctx, o)
	shown := fmt.Sprint(plan, err)
	if key := strings.TrimSpace(r.read(keyFile)); strings.Contains(shown, "SECRET") || key != "" &&
		strings.Contains(shown, key) {
		r.t.Errorf("a secret is shown: %s", shown)
	}
	return plan, err
}

func (r *rig) run(switches string) setup.Plan {
	r.t.Helper()
	plan, err := r.try(r.t.Context(), switches)
	if err != nil {
		r.t.Fatalf("%s: %v", switches, err)
	}
	return plan
}

const everything = "from apply force restart"

// wantRefused checks that a run fails with a message, and has changed nothing.
func (r *rig) wantRefused(switches, message string) {
	r.t.Helper()
	before, calls := r.snapshot(), len(r.calls)
	if _, err := r.try(r.t.Context(), switches); err == nil || !strings.Contains(err.Error(), message) {
		r.t.Errorf("%s: got %v, want %q", switches, err, message)
	}
	r.wantFiles(before)
	if len(r.calls) > calls {
		r.t.Errorf("systemctl got %q", r.calls[calls:])
	}
}

// printed stands in for a template. It is a unit, and also valid as settings.
func printed(args ...string) []byte {
	if args[0] == "config" {
		return []byte(`token_file = "/etc/regkeep/consul-token"`)
	}
	return fmt.Appendf(nil, "# %s\n[Service]\nX-Printed=yes\n", args)
}

type standInDocuments struct{}

func (standInDocuments) Print(args ...string) ([]byte, error) { return printed(args...), nil }

func (standInDocuments) PrintSinks(s *config.Settings) ([]byte, error) {
	args := []string{s.AgentTokensFile}
	for _, t := range s.Tokens() {
		args = append(args, t.TokenSink+t.TokenSinkGroup)
	}
	return printed(args...), nil
}

func (r *rig) started(unit string) {
	r.units[unit] = UnitState{"active", fmt.Sprint("start-", len(r.calls))}
	dir := map[string]string{consulUnit: "/etc/consul.d", nomadUnit: "/etc/nomad.d"}[unit]
	entries, _ := os.ReadDir(r.path(dir))
	r.running[unit] = ""
	for _, entry := range entries {
		r.running[unit] += r.read(filepath.Join(dir, entry.Name()))
	}
	if unit == serviceUnit {
		r.running[unit] = r.loaded[handOverDropIn]
		r.work()
	}
}

func (r *rig) dropIns() map[string]string {
	all := map[string]string{}
	for _, name := range []string{handOverDropIn, sinksDropIn, consulDropIn} {
		if text := r.read(name); text != "" {
			all[name] = text
		}
	}
	return all
}

func (r *rig) handsOver() bool { return r.running[serviceUnit] != "" }

// work is what the daemon does by itself.
func (r *rig) work() {
	if !r.units[serviceUnit].isUp() || r.vaultIsSealed {
		return
	}
	r.hasLeases = true
	heir := strings.TrimSpace(r.read(handOverDir + "/registration.token"))
	if !r.handsOver() {
		r.write(tokensFile, `{"acl":{"tokens":{"agent":"lease-agent"}}}`)
	}
	switch {
	case r.jobIsStuck:
	case !r.handsOver():
		r.jobsToken = "lease-registration"
	case heir != "":
		r.jobsToken = heir
	}
}

// wantInService fails the test unless Consul and Nomad have a token that goes on working, both as they
// run and as they would start.
func (r *rig) wantInService() {
	r.t.Helper()
	// systemd starts a regkeep that is enabled, at the latest when the next run does.
	link, _ := os.Readlink(r.path(wantsLink(serviceUnit)))
	isKept := r.hasLeases && link != ""
	now := map[string]string{
		"the running Consul": r.running[consulUnit], "the next Consul": r.read(consulFile) + r.read(tokensFile),
		"the running Nomad": r.running[nomadUnit], "the next Nomad": r.read(nomadFile) + r.read(nomadsPart),
		"the job": r.jobsToken,
	}
	for who, text := range now {
		onRegkeep := strings.Contains(text, "lease-") || strings.Contains(text, "regkeep-gateway")
		if onRegkeep && !isKept || !onRegkeep && !strings.Contains(text, "SECRET") {
			r.t.Errorf("%s has no token that lasts, after %q", who, r.calls)
		}
	}
}

func (r *rig) Unit(_ context.Context, name string) (UnitState, error) { return r.units[name], nil }

func (r *rig) Systemctl(_ context.Context, args ...string) error {
	r.calls = append(r.calls, strings.Join(args, " "))
	switch unit := args[len(args)-1]; {
	case args[0] == "daemon-reload":
		r.loaded = r.dropIns()
	case args[0] == "stop":
		delete(r.units, unit)
		delete(r.running, unit)
	case unit == socketUnit && r.units[serviceUnit].isUp():
		return errors.New("the socket's service is already active")
	default:
		r.started(unit)
	}
	return nil
}

func (r *rig) AddGroup(_ context.Context, name string) error {
	r.write(groupFile, r.read(groupFile)+name+":x:998:\n")
	return nil
}

func (r *rig) Version(_ context.Context, program string, _, _ int) (string, error) {
	if program != "/usr/bin/consul" || r.consulVersion == "" {
		return "", errors.New("no such program")
	}
	return r.consulVersion, nil
}

func (r *rig) Status(_ context.Context, s *config.Settings) (*control.Status, error) {
	if !r.units[serviceUnit].isUp() {
		return nil, control.ErrNotRunning
	}
	if r.vaultIsSealed {
		return &control.Status{Problems: []problem.Problem{problem.New(problem.Vault, "Vault is sealed")}}, nil
	}
	r.work()
	status := &control.Status{Ready: true, Adopting: true, LastPass: time.Now()}
	for _, t := range s.Tokens() {
		status.Tokens = append(status.Tokens, control.TokenStatus{
			Role: t.Name, State: "current", Fingerprint: secret.New("lease-" + t.Name).Fingerprint(),
			Expires: time.Now(),
		})
		for _, slot := range t.AgentSlots {
			status.Slots = append(status.Slots, slots.Held{Slot: slot, Role: t.Name})
		}
	}
	job := report.EntryStatus{Token: secret.New(r.jobsToken).Fingerprint()}
	job.ID = "job"
	status.Entries = append(status.Entries, job)
	return status, nil
}

func (r *rig) TokensFile(context.Context, *config.Settings) (control.TokensFile, error) {
	basis := map[bool]string{false: control.BasisConsul, true: control.BasisLease}[r.unconfirmed]
	return control.TokensFile{Tokens: []control.FileToken{{Name: "agent", Basis: basis}}}, nil
}

func (r *rig) CallGateway(_ context.Context, _ *config.Settings, key secret.Token) error {
	if r.gatewayFails || !r.units[socketUnit].isUp() || !strings.Contains(r.read(keyFile), key.Reveal()) {
		return errors.New("it answers 403")
	}
	return nil
}

func (r *rig) AskAbout(_ context.Context, _ *config.Settings, token secret.Token) (TokenFacts, error) {
	switch {
	case !r.units[consulUnit].isUp():
		return TokenFacts{}, errors.New("connection refused")
	case strings.Contains(r.read(keyFile), token.Reveal()):
		r.t.Error("the gateway's key was sent to Consul")
	case slices.Contains(r.deleted, token.Reveal()):
		return TokenFacts{}, secret.ErrDead
	}
	return TokenFacts{"accessor-" + string(token.Fingerprint()), slices.Contains(r.writesACLs, token.Reveal())}, nil
}
