package config

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/hashicorp/go-hclog"

	"regkeep/tokens"
)

// check returns the first thing that is wrong, and brings addresses into the
// form that Settings promises.
func (s *Settings) check(from origins, list []*block, command Command) error {
	if err := cmp.Or(s.checkServers(from, command), s.checkVault(from), s.checkListeners(from), s.checkLeaks(from)); err != nil {
		return err
	}
	for _, t := range list {
		if err := cmp.Or(s.checkIssuer(t), s.checkAdoption(t, command)); err != nil {
			return err
		}
	}
	if err := s.checkPaths(from, list); err != nil {
		return err
	}
	if !slices.Contains([]string{"trace", "debug", "info", "warn", "error"}, strings.ToLower(s.LogLevel)) {
		return from.errorf("log-level", "%q is not a level; give trace, debug, info, warn or error", s.LogLevel)
	}
	return nil
}

func (s *Settings) checkServers(from origins, command Command) error {
	// As in Consul's own tools, asking for TLS upgrades an http:// address, but
	// here only one that was not given at a higher level.
	if rest, ok := strings.CutPrefix(s.Consul.Addr, "http://"); ok && s.Consul.SSL && from["consul-ssl"].level >= from["consul-addr"].level {
		s.Consul.Addr = "https://" + rest
	}
	for _, srv := range s.servers() {
		name := srv.Name + "-addr"
		if srv.Name != "consul" && srv.Addr == "" {
			continue
		}
		if srv.Name == "vault" && !s.UsesVault() && from[name].level == fromEnv && command != Admin && s.Leaks.VaultMount == "" {
			srv.Addr = "" // meant for some other tool
			continue
		}
		if srv.namesTLSFiles(from) && !srv.SSL && !srv.needsScheme && !strings.Contains(srv.Addr, "://") {
			srv.Addr = "https://" + srv.Addr
		}
		a, err := srv.Parse()
		if err != nil {
			return from.errorf(name, "%w", err)
		}
		srv.Addr, srv.Auth = withoutAuth(srv.Addr), a.Auth
		err = checkPair(from, srv.Name+"-cert-file", srv.TLS.CertFile, srv.Name+"-key-file", srv.TLS.KeyFile)
		if err != nil && srv.usesTLSFiles(from) {
			return err
		}
	}
	return nil
}

// caSetting names the setting that the server's roots come from.
func (srv Server) caSetting() string {
	if srv.TLS.CAFile == "" {
		return srv.Name + "-ca-path"
	}
	return srv.Name + "-ca-file"
}

func (srv Server) namesTLSFiles(from origins) bool {
	return slices.ContainsFunc([]string{"-ca-file", "-ca-path", "-cert-file", "-key-file"}, func(suffix string) bool {
		return from[srv.Name+suffix].explicit()
	})
}

func (srv Server) usesTLSFiles(from origins) bool {
	a, err := srv.Parse()
	return err == nil && (srv.namesTLSFiles(from) || a.URL.Scheme == "https")
}

func checkPair(from origins, a, aValue, b, bValue string) error {
	if (aValue == "") == (bValue == "") {
		return nil
	}
	if aValue == "" {
		a, b = b, a
	}
	return from.errorf(a, "it needs -%s too; give both or neither", b)
}

func (s *Settings) checkStateDir(from origins) error {
	if s.StateDir == "" {
		return from.errorf("state-dir", "it is empty; name a directory")
	}
	if err := notAFile(s.StateDir); err != nil {
		return from.errorf("state-dir", "%w", err)
	}
	return nil
}

// notAFile accepts a directory, or a path at which one may yet appear.
func notAFile(path string) error {
	if info, err := os.Stat(path); err == nil && !info.IsDir() || errors.Is(err, syscall.ENOTDIR) {
		return fmt.Errorf("%s is not a directory; name a directory", path)
	}
	return nil
}

func (s *Settings) checkLeaks(from origins) error {
	switch mount := s.Leaks.VaultMount; {
	case mount == "":
	case !tokens.IsVaultPath(mount):
		return from.errorf("vault-mount", "%q is not a path in Vault; give one such as consul", withoutAuth(mount))
	case s.Vault.Addr == "":
		return from.errorf("vault-mount", "it needs Vault's address; set VAULT_ADDR or -vault-addr")
	case s.Vault.Login.TokenFile == "" && s.Vault.Login.Token.IsZero():
		return from.errorf("vault-mount", "it needs a token that may look up leases; set VAULT_TOKEN or -vault-token-file")
	}
	s.Leaks.VaultMount = strings.Trim(s.Leaks.VaultMount, "/")
	return nil
}

func (s *Settings) checkListeners(from origins) error {
	if s.HTTP != "" {
		if _, _, err := SplitListenAddress(s.HTTP); err != nil {
			return from.errorf("http", "%w; give one such as 127.0.0.1:9180", err)
		}
	}
	if s.Gateway != "" && s.Gateway == s.GatewayGRPC {
		return from.errorf("gateway-grpc", "it is also the address in %s; give each gateway its own", from.where("gateway"))
	}
	return cmp.Or(s.checkGateway(from, "gateway", s.Gateway), s.checkGateway(from, "gateway-grpc", s.GatewayGRPC),
		s.checkGRPCGateway(from), s.checkGRPCAddr(from))
}

func (s *Settings) checkGateway(from origins, name, addr string) error {
	if addr == "" {
		return nil
	}
	if err := CheckGatewayAddress(addr); err != nil {
		return from.errorf(name, "%w", err)
	}
	if !s.ExtendsWorkloads() && !slices.ContainsFunc(s.Tokens(), func(t Token) bool { return t.GatewayKeyFile != "" }) {
		return from.errorf(name, "it needs -gateway-key-file too; put a long random key in a file and name it")
	}
	if a, err := s.Consul.Parse(); err == nil && (addr == a.URL.Host || addr == "unix://"+a.Socket) {
		return from.errorf(name, "it is also the address in %s; point regkeep at the Consul agent itself, and only others at the gateway", from.where("consul-addr"))
	}
	return nil
}

// checkMachine checks that this machine has the files and groups that the settings name.
func (s *Settings) checkMachine(from origins, list []*block, command Command) error {
	for _, srv := range s.servers() {
		if err := srv.checkTLSFiles(from); err != nil {
			return err
		}
	}
	for _, t := range list {
		if _, err := tokens.SinkAccess(t.TokenSinkGroup); err != nil && t.TokenSink != "" {
			return t.from.errorf("token-sink-group", "%w", err)
		}
	}
	if err := s.checkDataDir(command); err != nil {
		return from.errorf("consul-data-dir", "%w", err)
	}
	return nil
}

func (srv Server) checkTLSFiles(from origins) error {
	if !srv.usesTLSFiles(from) {
		return nil
	}
	if _, err := srv.TLS.LoadRoots(); err != nil {
		return from.errorf(srv.caSetting(), "%w", err)
	}
	if _, err := srv.TLS.LoadPair(); err != nil {
		return fmt.Errorf("%s and %s: %w", from.where(srv.Name+"-cert-file"), from.where(srv.Name+"-key-file"), err)
	}
	return nil
}

func (s *Settings) checkDataDir(command Command) error {
	// On a new node the daemon starts before Consul has made the directory.
	if err := notAFile(s.ConsulDataDir); err != nil || s.ConsulDataDir == "" || command == Agent {
		return err
	}
	_, err := os.Stat(s.ConsulDataDir)
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w; give the data_dir of the Consul agent's configuration", err)
	} else if err != nil {
		return fmt.Errorf("%w; run regkeep as the Consul agent's user", err)
	}
	return nil
}

// findWarnings lists the protections that were asked for and are not in force.
// None is an error, since each can be meant.
func (s *Settings) findWarnings(from origins, list []*block) (warnings []string) {
	noEffect := func(setting, why string) { warnings = append(warnings, setting+" has no effect, since "+why) }
	for _, t := range list {
		if t.where != "" && !t.Leased() && !t.from["rotate-every"].blank() {
			noEffect(t.from.where("rotate-every"), "this token has no lease")
		}
	}
	for _, srv := range s.servers() {
		addr, err := srv.Parse()
		if err != nil || addr.Socket != "" {
			continue // not set, or not on the network
		}
		ca := srv.caSetting()
		asked, plain := from[ca].explicit(), addr.URL.Scheme == "http"
		isPlain := from.where(srv.Name+"-addr") + " is an http address; write https://"
		switch {
		case asked && plain:
			noEffect(from.where(ca), isPlain)
		case asked && srv.TLS.SkipVerify:
			noEffect(from.where(ca), from.where(srv.Name+"-tls-skip-verify")+" turns verification off; remove that")
		case plain && srv.Name == "consul" && s.Consul.SSL && from["consul-ssl"].level > fromEnv:
			noEffect(from.where("consul-ssl"), isPlain)
		}
	}
	if i := slices.IndexFunc(s.Rules.Exclude, func(pattern string) bool { return strings.Contains(pattern, ",") }); i >= 0 {
		warnings = append(warnings, fmt.Sprintf("the exclusion %.80q is one pattern, and its comma must be in the ID; give each pattern on its own", s.Rules.Exclude[i]))
	}
	return warnings
}

// LogWarnings says which settings do not do what they seem to.
func (s *Settings) LogWarnings(log hclog.Logger) {
	if s.RotateEvery > 0 && !slices.ContainsFunc(s.Tokens(), Token.Leased) {
		log.Warn("-rotate-every has no effect, since no token comes from Vault or a Consul login")
	}
	for _, warning := range s.warnings {
		log.Warn("a setting does not protect what it seems to", "detail", warning)
	}
}
