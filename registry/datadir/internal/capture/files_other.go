//go:build !linux

package capture

import (
	"errors"
	"os"
)

// Files cannot be made on this system.
type Files struct{}

// Start always fails.
func Start([]string, bool) (*Files, error) { return nil, errors.ErrUnsupported }

func (*Files) RealTime() bool       { return false }
func (*Files) Watch(string) error   { return errors.ErrUnsupported }
func (*Files) Take(string) *os.File { return nil }
func (*Files) Trim()                {}
func (*Files) Close()               {}
