package datadir

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

// folderID tells a folder from an earlier one at its path, or is empty if there is
// none. The birth time is needed because inode numbers are reused at once.
func folderID(path string) string {
	var st unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, path, 0, unix.STATX_INO|unix.STATX_BTIME, &st); err == nil {
		return fmt.Sprintf("%d@%d.%09d", st.Ino, st.Btime.Sec, st.Btime.Nsec)
	}
	var old unix.Stat_t // kernels before 4.11 have no statx
	if err := unix.Stat(path, &old); err == nil {
		return fmt.Sprint(old.Ino)
	}
	return ""
}

// folderBirth is zero where the file system does not record it.
func folderBirth(path string) time.Time {
	var st unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, path, 0, unix.STATX_BTIME, &st); err != nil || st.Mask&unix.STATX_BTIME == 0 {
		return time.Time{}
	}
	return time.Unix(st.Btime.Sec, int64(st.Btime.Nsec))
}
