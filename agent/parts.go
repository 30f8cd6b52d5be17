package agent

import (
	"regkeep/agent/config"
	"regkeep/reconcile/scope"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/registry/nomad"
)

// Clients builds the clients that the settings describe, for the daemon and for
// one-shot commands alike. The Nomad client is nil if Nomad is not consulted.
func Clients(s *config.Settings, readOnly bool) (*consul.Client, *nomad.Client, error) {
	client, err := s.ConsulClient(readOnly)
	if err != nil {
		return nil, nil, err
	}
	nomadClient, err := s.Nomad()
	if nomadClient == nil || err != nil {
		return client, nil, err
	}
	return client, nomad.New(nomadClient, s.NomadNodeID), nil
}

// Rules picks the planner's rules from the settings.
func Rules(s *config.Settings) scope.Rules {
	return scope.Rules{Adopt: s.Adopt, Exclude: s.Exclude, Grace: s.Grace, MaxDeletes: s.MaxDeletes, IncludeLost: s.IncludeLost}
}

// DataDir is the Consul agent's data directory; its Path is empty if none is set.
func DataDir(s *config.Settings) datadir.Dir {
	return datadir.Dir{Path: s.ConsulDataDir, Namespace: s.ConsulNamespace, NoRealTime: !s.RealTime}
}
