package config

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"slices"
	"strings"

	"regkeep/tokens/secret"
)

type level int

const (
	fromDefault level = iota
	fromEnv
	fromFile
	fromFlag
)

// given is what one level says about one setting.
type given struct {
	level  level
	where  string // for messages: the flag, the file, line and key, or the variable
	values []string
	// written is the last value as it was before {node} was replaced, if it was.
	written string
}

// last is the value in force of a setting that takes one.
func (g given) last() string {
	if len(g.values) == 0 {
		return ""
	}
	return strings.TrimSpace(g.values[len(g.values)-1])
}

func (g given) blank() bool { return strings.TrimSpace(strings.Join(g.values, "")) == "" }

// explicit reports whether a flag or the file gives a value. Variables are often set for other tools.
func (g given) explicit() bool { return g.level > fromEnv && !g.blank() }

// origins says, by setting name, where the values in force came from.
type origins map[string]given

func (o origins) where(name string) string {
	if g, ok := o[name]; ok {
		return g.where
	}
	return "-" + name
}

// errorf begins an error with the flag, key or variable that gave a setting.
func (o origins) errorf(name, format string, args ...any) error {
	return fmt.Errorf("%s: %w", o.where(name), fmt.Errorf(format, args...))
}

// Loader remembers a command line, so that the settings can be loaded again.
type Loader struct {
	command Command
	file    flagValue
	flags   map[string]*flagValue
}

// flagValue collects a flag's arguments. Load parses them, so that a bad value
// gets the same message wherever it was given.
type flagValue struct {
	initial string
	isBool  bool
	args    []string
}

func (f *flagValue) Set(arg string) error { f.args = append(f.args, arg); return nil }
func (f *flagValue) String() string       { return f.initial }
func (f *flagValue) IsBoolFlag() bool     { return f.isBool }

// Bind registers -config and the settings that the command takes. The caller
// adds its own flags, parses, and calls Load.
func Bind(fs *flag.FlagSet, c Command) *Loader {
	l := &Loader{command: c, flags: map[string]*flagValue{}}
	if c != Admin {
		fs.Var(&l.file, "config", "read settings from the HCL or JSON `FILE`; flags beat it")
	}
	for _, row := range table(defaults()) {
		if !row.takenBy(c) {
			continue
		}
		_, isBool := row.value.(toggle)
		l.flags[row.name] = &flagValue{initial: row.value.String(), isBool: isBool}
		if row.env == consulVerifyEnv {
			row.usage += " [" + row.env + "=false]"
		} else if row.env != "" {
			row.usage += " [" + row.env + "]"
		}
		fs.Var(l.flags[row.name], row.name, row.usage)
	}
	return l
}

// Load merges the flags, the file and the environment, and checks the result.
// Each call reads the file again and returns new Settings.
func (l *Loader) Load(getenv func(string) string) (*Settings, error) {
	return l.load(reading{getenv: getenv, checksMachine: true})
}

// LoadAnywhere is Load for a machine that may lack the TLS files and the groups that the settings name.
func (l *Loader) LoadAnywhere(getenv func(string) string) (*Settings, error) {
	return l.load(reading{getenv: getenv})
}

func (l *Loader) load(r reading) (*Settings, error) {
	s, from, blocks, err := l.merge(r)
	if err != nil {
		return nil, err
	}
	if err := s.checkStateDir(from); err != nil {
		return nil, err
	}
	if l.command == Client {
		return s, nil
	}
	list, err := s.readTokens(from, blocks, l.command, r.getenv)
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(s.readSecrets(l.command, r.getenv), s.check(from, list, l.command)); err != nil {
		return nil, err
	}
	if r.checksMachine {
		if err := s.checkMachine(from, list, l.command); err != nil {
			return nil, err
		}
	}
	s.warnings = s.findWarnings(from, list)
	s.handOver(r.getenv(HandOverVariable))
	return s, nil
}

// merge gives each setting its value from the highest level.
func (l *Loader) merge(r reading) (s *Settings, from origins, blocks []*block, err error) {
	s = defaults()
	s.File, err = l.fileName()
	if err != nil {
		return nil, nil, nil, err
	}
	file, blocks, err := l.readFiles(r, s)
	if err != nil {
		return nil, nil, nil, err
	}
	if l.command == Fleet || l.command == Audit { // the daemon's tokens cannot read other nodes
		blocks = nil
		delete(file, tokenFile)
	}

	rows, from := table(s), origins{}
	for _, row := range rows {
		if !row.takenBy(l.command) {
			continue
		}
		if args := l.flags[row.name].args; len(args) > 0 {
			from[row.name] = given{level: fromFlag, where: "-" + row.name, values: args}
		} else if g, ok := file[row.name]; ok {
			from[row.name] = g
		} else if row.env != "" && strings.TrimSpace(r.getenv(row.env)) != "" {
			from[row.name] = given{level: fromEnv, where: row.env, values: []string{r.getenv(row.env)}}
		}
	}
	// -exclude adds to the file's list, so that it never removes an exclusion.
	if g := from["exclude"]; g.level == fromFlag {
		g.values = slices.Concat(file["exclude"].values, g.values)
		from["exclude"] = g
	}
	if err := cmp.Or(from.refuseBothForms(blocks), from.resolveExclusivePairs()); err != nil {
		return nil, nil, nil, err
	}
	if err := cmp.Or(l.takeNode(r, s, from, blocks), from.apply(rows, l.command)); err != nil {
		return nil, nil, nil, err
	}
	s.ConfigDir = configDir(from["config-dir"], s.File)
	if from["consul-tls-skip-verify"].level == fromEnv {
		s.Consul.TLS.SkipVerify = !s.Consul.TLS.SkipVerify
	}
	return s, from, blocks, nil
}

// takeNode deals with {node} in what the command uses.
func (l *Loader) takeNode(r reading, s *Settings, from origins, blocks []*block) error {
	if l.command == Client {
		blocks = nil
	}
	uses, err := findNode(from, blocks)
	s.usesNode = len(uses) > 0
	if err != nil || r.keepsNode {
		return err
	}
	return putNode(from, uses, r.hostname)
}

// fileName is empty without -config. It refuses a command line that would leave
// a file unread, and with it that file's exclude and dry_run.
func (l *Loader) fileName() (string, error) {
	name := ""
	for _, arg := range l.file.args {
		arg = strings.TrimSpace(arg)
		switch {
		case arg == "":
			return "", errors.New("-config: it is empty, as from an unset variable; name the file, or leave -config out")
		case name != "" && name != arg:
			return "", fmt.Errorf("-config: both %s and %s are given, and files are not merged; put the settings in one, or use config_dir", name, arg)
		}
		name = arg
	}
	return name, nil
}

// apply gives their values to the rows that a command takes.
func (o origins) apply(rows []setting, c Command) error {
	for _, row := range rows {
		if !row.takenBy(c) {
			continue
		}
		if err := row.apply(o[row.name]); err != nil {
			return err
		}
	}
	return nil
}

func (s setting) apply(g given) error {
	for _, v := range g.values {
		err := s.value.set(v)
		switch _, mayHoldSecret := s.value.(template); {
		case err != nil && mayHoldSecret:
			return fmt.Errorf("%s: %w", g.where, err)
		case err != nil:
			return fmt.Errorf("%s: %.80q is not valid; %w", g.where, v, err)
		}
	}
	return nil
}

// resolveExclusivePairs drops the setting of each pair that was given at the lower level.
func (o origins) resolveExclusivePairs() error {
	for _, pair := range exclusivePairs() {
		a, b := o[pair[0]], o[pair[1]]
		switch {
		case a.blank() || b.blank():
		case a.level < b.level:
			delete(o, pair[0])
		case a.level > b.level || a.level == fromEnv: // as in HashiCorp's tools, a CA file beats a CA path
			delete(o, pair[1])
		default:
			return alternatives(a, b)
		}
	}
	return nil
}

func alternatives(a, b given) error {
	return fmt.Errorf("%s and %s are alternatives; keep one of them", a.where, b.where)
}

// readSecrets takes from the environment only what nothing else supplies. Secrets have no flag
// or key, since a command line is public.
func (s *Settings) readSecrets(c Command, getenv func(string) string) error {
	s.Consul.Auth = secret.New(strings.TrimSpace(getenv("CONSUL_HTTP_AUTH")))
	s.Nomad.Auth = secret.New(strings.TrimSpace(getenv("NOMAD_HTTP_AUTH")))
	readsLeases := s.Leaks.VaultMount != "" && s.Vault.Login.TokenFile == ""
	if c == Admin || readsLeases || s.UsesVault() && s.Vault.needsVariable() {
		if err := readSecret(&s.Vault.Login.Token, "VAULT_TOKEN", getenv); err != nil {
			return err
		}
	}
	if s.Nomad.Addr != "" && s.Nomad.TokenFile == "" {
		return readSecret(&s.Nomad.Token, "NOMAD_TOKEN", getenv)
	}
	return nil
}

func readSecret(field *secret.Token, variable string, getenv func(string) string) (err error) {
	*field, err = secret.Parse(getenv(variable))
	if err != nil && !errors.Is(err, secret.ErrEmpty) {
		return fmt.Errorf("%s: %w", variable, err)
	}
	return nil
}
