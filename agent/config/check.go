package config

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
)

// check returns the first thing that is wrong, and brings addresses into the
// form that Settings promises.
func (s *Settings) check(from origins, list []givenToken) error {
	for _, check := range []func(origins) error{s.checkServers, s.checkVault, s.checkListeners} {
		if err := check(from); err != nil {
			return err
		}
	}
	for _, t := range list {
		if err := s.checkSource(t); err != nil {
			return err
		}
	}
	if err := s.checkPaths(from, list); err != nil {
		return err
	}
	if !slices.Contains([]string{"trace", "debug", "info", "warn", "error"}, strings.ToLower(s.LogLevel)) {
		return from.errorAt("log-level", fmt.Errorf("%q is not a level; give trace, debug, info, warn or error", s.LogLevel))
	}
	return nil
}

func (s *Settings) checkServers(from origins) error {
	// As in Consul's own tools, asking for TLS upgrades an http:// address, but
	// here only one that was not given at a higher level.
	if rest, ok := strings.CutPrefix(s.ConsulAddr, "http://"); ok && s.ConsulSSL && from["consul-ssl"].level >= from["consul-addr"].level {
		s.ConsulAddr = "https://" + rest
	}
	for _, srv := range s.servers() {
		name := srv.name + "-addr"
		if srv.name != "consul" && *srv.addr == "" {
			continue
		}
		if srv.name == "vault" && !s.UsesVault() && from[name].level == fromEnv {
			*srv.addr = "" // meant for some other tool
			continue
		}
		if srv.namesTLSFiles(from) && srv.scheme == "http" && !strings.Contains(*srv.addr, "://") {
			*srv.addr = "https://" + *srv.addr
		}
		a, err := srv.parse()
		if err != nil {
			return from.errorAt(name, err)
		}
		*srv.addr, *srv.auth = withoutAuth(*srv.addr), a.Auth
		if srv.usesTLSFiles(from) {
			if err := checkPair(from, srv.name+"-cert-file", srv.tls.CertFile, srv.name+"-key-file", srv.tls.KeyFile); err != nil {
				return err
			}
		}
	}
	return nil
}

// caSetting names the setting that the server's roots come from.
func (srv server) caSetting() string {
	if srv.tls.CAFile == "" {
		return srv.name + "-ca-path"
	}
	return srv.name + "-ca-file"
}

func (srv server) namesTLSFiles(from origins) bool {
	return slices.ContainsFunc([]string{"-ca-file", "-ca-path", "-cert-file", "-key-file"}, func(suffix string) bool {
		return from[srv.name+suffix].explicit()
	})
}

func (srv server) usesTLSFiles(from origins) bool {
	a, err := srv.parse()
	return *srv.addr != "" && err == nil && (srv.namesTLSFiles(from) || a.URL.Scheme == "https")
}

func checkPair(from origins, a, aValue, b, bValue string) error {
	if (aValue == "") == (bValue == "") {
		return nil
	}
	if aValue == "" {
		a, b = b, a
	}
	return from.errorAt(a, fmt.Errorf("it needs -%s too; give both or neither", b))
}

// named is a setting's name and its value.
type named struct{ name, value string }

func (s *Settings) checkStateDir(from origins) error {
	if s.StateDir == "" {
		return from.errorAt("state-dir", errors.New("it is empty; name a directory"))
	}
	if err := notAFile(s.StateDir); err != nil {
		return from.errorAt("state-dir", err)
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

func (s *Settings) checkListeners(from origins) error {
	if s.HTTP != "" {
		if _, _, err := SplitListenAddress(s.HTTP); err != nil {
			return from.errorAt("http", fmt.Errorf("%w; give one such as 127.0.0.1:9180", err))
		}
	}
	if s.Gateway == "" {
		return nil
	}
	if err := CheckGatewayAddress(s.Gateway); err != nil {
		return from.errorAt("gateway", err)
	}
	if !s.ExtendsWorkloads() && !slices.ContainsFunc(s.Tokens(), func(t Token) bool { return t.GatewayKeyFile != "" }) {
		return from.errorAt("gateway", errors.New("it needs -gateway-key-file too; put a long random key in a file and name it"))
	}
	if a, err := s.consul().parse(); err == nil && (s.Gateway == a.URL.Host || s.Gateway == "unix://"+a.Socket) {
		return from.errorAt("gateway", fmt.Errorf("it is also the address in %s; point regkeep at the Consul agent itself, and only others at the gateway", from.where("consul-addr")))
	}
	return nil
}
