// Package undofile keeps the files in which regkeep cleanup records what it deletes.
package undofile

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"regkeep/reconcile/orphan"
	"regkeep/registry/consul"
	"regkeep/registry/intent"
	"regkeep/tokens/textfile"
)

const (
	maxSize = 256 << 20
	// keepBytes bounds the files of earlier runs together.
	keepBytes = 64 << 20
)

// Content is what cleanup writes before it deletes. Its -json output has the orphans in this form too.
type Content struct {
	Orphans []intent.Deleted `json:"orphans"`
	// WholeTokens are as Consul shows them, with their secrets. So they are in no output.
	WholeTokens []json.RawMessage `json:"whole_tokens,omitempty"`
}

// directories lists where a cleanup may keep its deletes, the best first.
func directories(stateDir string) (dirs []string) {
	if _, err := os.Stat(filepath.Join(stateDir, "lock")); err == nil {
		dirs = append(dirs, stateDir)
	}
	if cache, err := os.UserCacheDir(); err == nil {
		dirs = append(dirs, filepath.Join(cache, "regkeep"))
	}
	return append(dirs, os.TempDir())
}

// Record keeps what a cleanup is about to delete: in the state directory if a daemon
// has used that and this user may write it, and else in the user's cache or temporary directory.
func Record(stateDir string, deletes Content) (path string, err error) {
	text, err := json.Marshal(deletes)
	if err != nil {
		return "", err
	}
	if len(text) > maxSize {
		return "", fmt.Errorf("the record of %d deletes is over the %d MiB that undo reads; "+
			"narrow the run with -node or -service", len(deletes.Orphans)+len(deletes.WholeTokens), maxSize>>20)
	}
	name := "regkeep-undo-" + time.Now().UTC().Format("20060102T150405.000000000Z") + ".json"
	for _, dir := range directories(stateDir) {
		path = filepath.Join(dir, name)
		err = errors.Join(os.MkdirAll(dir, 0o700), textfile.Replace(path, text, textfile.Access{}))
		if err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("cannot record the deletes in %s: %w; set TMPDIR to a directory that this user may write", path, err)
}

// Forget holds the files of earlier cleanups to their limits.
func Forget(stateDir string) {
	for _, dir := range directories(stateDir) {
		prune(dir)
	}
}

func prune(dir string) {
	paths, _ := filepath.Glob(filepath.Join(dir, "regkeep-undo-*.json")) // oldest first
	var size int64
	for i, path := range slices.Backward(paths) {
		info, err := os.Lstat(path)
		if err != nil {
			continue
		}
		size += info.Size()
		if newest := i == len(paths)-1; size > keepBytes && !newest || time.Since(info.ModTime()) > intent.KeepDeleted {
			_ = os.Remove(path) // it may be another user's
		}
	}
}

// Read reads what Record or `regkeep cleanup -json` wrote. Unless id is empty,
// it returns only the entries, nodes or tokens with that ID.
func Read(path, id string) (Content, error) {
	text, err := textfile.Read(path, maxSize)
	if err != nil {
		return Content{}, err
	}
	var file struct {
		Content
		// These two are in the output of cleanup -tokens -json.
		Tokens   []struct{} `json:"tokens"`
		UndoFile string     `json:"undo_file"`
	}
	switch err := json.Unmarshal(text, &file); {
	case err != nil || file.Orphans == nil && file.WholeTokens == nil:
		return Content{}, fmt.Errorf("%s is not the whole output of regkeep cleanup -json, nor a file that a cleanup has named; give one of those", path)
	case file.Tokens != nil && file.UndoFile != "":
		return Content{}, fmt.Errorf("%s lacks the tokens' secrets; give the file that it names, %s", path, file.UndoFile)
	}
	tokens := slices.DeleteFunc(file.WholeTokens, func(record json.RawMessage) bool {
		token, _, _ := consul.WholeToken(record).Parse() // undo reports a record that is not whole
		return id != "" && !strings.EqualFold(token.Accessor, id)
	})
	deletes := slices.DeleteFunc(file.Orphans, func(d intent.Deleted) bool {
		notDeleted := slices.Contains([]orphan.Result{orphan.Waiting, orphan.Planned, orphan.Capped, orphan.Kept}, orphan.Result(d.Result))
		return notDeleted || id != "" && !strings.EqualFold(d.Key().ID, id) && (d.Key().ID != "" || !strings.EqualFold(d.Node, id))
	})
	if len(deletes)+len(tokens) == 0 {
		return Content{}, fmt.Errorf("%s has no such delete; give the output of a cleanup that ran with -apply, and leave the ID out to put back all that it removed", path)
	}
	// A service goes before its sidecar, which it may bring along.
	slices.SortStableFunc(deletes, func(a, b intent.Deleted) int { return len(b.Files) - len(a.Files) })
	return Content{deletes, tokens}, nil
}
