// Package capture opens each file that appears in some folders, as it is created.
//
// The Consul agent writes a temporary file and renames it over the last one. An
// open descriptor keeps the content readable even after a second write has
// replaced the file, which can happen a fraction of a millisecond later.
//
// A goroutine is often not that quick: it waits for a processor, for a lock, or for
// the garbage collector. So the files are opened by threads that run outside Go's
// scheduler, at real-time priority if the process may have it. They can still be
// too late, and then Take returns nil.
//
// It needs Linux.
package capture
