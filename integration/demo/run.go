package main

import (
	"fmt"
	"os"
	"runtime"
	"slices"
)

// run stands in for a *testing.T, so that the demo can use the tests' harness.
type run struct {
	cleanups []func()
	failed   bool
}

// play calls scene and then its cleanups, and reports whether all went well.
func play(scene func(*run)) bool {
	r := &run{}
	call(func() { scene(r) })
	for _, cleanup := range slices.Backward(r.cleanups) {
		call(cleanup)
	}
	return !r.failed
}

// call gives f a goroutine of its own, which Fatalf may end.
func call(f func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		f()
	}()
	<-done
}

func (r *run) Helper()          {}
func (r *run) Cleanup(f func()) { r.cleanups = append(r.cleanups, f) }
func (r *run) Failed() bool     { return r.failed }

func (r *run) Logf(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }

func (r *run) Errorf(format string, args ...any) {
	r.failed = true
	r.Logf(format, args...)
}

func (r *run) Fatalf(format string, args ...any) {
	r.Errorf(format, args...)
	runtime.Goexit()
}
