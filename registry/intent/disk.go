package intent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync/atomic"
	"time"

	bolt "go.etcd.io/bbolt"
)

// disk is what a Log knows of its file. It is guarded by the Log's write.
type disk struct {
	db      *boltFile   // nil for a log in memory, and while there is no open file
	written fs.FileInfo // the file as the log last left it; nil while it has made none
	unread  error       // set if a file that may be whole could not be read
	hold    func() error

	rewrite atomic.Pointer[Rewrite]
}

// Rewrite says that the file was found changed while the log was open.
type Rewrite struct {
	At  time.Time
	Why string
}

// LastRewrite returns the zero Rewrite if the file has always been as the log left it.
func (l *Log) LastRewrite() Rewrite {
	if last := l.rewrite.Load(); last != nil {
		return *last
	}
	return Rewrite{}
}

// WriteOnlyIf has hold called before the file is touched. If it fails, so does the Flush.
func (l *Log) WriteOnlyIf(hold func() error) {
	l.write.Lock()
	defer l.write.Unlock()
	l.hold = hold
}

// Mend is Flush, but only if the file is not as the log left it.
func (l *Log) Mend() error {
	l.write.Lock()
	whole := l.path == "" || l.checkFile() == nil && (l.written != nil || l.rewrite.Load() == nil)
	l.write.Unlock()
	if whole {
		return nil
	}
	return l.Flush()
}

func (l *Log) mayWrite() error {
	if l.unread == nil && l.hold != nil {
		return l.hold()
	}
	return l.unread
}

// checkFile returns errDamaged if what is at the path is not what the log left there. It
// corrects the file's mode.
func (l *Log) checkFile() error {
	if err := l.mayWrite(); err != nil {
		return err
	}
	info, err := os.Stat(l.path)
	switch missing := errors.Is(err, fs.ErrNotExist); {
	case missing && l.written == nil:
		return nil
	case missing:
		return fmt.Errorf("%w: it was deleted", errDamaged)
	case err != nil:
		return err
	case l.written == nil || !os.SameFile(l.written, info):
		return fmt.Errorf("%w: another file was put in its place", errDamaged)
	case !unchanged(l.written, info):
		return fmt.Errorf("%w: something else wrote to it", errDamaged)
	case info.Mode().Perm() != 0o600:
		_ = os.Chmod(l.path, 0o600) // a read-only disk is reported by the next write
	}
	return nil
}

// connect opens the file, and makes it if the log has none.
func (l *Log) connect() (err error) {
	l.db, err = openBolt(l.path, false)
	if err == nil {
		return l.noteWritten()
	}
	if l.written == nil && !errors.Is(err, errDamaged) {
		_ = os.Remove(l.path) // on a full disk bbolt leaves half a file, which must not be taken for damage
	}
	return err
}

// noteWritten records how the open file looks. It returns errDamaged if the file was cut short
// during the write, which no later look would show.
func (l *Log) noteWritten() error {
	info, err := l.db.file.Stat()
	if err != nil {
		return err
	}
	l.written = info
	return l.db.view(func(tx *bolt.Tx) error {
		if tx.Size() > info.Size() {
			return errCutShort
		}
		return nil
	})
}

// startAgain sets a damaged file aside, and has the next commit write all that is in memory. The
// history is only on disk, but can still be read from a file that was deleted or replaced.
func (l *Log) startAgain(damage error) error {
	var history []Event
	if l.db != nil && l.db.isAsLeft(l.written) {
		_ = l.db.view(func(tx *bolt.Tx) (err error) { history, err = readEvents(tx, maxEvents); return err })
	}
	if err := l.setAside("damaged", damage.Error()); err != nil {
		return err
	}
	l.rewrite.Store(&Rewrite{At: time.Now(), Why: damage.Error()})
	l.mu.Lock()
	defer l.mu.Unlock()
	l.events = last(append(history, l.events...), maxEvents)
	return nil
}

// setAside renames the file, so that the next Flush starts a new one.
func (l *Log) setAside(suffix, why string) error {
	if l.path == "" {
		return nil
	}
	if err := l.mayWrite(); err != nil {
		return err
	}
	aside := l.path + "." + suffix + "-" + time.Now().UTC().Format("20060102T150405.000")
	note := fmt.Sprintf("the intent log was moved to %s and is rebuilt: %s", aside, why)
	if err := os.Rename(l.path, aside); errors.Is(err, fs.ErrNotExist) {
		note = "the intent log is rebuilt: " + why
	} else if err != nil {
		return err
	}
	if l.db != nil {
		_ = l.db.close()
	}
	l.db, l.written = nil, nil
	l.Append(Event{Action: "set-aside", Reason: note})
	l.mu.Lock()
	defer l.mu.Unlock()
	l.notes = append(l.notes, note)
	for _, t := range l.tables {
		t.markAll()
	}
	return nil
}
