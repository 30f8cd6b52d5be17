package definitions

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"

	"regkeep/registry"
)

// fileOutputMaxSize is the limit on output that Consul gives a check from a file.
const fileOutputMaxSize = 4096

// Request returns the body to send to an agent of the given version, such as
// "1.16.4". It is d.Body with the check defaults that Consul gives a file and
// not a request. They are not in d.Body because older agents refuse one of them.
func Request(d registry.Declaration, consulVersion string) json.RawMessage {
	var major, minor int
	_, _ = fmt.Sscanf(consulVersion, "%d.%d", &major, &minor) // an unknown version counts as old
	complete := func(c *check) {
		c.OutputMaxSize = cmp.Or(c.OutputMaxSize, new(fileOutputMaxSize))
		// Left at zero, it would turn the check to warning at its first failure.
		if c.FailuresBeforeCritical > 0 && (major > 1 || major == 1 && minor >= 11) {
			c.FailuresBeforeWarning = cmp.Or(c.FailuresBeforeWarning, &c.FailuresBeforeCritical)
		}
	}
	if d.Kind == registry.KindCheck {
		return rewrite(d.Body, complete)
	}
	return rewrite(d.Body, func(s *service) {
		for ; s != nil; s = s.sidecar() {
			for i := range s.Checks {
				complete(&s.Checks[i])
			}
		}
	})
}

// rewrite leaves alone a body that it does not fully understand, such as one
// that another version of regkeep recorded.
func rewrite[T service | check](body json.RawMessage, change func(*T)) json.RawMessage {
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.UseNumber()
	decoder.DisallowUnknownFields()
	var definition T
	if decoder.Decode(&definition) != nil {
		return body
	}
	change(&definition)
	changed, err := json.Marshal(definition)
	if err != nil {
		return body
	}
	return changed
}
