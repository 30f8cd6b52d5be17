// Package inotify reads the kernel's file events, on Linux.
//
// fsnotify does not serve here: the race guard must be able to read the kernel's
// queue to its end and know that it is empty.
package inotify

// Event is one event from the kernel.
type Event struct {
	Kind   Kind
	Watch  int    // as returned by Queue.Watch
	Cookie uint32 // the same in both events of a rename
	Name   string
}

// Kind says what happened.
type Kind int

// The kinds of event.
const (
	Created Kind = iota
	// MovedIn stands for several renames to one name if they come from folders that are not
	// watched: the kernel merges an event into an unread one of the same kind and name.
	MovedIn
	Written
	Removed // deleted, or renamed away
	FolderChanged
	Overflowed // the kernel dropped events
)
