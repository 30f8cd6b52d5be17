package standin

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"
)

func hashed(id string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(id))) }

func (c *Consul) makeDataDir() error {
	errs := []error{os.WriteFile(filepath.Join(c.DataDir, "node-id"), []byte(NodeID), 0o600)}
	for _, folder := range []string{"serf", "services", "checks/state"} {
		errs = append(errs, os.MkdirAll(filepath.Join(c.DataDir, folder), 0o700))
	}
	return errors.Join(errs...)
}

// Wipe restarts the agent with an empty data directory. The catalog keeps its rows.
func (c *Consul) Wipe() error {
	defer c.lockAgent(nil)()
	c.mu.Lock()
	defer c.mu.Unlock()
	clear(c.services)
	clear(c.checks)
	// The old folders stay until the new ones are made, so that no inode is used again.
	old, err := os.MkdirTemp(c.DataDir, "old")
	errs := []error{err}
	for _, folder := range []string{"serf", "services", "checks"} {
		errs = append(errs, os.Rename(filepath.Join(c.DataDir, folder), filepath.Join(old, folder)))
	}
	return errors.Join(append(errs, c.makeDataDir(), os.RemoveAll(old))...)
}

// store renames a temporary file into place, as the agent does.
func store[T any](c *Consul, folder, id string, value T) error {
	content, err := json.Marshal(value)
	if err != nil {
		return err
	}
	c.staged++
	path := filepath.Join(c.DataDir, folder, hashed(id))
	temporary := fmt.Sprintf("%s-%d.tmp", path, c.staged)
	return errors.Join(os.WriteFile(temporary, content, 0o600), os.Chtimes(temporary, time.Now(), time.Now()), os.Rename(temporary, path))
}

func (c *Consul) storeService(s service, token string) error {
	return store(c, "services", s.ID, struct {
		Token   string
		Service service
	}{token, s})
}

// storeCheck keeps the status that the registration asked for, beside the one that the check got.
func (c *Consul) storeCheck(held *heldCheck, asked string) error {
	type checkType struct {
		Status string
		TTL    time.Duration
	}
	return store(c, "checks", held.CheckID, struct {
		Token   string
		Check   check
		ChkType checkType
	}{held.token, held.check, checkType{asked, held.ttl}})
}

func (c *Consul) storeHeartbeat(id, status string) error {
	return store(c, "checks/state", id, struct{ CheckID, Status string }{id, status})
}

func (c *Consul) removeFile(folder, id string) error {
	if err := os.Remove(filepath.Join(c.DataDir, folder, hashed(id))); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
