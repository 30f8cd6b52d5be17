package definitions

import (
	"cmp"
	"encoding/json"
	"slices"

	"regkeep/registry"
)

// Retyped returns the checks that keep their ID from old to next but become
// another type, as from HTTP to TCP. Registering over such a check is not enough:
// the agent goes on running the old probe or timer beside the new one.
func Retyped(old, next registry.Declaration) []registry.Key {
	var keys []registry.Key
	before := checkTypes(old)
	for key, now := range checkTypes(next) {
		if was, ok := before[key]; ok && was != now {
			keys = append(keys, key)
		}
	}
	slices.SortFunc(keys, registry.Key.Compare)
	return keys
}

// checkType tells apart the checks that the agent runs in different ways.
type checkType struct{ script, docker, http, tcp, udp, grpc, h2ping, osService, alias bool }

func checkTypes(d registry.Declaration) map[registry.Key]checkType {
	types := map[registry.Key]checkType{}
	var s service
	if json.Unmarshal(d.Body, &s) == nil && s.sidecar() != nil && len(s.sidecar().Checks) == 0 {
		tcp, alias := defaultChecks(registry.SidecarID(d.ID))
		types[tcp], types[alias] = checkType{tcp: true}, checkType{alias: true}
	}
	for _, declared := range d.Checks() {
		var c check
		_ = json.Unmarshal(declared.Body, &c) // it was written from this type
		types[registry.CheckKey(declared.ID)] = checkType{
			script: len(c.ScriptArgs) > 0, docker: c.DockerContainerID != "",
			http: c.HTTP != "", tcp: c.TCP != "", udp: c.UDP != "", grpc: c.GRPC != "", h2ping: c.H2PING != "",
			osService: c.OSService != "", alias: cmp.Or(c.AliasNode, c.AliasService) != "",
		}
	}
	return types
}
