package datadir

import (
	"encoding/json"
	"os"
	"path/filepath"
	"time"

	"regkeep/registry"
)

func (d Dir) heartbeatFile(check *registry.Entry) string {
	return filepath.Join(d.folder(registry.KindCheck), "state", check.File)
}

// Heartbeat takes the time from the file, whose content has only whole seconds.
func (d Dir) Heartbeat(check *registry.Entry) registry.Heartbeat {
	content, written, err := readPath(d.heartbeatFile(check))
	var state struct{ CheckID, Status string }
	if err != nil || json.Unmarshal(content, &state) != nil || state.CheckID != check.ID {
		return registry.Heartbeat{}
	}
	return registry.Heartbeat{At: written, Status: state.Status}
}

// UnfinishedHeartbeat returns when the agent began a record that it did not finish, as on
// a full disk. It is zero if there is none.
func (d Dir) UnfinishedHeartbeat(check *registry.Entry) time.Time {
	info, err := os.Stat(d.heartbeatFile(check) + ".tmp")
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}
