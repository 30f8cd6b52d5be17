package config

import (
	"fmt"
	"os"
	"strings"

	"regkeep/tokens/secret"
	"regkeep/tokens/textfile"
)

// reading says where one reading of the settings gets its input. The zero value has this machine's files and name.
type reading struct {
	getenv func(string) string
	// kept stands in for the files, read and list for the file system, and host for the host name.
	kept *fileSet
	read func(path string) ([]byte, error)
	list func(dir string) ([]string, error)
	host string
	// keepsNode leaves {node} as it is.
	keepsNode bool
	// checksMachine also looks for the TLS files and the groups that the settings name.
	checksMachine bool
}

// mainFile is empty if path is.
func (r reading) mainFile(path string) (File, error) {
	switch {
	case path == "":
		return File{}, nil
	case r.kept != nil:
		return File{path, r.kept.main.Text}, nil
	}
	text, err := r.readText(path)
	if err != nil {
		return File{}, fmt.Errorf(
			"-config: %w; name a readable HCL or JSON file (`regkeep init config` prints one)", err)
	}
	return File{path, secret.New(string(text))}, nil
}

func (r reading) filesInDir(dir, mainFile string) ([]File, error) {
	switch {
	case dir == "":
		return nil, nil
	case r.kept != nil:
		return r.kept.inDir, nil
	}
	return r.readDir(dir, mainFile)
}

func (r reading) readText(path string) ([]byte, error) {
	if r.read == nil {
		return textfile.Read(path, maxFileSize)
	}
	raw, err := r.read(path)
	if err != nil {
		return nil, err
	}
	if len(raw) > maxFileSize {
		return nil, fmt.Errorf("%s is larger than the limit of %d KiB", path, maxFileSize>>10)
	}
	return textfile.Decode(path, raw)
}

// hostname is what Consul calls a node that has no node_name: the whole host name, in its own case.
func (r reading) hostname() (string, error) {
	if r.host != "" {
		return r.host, nil
	}
	name, err := os.Hostname()
	return strings.TrimSpace(name), err
}

// readFiles reads the main file and, for a command that uses their blocks, the files of config_dir.
// It returns the main file's keys, and the blocks of all.
func (l *Loader) readFiles(r reading, s *Settings) (keys origins, blocks []*block, err error) {
	s.files.main, err = r.mainFile(s.File)
	if err != nil {
		return nil, nil, err
	}
	keys = origins{}
	if s.File != "" {
		keys, blocks, err = parseFile(s.files.main, nil)
	}
	flag, taken := l.flags["config-dir"]
	if err != nil || !taken {
		return keys, blocks, err
	}
	dir := origins{"config-dir": keys["config-dir"]}
	if len(flag.args) > 0 {
		dir["config-dir"] = given{level: fromFlag, where: "-config-dir", values: flag.args}
	}
	if _, err := findNode(dir, nil); err != nil {
		return nil, nil, err
	}
	s.files.inDir, err = r.filesInDir(configDir(dir["config-dir"], s.File), s.File)
	if err != nil {
		return nil, nil, dir.errorf("config-dir", "%w", err)
	}
	blocks, err = parseDir(s.files.inDir, keys, blocks)
	return keys, blocks, err
}
