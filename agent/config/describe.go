package config

import (
	"flag"
	"fmt"
)

// Describe reads a daemon's settings on any machine: it looks at no variable, and at no file but those
// of the settings. It leaves {node} as it is. So the result says what tokens there are, but is not
// fit to connect with.
func Describe(path string) (*Settings, error) { return describe(path, reading{keepsNode: true}) }

// DescribeFiles is Describe for settings that are in an image or a copy. read returns a file's bytes,
// and list the names in a directory. Unless hostName is empty, the result is for a machine of that name.
func DescribeFiles(
	path, hostName string, read func(path string) ([]byte, error), list func(dir string) ([]string, error),
) (*Settings, error) {
	return describe(path, reading{keepsNode: hostName == "", host: hostName, read: read, list: list})
}

// ForNode returns what Describe has read, with a node's name in place of {node}. It reads no file again.
// Without a name it takes node_name, or else the host name.
func (s *Settings) ForNode(name string) (*Settings, error) {
	if err := s.checkPinned(name); err != nil {
		return nil, err
	}
	return describe(s.File, reading{kept: &s.files, host: name})
}

// Validate checks what Describe has read as a daemon on that node would, if it had no flag and no
// variable but VAULT_TOKEN. The files that the settings name need not exist.
func (s *Settings) Validate(node string) error {
	_, err := s.Checked(node)
	return err
}

// Checked is Validate, and returns the settings of that daemon, which are fit to connect to Consul with.
func (s *Settings) Checked(node string) (*Settings, error) {
	if err := s.checkPinned(node); err != nil {
		return nil, err
	}
	onlyVaultToken := func(name string) string { return map[string]string{"VAULT_TOKEN": "assumed"}[name] }
	return loaderOf(s.File).load(reading{getenv: onlyVaultToken, kept: &s.files, host: node})
}

// checkPinned refuses another name than that of node_name.
func (s *Settings) checkPinned(name string) error {
	if pinned := s.Consul.NodeName; name != "" && pinned != "" && name != pinned {
		return fmt.Errorf("%s has node_name = %q, so it is not for the node %q; remove node_name to use it for a fleet",
			s.File, pinned, name)
	}
	return nil
}

func describe(path string, r reading) (*Settings, error) {
	r.getenv = func(string) string { return "" }
	s, from, blocks, err := loaderOf(path).merge(r)
	if err != nil {
		return nil, err
	}
	if _, err := s.readTokens(from, blocks, Agent, r.getenv); err != nil {
		return nil, err
	}
	return s, nil
}

// loaderOf returns the Loader of a daemon whose one flag is -config.
func loaderOf(path string) *Loader {
	l := Bind(flag.NewFlagSet("", flag.ContinueOnError), Agent)
	l.file.args = []string{path}
	return l
}
