package intentlog

import (
	"maps"
	"slices"
	"strings"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/task"
	"regkeep/registry"
	"regkeep/registry/datadir"
	"regkeep/registry/intent"
	"regkeep/tokens/problem"
)

// markLosses marks, in the log and in records, the entries whose files went in a way that no
// deregistration explains. It returns the directory's identity, and whether all of it is new.
func (s *Syncer) markLosses(o *node.Observation, records map[registry.Key]intent.Record) (datadir.Identity, bool) {
	// The identity is read after the files: a wipe that emptied them shows here.
	files, old, identity := o.Local.Files, s.Log.Owner().DataDir, s.dir.Identity()
	if identity.Serf == "" || identity.LacksFolderOf(files) {
		return identity, false // a wipe is under way
	}
	wiped := identity.Replaces(old) && !s.dir.Copied(files)
	lostServices := wiped || s.dir.LostFolder(registry.KindService, old, identity, files)
	lostChecks := wiped || s.dir.LostFolder(registry.KindCheck, old, identity, files)
	ruined := func(key registry.Key) bool {
		return len(o.Local.Broken) > 0 && records[key].Lost.IsZero() && !o.Local.Agent.Has(key) && s.dir.Ruined(key)
	}

	lost := map[registry.Key]bool{}
	for key, record := range records {
		if key.Kind == registry.KindService && files[key] == nil && record.Leftover.IsZero() && (lostServices || ruined(key)) {
			lost[key] = true
		}
	}
	for key, record := range records {
		if key.Kind != registry.KindCheck || files[key] != nil {
			continue
		}
		check, err := registry.ParseEntry(key.Kind, record.Definition)
		if err != nil {
			continue
		}
		// When the agent starts without a service, it deletes the files of that service's checks.
		service := registry.ServiceKey(check.ServiceID)
		withService := lost[service] || files[service] == nil && !records[service].Lost.IsZero()
		leftover := !record.Leftover.IsZero() || !records[service].Leftover.IsZero()
		if !leftover && (lostChecks || ruined(key) || withService && record.Lost.IsZero()) {
			record.LostAlone = files[service] != nil && !lostServices
			lost[key], records[key] = true, record
		}
	}

	for key := range lost {
		record := records[key]
		record.Lost = o.Now
		records[key] = record
		s.Log.Entries.Put(key, record)
	}
	s.Log.SetDataDir(identity) // only now, so that no Flush writes it without the losses
	switch {
	case len(lost) == 0:
	case wiped:
		s.Add(task.DataDirLost, registry.Key{}, "the Consul agent's data directory was made anew")
	default:
		s.Add(task.DataDirLost, registry.Key{}, "files in the Consul agent's data directory were lost or ruined")
	}
	return identity, wiped
}

// giveUpEndangered forgets a lost entry that a running agent has dropped. A reload does that,
// but so does a deregistration, and what its owner deregistered must stay gone.
func (s *Syncer) giveUpEndangered(key registry.Key, now time.Time) {
	const reason = "a reload of the agent cannot be told from a deregistration"
	s.depart(key, registry.Key{}, now)
	s.Add(task.NotRestored, key, reason)
	s.notices.Add(problem.New(problem.Restore,
		"%s had lost its file, has left the agent and is not restored, since %s; "+
			"unless it was deregistered, have its owner register it again", key, reason))
}

// Problems reports the entries that have lost their files under a running agent.
func (s *Syncer) Problems() []problem.Problem {
	problems := append(s.notices.List(), s.mismatches...)
	if len(s.endangered) > 0 {
		keys := slices.Collect(maps.Keys(s.endangered))
		first := slices.MinFunc(keys, func(a, b registry.Key) int { return strings.Compare(a.ID, b.ID) })
		problems = append(problems, problem.New(problem.Restore,
			"the agent holds %d entries whose files are lost, such as %s; they cannot be moved, and a reload of the agent "+
				"drops them: have their owners register them again, or restart the agent", len(keys), first))
	}
	return problems
}
