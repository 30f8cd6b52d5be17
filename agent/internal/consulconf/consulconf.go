// Package consulconf finds the tokens in a running Consul agent's configuration, which its API hides.
//
// The agent's command line names the files. They are read as they are now, and Consul does not show
// when it last loaded them, so a Reading also says which have changed since the agent started.
package consulconf

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"regkeep/registry"
	"regkeep/tokens/secret"
	"regkeep/tokens/textfile"
)

const maxFileSize = 4 << 20

// Value is a string in the configuration that is, or may be, a Consul token.
type Value struct {
	Token secret.Token
	// Where names the file and the key.
	Where string
	// IsToken is set if its key takes a Consul token. Any other value only has the form of one, as in a
	// check's command, and may be another system's secret: it must not be sent to Consul.
	IsToken bool
}

// Reading is what was found in the configuration.
type Reading struct {
	Values []Value
	// NodeName is the last node_name, if there is one.
	NodeName string
	// Entries has the services and checks, but for those whose IDs the agent makes from a service's.
	Entries []registry.Key
	// Unreadable has a message for each part that could not be read.
	Unreadable []string
	// Changed has the files and directories that have changed since the agent started.
	Changed []string
}

// Read reads all that the agent's command line names.
func (p Process) Read() (r Reading) {
	for _, text := range p.flag("hcl") {
		r.parse("Consul's -hcl flag", text)
	}
	anyName := len(p.flag("config-format")) > 0
	for _, path := range slices.Concat(p.flag("config-file"), p.flag("config-dir")) {
		files := []string{path}
		if info, err := os.Stat(p.reach(path)); err == nil && info.IsDir() {
			r.noteChange(p, path) // a file may have been removed
			files = r.list(p, path, anyName)
		}
		for _, file := range files {
			r.noteChange(p, file)
			r.AddFile(file, p.reach(file))
		}
	}
	return r
}

// NodeName returns what the command line, or else the configuration, calls the node. It is "" if neither does.
func (p Process) NodeName() string {
	if names := p.flag("node"); len(names) > 0 {
		return names[len(names)-1]
	}
	return p.Read().NodeName
}

// list returns the files of a directory that Consul loads.
func (r *Reading) list(p Process, dir string, anyName bool) (files []string) {
	entries, err := os.ReadDir(p.reach(dir))
	if err != nil {
		r.Unreadable = append(r.Unreadable, err.Error())
	}
	for _, entry := range entries {
		path, extension := filepath.Join(dir, entry.Name()), filepath.Ext(entry.Name())
		if info, err := os.Stat(p.reach(path)); err == nil && info.IsDir() {
			continue
		}
		if anyName || extension == ".hcl" || extension == ".json" {
			files = append(files, path)
		}
	}
	return files
}

// noteChange goes by the time of the last change of status, which a rename or a copy cannot set back.
func (r *Reading) noteChange(p Process, path string) {
	var stat unix.Stat_t
	if unix.Stat(p.reach(path), &stat) == nil && time.Unix(stat.Ctim.Unix()).After(p.Started) {
		r.Changed = append(r.Changed, path)
	}
}

// AddFile reads one more file of HCL or JSON. It is called name in what is reported.
func (r *Reading) AddFile(name, path string) {
	text, err := textfile.Read(path, maxFileSize)
	if err != nil {
		r.Unreadable = append(r.Unreadable, strings.ReplaceAll(err.Error(), path, name))
		return
	}
	r.parse(name, string(text))
}

var secretForm = regexp.MustCompile(`[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}`)

func (r *Reading) parse(name, text string) {
	keys, err := Keys([]byte(text))
	if err != nil {
		r.Unreadable = append(r.Unreadable, name+" is neither HCL nor JSON")
	}
	for _, key := range keys {
		where := fmt.Sprintf("%s (%s)", name, key.Path)
		if key.Path == "node_name" {
			r.NodeName = strings.TrimSpace(key.Value.Reveal())
		}
		if key.Identifies != "" {
			r.Entries = append(r.Entries, registry.Key{Kind: key.Identifies, ID: key.Value.Reveal()})
		}
		if key.IsToken {
			r.Values = append(r.Values, Value{Token: key.Value, Where: where, IsToken: true})
			continue
		}
		for _, found := range secretForm.FindAllString(key.Value.Reveal(), -1) {
			r.Values = append(r.Values, Value{Token: secret.New(found), Where: where})
		}
	}
}

// takesToken reports whether the value at a path of keys is a Consul token.
func takesToken(keys []string) bool {
	last := keys[len(keys)-1]
	// These blocks hold other systems' tokens, or free text.
	foreign := []string{"ca_config", "telemetry", "meta", "node_meta", "header"}
	switch {
	case last == "x-consul-token":
		return true
	case slices.ContainsFunc(keys, func(key string) bool { return slices.Contains(foreign, key) }):
		return false
	case len(keys) == 1: // an old key, or a slot in acl-tokens.json
		isOldKey := strings.HasPrefix(last, "acl_") && strings.HasSuffix(last, "_token")
		return isOldKey || slices.Contains([]string{"default", "agent", "replication", "dns", "config_file_service_registration"}, last)
	}
	return last == "token" || keys[len(keys)-2] == "tokens"
}
