package servers

import (
	"fmt"
	"os"
	"strings"

	"regkeep/agent/config"
	"regkeep/tokens/textfile"
)

// maxNodesFile holds the longest names of some 30,000 nodes.
const maxNodesFile = 8 << 20

// ReadNodes returns the names in a file that has one on each line. A # begins a comment.
func ReadNodes(path string) (nodes []string, err error) {
	text, err := readList(path)
	if err != nil {
		return nil, fmt.Errorf("-nodes-from: %w; name a file with a node's name on each line", err)
	}
	for i, line := range strings.Split(string(text), "\n") {
		name, _, _ := strings.Cut(line, "#")
		name = strings.TrimSpace(name)
		if name == "" {
			continue
		}
		if err := config.CheckNodeName(name); err != nil {
			return nil, fmt.Errorf("%s:%d: %w", path, i+1, err)
		}
		nodes = append(nodes, name)
	}
	if len(nodes) == 0 {
		return nil, fmt.Errorf("-nodes-from: %s names no node; put a node's name on each line", path)
	}
	return nodes, nil
}

// readList also takes a pipe, as from /dev/stdin or a shell's <(command).
func readList(path string) ([]byte, error) {
	if info, err := os.Stat(path); err != nil || info.Mode()&os.ModeNamedPipe == 0 {
		return textfile.Read(path, maxNodesFile)
	}
	return os.ReadFile(path)
}
