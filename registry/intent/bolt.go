package intent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime/debug"
	"syscall"
	"time"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
)

// boltFile is an open bbolt file that survives damage. It is not safe for concurrent use.
//
// bbolt panics on a damaged file, or faults on a mapping that is longer than the file. It may then
// still hold its locks, so that any further call, Close included, would wait for ever.
type boltFile struct {
	db       *bolt.DB
	file     *os.File
	panicked error // wraps errDamaged
}

// openBolt returns errDamaged for an error of bbolt's own. A time-out, or an error from
// the operating system, may be temporary and is returned as it is.
func openBolt(path string, readOnly bool) (*boltFile, error) {
	f := &boltFile{}
	openFile := func(name string, flags int, mode fs.FileMode) (_ *os.File, err error) {
		f.file, err = os.OpenFile(name, flags, mode)
		return f.file, err
	}
	err := f.guarded(func() (err error) {
		f.db, err = bolt.Open(path, 0o600, &bolt.Options{ReadOnly: readOnly, Timeout: time.Second, OpenFile: openFile})
		return err
	})
	_, fromSystem := errors.AsType[syscall.Errno](err)
	switch {
	case err == nil:
		return f, nil
	case f.panicked != nil:
		_ = f.close()
	case !fromSystem && !errors.Is(err, bolterrors.ErrTimeout):
		err = fmt.Errorf("%w: %w", errDamaged, err)
	}
	return nil, err
}

// guarded returns errDamaged if call panics, and from then on.
func (f *boltFile) guarded(call func() error) (err error) {
	if f.panicked != nil {
		return f.panicked
	}
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if p := recover(); p != nil {
			f.panicked = fmt.Errorf("%w: %v", errDamaged, p)
			err = f.panicked
		}
	}()
	return call()
}

func (f *boltFile) view(read func(*bolt.Tx) error) error {
	return f.guarded(func() error { return f.db.View(read) })
}

func (f *boltFile) update(write func(*bolt.Tx) error) error {
	return f.guarded(func() error { return f.db.Update(write) })
}

// isAsLeft reports whether nobody has written to the open file since it looked like left.
func (f *boltFile) isAsLeft(left fs.FileInfo) bool {
	info, err := f.file.Stat()
	return err == nil && unchanged(left, info)
}

func unchanged(was, is fs.FileInfo) bool {
	return os.SameFile(was, is) && was.Size() == is.Size() && was.ModTime().Equal(is.ModTime())
}

// close leaves the file's mapping in memory after a panic.
func (f *boltFile) close() error {
	if f.panicked != nil {
		return f.file.Close()
	}
	return f.guarded(f.db.Close)
}
