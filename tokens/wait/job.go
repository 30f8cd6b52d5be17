package wait

import "context"

// Job is a goroutine that runs for as long as what it was started for, its key, stays the same.
// The zero value is not running. It is not safe for concurrent use.
type Job[Key comparable] struct {
	key  Key
	stop func()
}

// Keep starts run, unless the job has been started with the same key. It first stops an earlier one.
func (j *Job[Key]) Keep(key Key, run func(context.Context)) {
	if j.stop != nil && j.key == key {
		return
	}
	j.Stop()
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		run(ctx)
	}()
	j.key, j.stop = key, func() { cancel(); <-done }
}

// Stop returns when the goroutine has ended.
func (j *Job[Key]) Stop() {
	if j.stop != nil {
		j.stop()
	}
	*j = Job[Key]{}
}
