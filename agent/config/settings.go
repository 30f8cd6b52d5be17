// Package config loads and checks regkeep's settings. Package connect makes the clients that they describe.
//
// One table lists every setting. Each is a flag, and a key of the file given
// by -config; some have one of the usual CONSUL_*, VAULT_* or NOMAD_* variables
// too. A flag beats the file, and the file beats the environment; only
// exclusions add up. One file serves all commands:
// each checks every key, and applies those it takes. The file may also have a block
// for each named token, with some of the same keys.
//
// Load reads local files and opens no connection, so regkeep can start before
// its servers. Token files and Consul's data directory need not exist yet. Every error is one line that
// names the flag, key or variable at fault and quotes no credential.
package config

import (
	"errors"
	"fmt"
	"time"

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
const (
	Agent   Command = "agent"
	Cleanup Command = "cleanup"
	Doctor  Command = "doctor"
	Client  Command = "client"
	Fleet   Command = "fleet"
)

// Settings is a checked configuration; the table says what each field means.
// It holds no printable secret, and reflect.DeepEqual compares two.
type Settings struct {
	File     string // the -config file, if any
	JSON     bool
	StateDir string

	ConsulAddr, VaultAddr, NomadAddr string // without user and password
	ConsulTLS, VaultTLS, NomadTLS    TLS

	ConsulDataDir, ConsulNamespace, ConsulPartition string
	ConsulSSL                                       bool
	VaultNamespace, VaultAppRoleMount               string
	NomadNodeID, NomadRegion                        string

	TokenFile, VaultCreds                              string
	CleanupTokenFile, CleanupVaultCreds                string
	VaultTokenFile, VaultRoleIDFile, VaultSecretIDFile string
	NomadTokenFile                                     string

	ConsulLoginMethod, ConsulBearerTokenFile               string
	CleanupConsulLoginMethod, CleanupConsulBearerTokenFile string
	VaultAuth, VaultAuthRole, VaultAuthMount, VaultJWTFile string
	VaultSecretIDWrapped, SpendCredential                  bool

	TokenSink, TokenSinkGroup, TokenSinkTemplate string
	OnRotate                                     string
	RotateEvery, Overlap                         time.Duration
	AgentSlots                                   []string
	AgentTokensFile, DefaultSlotWriter           string

	Adopt, AdoptServices, Exclude []string
	ServicesDir                   string

	blocks []Token // Tokens adds those of the flat settings

	Grace                   time.Duration // 0 when not given; a given 0s is 1ns
	MaxDeletes              int
	IncludeLost, DryRun, GC bool
	RealTime                bool

	Gateway, GatewayKeyFile string
	HTTP                    string
	FleetPrefix             string
	FleetTTL                time.Duration
	LogLevel                string
	LogJSON                 bool

	// These have no flag or key, since a command line is public.
	consulToken, vaultToken, nomadToken secret.Token
	consulAuth, vaultAuth, nomadAuth    secret.Token // user:password

	text     secret.Token // of the file as it was read, which may have a password
	warnings []string     // for LogWarnings
}

func defaults() *Settings {
	return &Settings{
		StateDir: "/var/lib/regkeep", ConsulAddr: "127.0.0.1:8500", VaultAppRoleMount: "approle",
		Overlap: time.Minute, MaxDeletes: 100, GC: true, RealTime: true, LogLevel: "info", FleetTTL: 30 * time.Second,
	}
}
