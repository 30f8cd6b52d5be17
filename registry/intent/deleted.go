package intent

import (
	"encoding/json"
	"maps"
	"slices"
	"time"

	"regkeep/registry"
	"regkeep/tokens/secret"
)

// The limits of the record of deletes. The oldest go first.
const (
	KeepDeleted     = 7 * 24 * time.Hour
	maxDeleted      = 5000
	maxDeletedBytes = 8 << 20
)

// Undeclared is the Kind of the delete of an entry that has left its services directory.
const Undeclared = "undeclared"

// Deleted is all that a delete removes, recorded before it is made. An orphan in the
// output of `regkeep cleanup -json` decodes as one, without Files and check headers.
type Deleted struct {
	Time      time.Time `json:"time,omitzero"`
	Kind      string    `json:"kind"`
	Node      string    `json:"node"`
	ServiceID string    `json:"service_id"`
	CheckID   string    `json:"check_id"`
	Name      string    `json:"name"`
	Evidence  string    `json:"evidence"`

	// Row is that of the service, the check or the node. The others go with it.
	Row      json.RawMessage   `json:"row"`
	Services []json.RawMessage `json:"services,omitempty"`
	Checks   []json.RawMessage `json:"checks,omitempty"`

	// Files are its definitions, if the agent held it, and Role is the name that it belonged to.
	Files []DeletedFile `json:"files,omitempty"`
	Role  string        `json:"role,omitempty"`
	// Result is only in the output of cleanup.
	Result string `json:"result,omitempty"`
	// Finished is set once the catalog was seen without it.
	Finished bool `json:"finished,omitempty"`
}

// DeletedFile is a file of the agent's data directory, without its token.
type DeletedFile struct {
	Kind       registry.Kind   `json:"kind"`
	Definition json.RawMessage `json:"definition"`
	// Token is the token that it was on. It is nil in the records of releases that did not keep that.
	Token *secret.Fingerprint `json:"token,omitempty"`
	// Role is the name of that token, if it was known to be one of regkeep's.
	Role string `json:"role,omitempty"`
}

// NoteNames records the name that each definition was on.
func (d *Deleted) NoteNames(holders map[secret.Fingerprint]Holder) {
	for i, file := range d.Files {
		if file.Token != nil {
			d.Files[i].Role = holders[*file.Token].Role
		}
	}
}

// FilesOf returns the definitions that the agent drops when it deregisters an entry, out of
// some files that include them. marksSidecars is as for registry.Set.Units.
func FilesOf(key registry.Key, files registry.Set, marksSidecars bool) (dropped []DeletedFile) {
	if files[key] == nil {
		return nil
	}
	near := registry.Set{key: files[key]}
	for other, e := range files {
		belongs := e.Owner() == key.ID || e.Owner() == registry.SidecarID(key.ID)
		if key.Kind == registry.KindService && belongs {
			near[other] = e
		}
	}
	for _, u := range near.Units(marksSidecars) {
		if u.Head.Key != key {
			continue
		}
		for _, e := range u.Entries() {
			dropped = append(dropped, DeletedFile{Kind: e.Kind, Definition: e.Definition, Token: new(e.Token.Fingerprint())})
		}
	}
	return dropped
}

// AddSidecarChecks adds the rows of the checks of a sidecar that is among the Files, so that
// they can get their status back too.
func (d *Deleted) AddSidecarChecks(agent *registry.View) {
	isService := func(file DeletedFile) bool { return file.Kind == registry.KindService }
	if len(d.Files) == 0 || !slices.ContainsFunc(d.Files[1:], isService) {
		return
	}
	for _, check := range agent.ChecksOf(registry.SidecarID(d.ServiceID)) {
		d.Checks = append(d.Checks, check.Raw)
	}
}

// Key is zero for a whole node.
func (d Deleted) Key() registry.Key {
	switch {
	case d.ServiceID != "":
		return registry.ServiceKey(d.ServiceID)
	case d.CheckID != "":
		return registry.CheckKey(d.CheckID)
	}
	return registry.Key{}
}

func (d Deleted) size() int {
	size := len(d.Row) + len(d.Evidence)
	for _, row := range d.Checks {
		size += len(row)
	}
	for _, file := range d.Files {
		size += len(file.Definition)
	}
	return size
}

// NoteDeleted records a delete that is about to be made. It replaces an earlier record of that
// entry. If that delete is unfinished and the agent no longer has the files, they are carried over.
func (l *Log) NoteDeleted(d Deleted) {
	key := d.Key().Folded()
	if earlier, known := l.Deleted.Get(key); known && !earlier.Finished && len(d.Files) == 0 {
		d.Files, d.Role = earlier.Files, earlier.Role
	}
	l.Deleted.Put(key, d)
}

// ForgetDeleted trims the record of deletes to its limits, and drops what has run out in Spared.
func (l *Log) ForgetDeleted() {
	all, size := l.Deleted.All(), 0
	newestFirst := slices.SortedFunc(maps.Keys(all), func(a, b registry.Key) int { return all[b].Time.Compare(all[a].Time) })
	for i, key := range newestFirst {
		size += all[key].size()
		if i >= maxDeleted || size > maxDeletedBytes || time.Since(all[key].Time) > KeepDeleted {
			l.Deleted.Expire(key)
		}
	}
	for key, until := range l.Spared.All() {
		if time.Now().After(until) {
			l.Spared.Expire(key)
		}
	}
}
