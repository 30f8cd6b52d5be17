//go:build !linux

package datadir

import (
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
