package intent

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"

	bolt "go.etcd.io/bbolt"
)

const (
	fileName = "intent.db"
	format   = 1
)

var (
	metaBucket = []byte("meta")
	formatKey  = []byte("format")
	ownerKey   = []byte("owner")
)

var (
	// ErrNewerFormat is returned for a log that a later release wrote.
	ErrNewerFormat = errors.New("written by a newer regkeep")

	errDamaged  = errors.New("the file is damaged")
	errCutShort = fmt.Errorf("%w: it is cut short", errDamaged)
)

// Open reads the log in a state directory whose Lock the caller holds. A missing
// file is an empty log; the file is made by the first Flush.
//
// A file that the system does not let it read is left alone. The log is then empty, and each
// Flush fails with the cause.
func Open(stateDir string) (*Log, error) {
	l := InMemory()
	l.path = filepath.Join(stateDir, fileName)
	err := inspect(l.path, l.load)
	if err == nil {
		l.written, err = os.Stat(l.path)
	}
	if err == nil {
		// On a disk that is full or read-only, Flush tries again and reports.
		err = l.connect()
		if !errors.Is(err, errDamaged) {
			return l, nil
		}
	}
	for _, t := range l.tables {
		t.reset()
	}
	l.owner = Owner{}
	_, fromSystem := errors.AsType[syscall.Errno](err)
	switch {
	case errors.Is(err, errDamaged):
		_ = l.setAside("damaged", err.Error()) // Flush tries again, and reports
	case errors.Is(err, fs.ErrNotExist):
	case fromSystem:
		l.unread = fmt.Errorf("it could not be read at the start, and is left as it is: %w; "+
			"check its owner and the disk, and restart regkeep", err)
	default:
		return l, err
	}
	return l, nil
}

// Close writes what is pending and releases the file.
func (l *Log) Close() error {
	err := l.Flush()
	l.write.Lock()
	defer l.write.Unlock()
	if l.db != nil {
		err = errors.Join(err, l.db.close())
	}
	l.db, l.path = nil, ""
	return err
}

// inspect reads the file without changing a byte of it.
func inspect(path string, read func(*bolt.Tx) error) error {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return err
	case !info.Mode().IsRegular():
		return fmt.Errorf("%s is not a regular file; move it away", path)
	case info.Size() == 0:
		return nil
	}
	db, err := openBolt(path, true)
	if err != nil {
		return err
	}
	defer func() { _ = db.close() }()
	return db.view(func(tx *bolt.Tx) error {
		if tx.Size() > info.Size() {
			return errCutShort
		}
		meta := tx.Bucket(metaBucket)
		if meta == nil {
			return nil // made, and killed before its first transaction
		}
		switch version, err := strconv.Atoi(string(meta.Get(formatKey))); {
		case err != nil:
			return fmt.Errorf("%w: it has no format version", errDamaged)
		case version > format:
			return fmt.Errorf("%s has format %d, %w; upgrade regkeep, or move the file away to start afresh",
				path, version, ErrNewerFormat)
		}
		return read(tx)
	})
}

func (l *Log) load(tx *bolt.Tx) error {
	err := json.Unmarshal(tx.Bucket(metaBucket).Get(ownerKey), &l.owner)
	for _, t := range l.tables {
		if b := tx.Bucket(t.bucketName()); b != nil && err == nil {
			err = b.ForEach(t.load)
		}
	}
	if err != nil {
		return fmt.Errorf("%w: a record cannot be read", errDamaged)
	}
	_, err = readEvents(tx, maxEvents)
	return err
}

// Flush writes the changes in one transaction. If the file is no longer as the log left it,
// that is set aside and the whole log is written anew.
func (l *Log) Flush() error {
	l.write.Lock()
	defer l.write.Unlock()
	if l.path == "" {
		return nil
	}
	err := l.checkFile()
	if err == nil {
		err = l.commit()
	}
	if errors.Is(err, errDamaged) {
		err = l.startAgain(err)
		if err == nil {
			err = l.commit()
		}
	}
	if err != nil {
		return fmt.Errorf("write %s: %w", l.path, err)
	}
	return nil
}

func (l *Log) commit() error {
	b, err := l.take()
	if b == nil {
		return err
	}
	if err == nil && l.db == nil {
		err = l.connect()
	}
	if err == nil {
		err = l.db.update(b.write)
		err = cmp.Or(l.noteWritten(), err)
	}
	if err != nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		for _, undo := range b.undo {
			undo()
		}
		l.events, l.needsWrite = last(append(b.events, l.events...), maxEvents), true
	}
	return err
}

// batch is the changes of one transaction.
type batch struct {
	owner  Owner
	events []Event
	rows   map[string][]change
	undo   []func()
}

// take returns nil if no change needs a write.
func (l *Log) take() (*batch, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.needsWrite {
		return nil, nil
	}
	b := &batch{owner: l.owner, events: l.events, rows: map[string][]change{}}
	l.events, l.needsWrite = nil, false
	for _, t := range l.tables {
		rows, undo, err := t.changes()
		if err != nil {
			return b, err
		}
		b.rows[string(t.bucketName())], b.undo = rows, append(b.undo, undo)
	}
	return b, nil
}

func (b *batch) write(tx *bolt.Tx) error {
	owner, err := json.Marshal(b.owner)
	if err != nil {
		return err
	}
	b.rows[string(metaBucket)] = []change{{formatKey, []byte(strconv.Itoa(format))}, {ownerKey, owner}}
	events := slices.Clone(b.events)
	for name, rows := range b.rows {
		bucket, err := tx.CreateBucketIfNotExists([]byte(name))
		if err != nil {
			return err
		}
		for _, row := range rows {
			switch {
			case len(row.key) > bolt.MaxKeySize: // one oversized ID must not block every write
				if row.value != nil {
					events = append(events, stamped(Event{Action: "not-stored", ID: string(row.key), Reason: "the ID is past the intent log's limit of 32 KiB, so a restart forgets this record"}))
				}
			case row.value == nil:
				err = bucket.Delete(row.key)
			default:
				err = bucket.Put(row.key, row.value)
			}
			if err != nil {
				return err
			}
		}
	}
	return writeEvents(tx, events)
}
