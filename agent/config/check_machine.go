package config

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"regkeep/tokens"
)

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
