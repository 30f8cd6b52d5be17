package intent

import (
	"cmp"
	"encoding/json"
	"maps"
)

// Table is one kind of record in the log.
type Table[K comparable, V any] struct {
	log   *Log
	name  string
	rows  map[K]V
	dirty map[K]bool
}

// bucket is what the Log needs of a Table. Its methods are called under log.mu.
type bucket interface {
	bucketName() []byte
	load(key, value []byte) error
	// changes takes the dirty rows, and returns how to mark them dirty again.
	changes() (rows []change, undo func(), err error)
	markAll()
	reset()
}

// change is a row to write, or to delete if value is nil.
type change struct{ key, value []byte }

func newTable[K comparable, V any](l *Log, name string) *Table[K, V] {
	t := &Table[K, V]{log: l, name: name}
	t.reset()
	l.tables = append(l.tables, t)
	return t
}

// Get returns one row.
func (t *Table[K, V]) Get(key K) (V, bool) {
	t.log.mu.Lock()
	defer t.log.mu.Unlock()
	value, ok := t.rows[key]
	return value, ok
}

// All returns a copy of the rows.
func (t *Table[K, V]) All() map[K]V {
	t.log.mu.Lock()
	defer t.log.mu.Unlock()
	return maps.Clone(t.rows)
}

// Put sets a row, to be written by the next Flush.
func (t *Table[K, V]) Put(key K, value V) {
	t.log.mu.Lock()
	defer t.log.mu.Unlock()
	t.rows[key], t.dirty[key], t.log.needsWrite = value, true, true
}

// Keep returns a function that puts a row back as it is now, or removes it if there is none now.
func (t *Table[K, V]) Keep(key K) (putBack func()) {
	if value, known := t.Get(key); known {
		return func() { t.Put(key, value) }
	}
	return func() { t.Delete(key) }
}

// Note sets a row that can be learned again. It is written only along with other changes.
func (t *Table[K, V]) Note(key K, value V) {
	t.log.mu.Lock()
	defer t.log.mu.Unlock()
	t.rows[key], t.dirty[key] = value, true
}

// Delete removes a row, to be written by the next Flush.
func (t *Table[K, V]) Delete(key K) { t.remove(key, true, nil) }

// Expire removes a row that does no harm if a restart brings it back. It is
// written only along with other changes, so that an idle node writes nothing to disk.
func (t *Table[K, V]) Expire(key K) { t.remove(key, false, nil) }

// ExpireIf is Expire for a row that another goroutine may have replaced.
func (t *Table[K, V]) ExpireIf(key K, still func(V) bool) { t.remove(key, false, still) }

func (t *Table[K, V]) remove(key K, needsWrite bool, still func(V) bool) {
	t.log.mu.Lock()
	defer t.log.mu.Unlock()
	if value, ok := t.rows[key]; ok && (still == nil || still(value)) {
		delete(t.rows, key)
		t.dirty[key] = true
		t.log.needsWrite = t.log.needsWrite || needsWrite
	}
}

func (t *Table[K, V]) bucketName() []byte { return []byte(t.name) }

func (t *Table[K, V]) reset() { t.rows, t.dirty = map[K]V{}, map[K]bool{} }

func (t *Table[K, V]) markAll() {
	for key := range t.rows {
		t.dirty[key] = true
	}
}

func (t *Table[K, V]) load(rawKey, rawValue []byte) error {
	var key K
	var value V
	if err := cmp.Or(json.Unmarshal(rawKey, &key), json.Unmarshal(rawValue, &value)); err != nil {
		return err
	}
	t.rows[key] = value
	return nil
}

func (t *Table[K, V]) changes() (rows []change, undo func(), err error) {
	for key := range t.dirty {
		var c change
		c.key, err = json.Marshal(key)
		if value, ok := t.rows[key]; ok && err == nil {
			c.value, err = json.Marshal(value)
		}
		if err != nil {
			return nil, nil, err
		}
		rows = append(rows, c)
	}
	taken := t.dirty
	t.dirty = map[K]bool{}
	return rows, func() { maps.Copy(t.dirty, taken) }, nil
}
