package integration

import (
	"errors"
	"fmt"
	"maps"
	"reflect"
	"strings"

	"github.com/google/go-cmp/cmp"

	"regkeep/integration/cluster"
)

// snapshot is all that a move must leave as it was: the stored files, the
// catalog's rows and the agent's checks. Each field is under a flat path such
// as "file check/disk .ChkType.TTL". Empty fields are left out, since Consul
// makes no difference between an empty one and one that is missing.
type snapshot map[string]any

func takeSnapshot(a *cluster.Agent) snapshot {
	s := snapshot{}
	for key, file := range a.Stored() {
		if definition, ok := file.Content["ChkType"].(object); ok {
			// A replay has to name a check whose ID and name Consul had made up.
			check, _ := file.Content["Check"].(object)
			for _, field := range []string{"CheckID", "Name"} {
				if definition[field] == "" {
					definition[field] = check[field]
				}
			}
		}
		s.add("file "+key+" ", file.Content)
	}
	catalog := a.Catalog()
	for id, row := range catalog.Services {
		s.add("catalog service/"+id+" ", row)
	}
	for id, row := range catalog.Checks {
		s.add("catalog check/"+id+" ", row)
	}
	var checks map[string]object
	a.Get("/v1/agent/checks", &checks)
	for id, check := range checks {
		s.add("agent check/"+id+" ", check)
	}
	return s.without(
		".CreateIndex", ".ModifyIndex", ".Output",
		".Check.Status",   // Only the status at the time of writing; the agent's and the catalog's count.
		".ChkType.Status", // Sent as critical, so that a service revived by mistake gets no traffic.
	)
}

func (s snapshot) add(path string, value any) {
	switch v := value.(type) {
	case nil:
	case object:
		for key, field := range v {
			s.add(path+"."+key, field)
		}
	case []any:
		for i, item := range v {
			s.add(fmt.Sprintf("%s[%d]", path, i), item)
		}
	default:
		if !reflect.ValueOf(v).IsZero() && v != "0s" {
			s[path] = v
		}
	}
}

// without returns the snapshot less the paths that end in one of the suffixes.
func (s snapshot) without(suffixes ...string) snapshot {
	rest := maps.Clone(s)
	for _, suffix := range suffixes {
		maps.DeleteFunc(rest, func(path string, _ any) bool { return strings.HasSuffix(path, suffix) })
	}
	return rest
}

func (s snapshot) sameAs(before snapshot) error {
	if diff := cmp.Diff(before, s); diff != "" {
		return errors.New("(-before +after)\n" + diff)
	}
	return nil
}
