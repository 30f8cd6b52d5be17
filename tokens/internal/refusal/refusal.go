// Package refusal remembers the logins that a server has refused, so that the same
// credential is not sent again and again, not even by the next process.
//
// Each refusal is a file, named after the login's fingerprint, whose modification time
// is when it may be sent again. Processes of different users can share such files without
// a lock. The file holds the cause, or nothing if the disk is full.
package refusal

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"time"

	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
	"regkeep/tokens/textfile"
)

// Waits says how long a login is held back after its first refusal, and after a later
// one: for between one and two times that long.
type Waits struct{ first, later time.Duration }

// Long is for AppRole. By default Vault locks a role for all its users after five refused
// logins, and forgets them 15 minutes after the last. The later wait is so long that many
// such nodes together do not keep the count up.
func Long() Waits { return Waits{20 * time.Minute, 12 * time.Hour} }

// Short is for logins that lock nobody out. Their cause is often mended at the server.
func Short() Waits { return Waits{15 * time.Second, time.Minute} }

// Refusal is zero for a login that was never refused.
type Refusal struct {
	Cause string // with the next step; empty if it could not be stored

	until time.Time
	path  string // empty if only this process knows
}

// Holds reports whether the login must not be sent yet.
func (r Refusal) Holds() bool { return time.Now().Before(r.until) }

// Outlook says when the login is tried again.
func (r Refusal) Outlook() string {
	text := "a changed file is tried at once, and this one not before " + r.until.UTC().Format(time.RFC3339)
	if r.path == "" {
		return text
	}
	return fmt.Sprintf("%s, unless you delete %s", text, r.path)
}

// Log is not safe for concurrent use. With no Dirs it is only in memory.
type Log struct {
	Dirs []string // all are read; the first that can be written is

	unsaved   Refusal
	unsavedID secret.Fingerprint
}

func pathOf(dir string, id secret.Fingerprint) string {
	return filepath.Join(dir, "refused-login-"+string(id))
}

// Find returns the last refusal of a login. A wait that ends later than any could is from before a
// step of the clock, and is over.
func (l *Log) Find(id secret.Fingerprint, waits Waits) (last Refusal) {
	if id == l.unsavedID {
		last = l.unsaved
	}
	for _, dir := range l.Dirs {
		path := pathOf(dir, id)
		if info, err := os.Stat(path); err == nil && info.ModTime().After(last.until) {
			cause, _ := textfile.Read(path, 4<<10) // another user's cannot be read
			last = Refusal{Cause: problem.Excerpt(string(cause)), until: info.ModTime(), path: path}
		}
	}
	if time.Until(last.until) > 2*waits.later {
		last.until = time.Now()
	}
	return last
}

// Add records a refusal.
func (l *Log) Add(id secret.Fingerprint, waits Waits, cause string) Refusal {
	pause := waits.first
	if !l.Find(id, waits).until.IsZero() {
		pause = waits.later
	}
	r := Refusal{Cause: cause, until: time.Now().Add(pause + rand.N(pause))}
	l.prune()
	l.Remove(id)
	for _, dir := range l.Dirs {
		if path := pathOf(dir, id); r.save(path, cause) || r.save(path, "") {
			r.path = path
			return r
		}
	}
	l.unsaved, l.unsavedID = r, id
	return r
}

func (r Refusal) save(path, content string) bool {
	return os.MkdirAll(filepath.Dir(path), 0o700) == nil && textfile.Replace(path, []byte(content), textfile.Access{}) == nil &&
		os.Chtimes(path, r.until, r.until) == nil
}

// Remove forgets a login's refusals.
func (l *Log) Remove(id secret.Fingerprint) {
	if id == l.unsavedID {
		l.unsaved = Refusal{}
	}
	for _, dir := range l.Dirs {
		_ = os.Remove(pathOf(dir, id)) // mostly there is none
	}
}

// prune deletes the files of logins that nobody has tried for a week.
func (l *Log) prune() {
	for _, dir := range l.Dirs {
		paths, _ := filepath.Glob(pathOf(dir, "*"))
		for _, path := range paths {
			if info, err := os.Stat(path); err == nil && time.Since(info.ModTime()) > 7*24*time.Hour {
				_ = os.Remove(path)
			}
		}
	}
}
