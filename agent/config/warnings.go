package config

import (
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/go-hclog"
)

// findWarnings lists the protections that were asked for and are not in force.
// None is an error, since each can be meant.
func (s *Settings) findWarnings(from origins, list []*block) []string {
	var warnings []string
	for _, t := range list {
		if t.where != "" && !t.Leased() && !t.from["rotate-every"].blank() {
			warnings = append(warnings, t.from.where("rotate-every")+" has no effect, since this token has no lease")
		}
	}
	for _, srv := range s.servers() {
		addr, err := srv.Parse()
		if err != nil || addr.Socket != "" {
			continue // not set, or not on the network
		}
		ca := srv.caSetting()
		asked := from[ca].explicit()
		plain := addr.URL.Scheme == "http"
		switch {
		case asked && plain:
			warnings = append(warnings, fmt.Sprintf("%s has no effect, since %s is an http address; write https://", from.where(ca), from.where(srv.Name+"-addr")))
		case asked && srv.TLS.SkipVerify:
			warnings = append(warnings, fmt.Sprintf("%s has no effect, since %s turns verification off; remove that", from.where(ca), from.where(srv.Name+"-tls-skip-verify")))
		case plain && srv.Name == "consul" && s.Consul.SSL && from["consul-ssl"].level > fromEnv:
			warnings = append(warnings, fmt.Sprintf("%s has no effect, since %s is an http address; write https://", from.where("consul-ssl"), from.where("consul-addr")))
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
