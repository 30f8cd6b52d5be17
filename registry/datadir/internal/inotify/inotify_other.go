//go:build !linux

package inotify

import "errors"

// Queue cannot be made on this system.
type Queue struct{}

// NewQueue always fails.
func NewQueue() (*Queue, error) { return nil, errors.New("following the data directory needs Linux") }

func (*Queue) Watch(string) (int, error)           { return 0, errors.ErrUnsupported }
func (*Queue) WatchWithWrites(string) (int, error) { return 0, errors.ErrUnsupported }
func (*Queue) Wait() bool                          { return false }
func (*Queue) Read() []Event                       { return nil }
func (*Queue) Interrupt()                          {}
func (*Queue) Close()                              {}
