// Package config loads and checks regkeep's settings. Package connect makes the clients that they describe.
//
// One table lists every setting. Each is a flag, and a key of the file given
// by -config; some have one of the usual CONSUL_*, VAULT_* or NOMAD_* variables
// too. A flag beats the file, and the file beats the environment; only
// exclusions add up. One file serves all commands:
// each checks every key, and applies those it takes. The file may also have a block
// for each named token. The flat settings of the registration and the cleanup token are short
// for two such blocks, and Settings has them only as those. The files of config_dir add
// the blocks of teams, within the limits of teams.go. {node} in a value is the node's name.
//
// Load reads local files and opens no connection, so regkeep can start before
// its servers. Token files and Consul's data directory need not exist yet. Every error is one line that
// names the flag, key or variable at fault and quotes no credential.
package config

import (
	"errors"
	"fmt"
	"time"

	"regkeep/reconcile/scope"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/tokens"
	"regkeep/tokens/secret"
)

// ErrSetup marks an error that only a change of the settings will mend.
var ErrSetup = errors.New("bad set-up")

type setupError struct{ error }

func (e setupError) Unwrap() []error { return []error{e.error, ErrSetup} }

// BadSetup makes an error that is ErrSetup, and has only the given text.
func BadSetup(format string, args ...any) error { return setupError{fmt.Errorf(format, args...)} }

// Command selects the settings that a subcommand takes.
type Command string

// The commands. Client stands for status, log, rotate, wait and evict, and Cleanup for undo too.
// Admin is only an administrator's way to Consul and Vault, and reads no file.
const (
	Agent   Command = "agent"
	Cleanup Command = "cleanup"
	Doctor  Command = "doctor"
	Client  Command = "client"
	Fleet   Command = "fleet"
	Audit   Command = "audit"
	Admin   Command = "admin"
)

// Settings is a checked configuration; the table says what each field means.
// It holds no printable secret, and reflect.DeepEqual compares two.
type Settings struct {
	File      string // the -config file, if any
	ConfigDir string
	JSON      bool
	StateDir  string

	// A reload compares these, and keeps each client that has the same as before.
	Consul Consul
	Vault  Vault
	Nomad  Nomad

	tokens                             []Token
	Schedule                           // of a token that has none of its own
	AgentTokensFile, DefaultSlotWriter string
	SpendCredential                    bool

	ConsulDataDir        string
	Rules                scope.Rules // its Grace is 0 when not given; a given 0s is 1ns
	DryRun, GC, RealTime bool
	Leaks                Leaks

	Gateway, HTTP               string
	GatewayGRPC, ConsulGRPCAddr string
	FleetPrefix                 string
	FleetTTL                    time.Duration
	LogLevel                    string
	LogJSON                     bool

	files    fileSet
	usesNode bool
	warnings []string // for LogWarnings
}

// Leaks says how leaked tokens are judged.
type Leaks struct {
	MinAge      time.Duration
	VaultMount  string // without slashes at its ends; empty if Vault is not consulted
	AuthMethods []string
}

// Consul is what a client of the local Consul agent is made from.
type Consul struct {
	Server
	Namespace, Partition string
	// NodeName is what the agent must be called. It is empty if the settings have neither node_name nor {node}.
	NodeName string
}

// Vault is what a login to Vault is made from.
type Vault struct {
	Server
	Namespace string
	Login     tokens.VaultLogin // as given; Method completes its Auth
}

// Nomad is what a client of Nomad is made from. Its Addr is empty if Nomad is not consulted.
type Nomad struct {
	Server
	Region, NodeID string
	TokenFile      string
	Token          secret.Token
}

func defaults() *Settings {
	s := &Settings{
		StateDir: "/var/lib/regkeep", GC: true, RealTime: true, LogLevel: "info", FleetTTL: 30 * time.Second,
		Schedule: Schedule{Overlap: time.Minute}, Rules: scope.Rules{MaxDeletes: 100}, Leaks: Leaks{MinAge: time.Hour},
	}
	s.Consul.Server = Server{Name: "consul", Title: "Consul", Addr: "127.0.0.1:8500", example: "http://127.0.0.1:8500"}
	s.Vault.Server = Server{Name: "vault", Title: "Vault", example: "https://vault.example.com:8200", needsScheme: true}
	s.Nomad.Server = Server{Name: "nomad", Title: "Nomad", example: "http://127.0.0.1:4646"}
	s.Vault.Login.AppRoleMount = tokens.AuthAppRole
	return s
}

func (s *Settings) servers() []*Server {
	return []*Server{&s.Consul.Server, &s.Vault.Server, &s.Nomad.Server}
}

// DataDir is the Consul agent's data directory. Its Path is empty if none is set.
func (s *Settings) DataDir() datadir.Dir {
	return datadir.Dir{Path: s.ConsulDataDir, Namespace: s.Consul.Namespace, NoRealTime: !s.RealTime}
}

// EndpointUses lists what the settings need of Consul's API, beyond what every node does.
func (s *Settings) EndpointUses() (uses []consul.Use) {
	if s.uses(tokens.ByConsul) {
		uses = append(uses, consul.ForLogins)
	}
	if len(s.SlotNames()) > 0 {
		uses = append(uses, consul.ForSlots)
	}
	if s.SlotNames()[consul.SlotDefault] != "" {
		uses = append(uses, consul.ForDefaultSlot)
	}
	if s.FleetPrefix != "" {
		uses = append(uses, consul.ForFleet)
	}
	return uses
}
