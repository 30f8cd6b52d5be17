package intent

import bolt "go.etcd.io/bbolt"

// disk is what a Log knows of its file. It is guarded by the Log's write.
type disk struct {
	db *bolt.DB // nil for a log in memory, and while there is no open file
}
