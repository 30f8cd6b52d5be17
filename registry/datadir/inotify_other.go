//go:build !linux

package datadir

import (
	"errors"
	"os"
	"time"
)

func folderID(path string) string {
	if _, err := os.Stat(path); err != nil {
		return ""
	}
	return "present"
}

func folderBirth(string) time.Time { return time.Time{} }

type notifier struct{ stop int }

func newNotifier() (*notifier, error) {
	return nil, errors.New("following the data directory needs Linux")
}

func (*notifier) watch(string) (int, error) { return 0, errors.ErrUnsupported }
func (*notifier) wait() bool                { return false }
func (*notifier) read() []notice            { return nil }
func (*notifier) interrupt()                {}
func (*notifier) close()                    {}

type pinboard struct{ realTime bool }

func newPinboard(Dir, int) (*pinboard, error) { return nil, errors.ErrUnsupported }

func (*pinboard) watch(string) error   { return errors.ErrUnsupported }
func (*pinboard) take(string) *os.File { return nil }
func (*pinboard) trim()                {}
func (*pinboard) close()               {}
