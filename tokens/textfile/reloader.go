package textfile

import (
	"slices"
	"time"
)

// Reloader holds the last value that could be loaded from some files. The zero
// value is ready for use. It is not safe for concurrent use.
type Reloader[T any] struct {
	// MaxAge, if set, has the files loaded again after that long even if they look
	// the same. That catches a rewrite of the same size within one tick of the file system's clock.
	MaxAge time.Duration

	value    T
	stamps   []Stamp   // taken just before value was loaded
	loadedAt time.Time // zero at first, and after a failure
}

// Value returns the last value that was loaded, or the zero value.
func (r *Reloader[T]) Value() T { return r.value }

// Refresh calls load if any of the files has changed, or if the last call failed.
// After a failure the value stays as it was.
func (r *Reloader[T]) Refresh(paths []string, load func() (T, error)) (loaded bool, err error) {
	var stamps []Stamp
	for _, path := range paths {
		stamps = append(stamps, Stat(path))
	}
	tooOld := r.MaxAge > 0 && time.Since(r.loadedAt) >= r.MaxAge
	if !r.loadedAt.IsZero() && !tooOld && slices.Equal(stamps, r.stamps) {
		return false, nil
	}
	value, err := load()
	if err != nil {
		r.loadedAt = time.Time{}
		return false, err
	}
	r.value, r.stamps, r.loadedAt = value, stamps, time.Now()
	return true, nil
}
