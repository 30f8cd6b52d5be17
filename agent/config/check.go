package config

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
)

// check returns the first thing that is wrong, and brings addresses into the
// form that Settings promises.
func (s *Settings) check(from origins, list []*block, command Command) error {
	for _, check := range []func(origins) error{s.checkServers, s.checkVault, s.checkListeners} {
		if err := check(from); err != nil {
			return err
		}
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

func (s *Settings) checkServers(from origins) error {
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
		if srv.Name == "vault" && !s.UsesVault() && from[name].level == fromEnv {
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
		if srv.usesTLSFiles(from) {
			if err := checkPair(from, srv.Name+"-cert-file", srv.TLS.CertFile, srv.Name+"-key-file", srv.TLS.KeyFile); err != nil {
				return err
			}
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
	return srv.Addr != "" && err == nil && (srv.namesTLSFiles(from) || a.URL.Scheme == "https")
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

func (s *Settings) checkListeners(from origins) error {
	if s.HTTP != "" {
		if _, _, err := SplitListenAddress(s.HTTP); err != nil {
			return from.errorf("http", "%w; give one such as 127.0.0.1:9180", err)
		}
	}
	if s.Gateway == "" {
		return nil
	}
	if err := CheckGatewayAddress(s.Gateway); err != nil {
		return from.errorf("gateway", "%w", err)
	}
	if !s.ExtendsWorkloads() && !slices.ContainsFunc(s.Tokens(), func(t Token) bool { return t.GatewayKeyFile != "" }) {
		return from.errorf("gateway", "it needs -gateway-key-file too; put a long random key in a file and name it")
	}
	if a, err := s.Consul.Parse(); err == nil && (s.Gateway == a.URL.Host || s.Gateway == "unix://"+a.Socket) {
		return from.errorf("gateway", "it is also the address in %s; point regkeep at the Consul agent itself, and only others at the gateway", from.where("consul-addr"))
	}
	return nil
}
