package definitions

import (
	"encoding/json"
	"fmt"
	"strings"
)

type shape int

const (
	null shape = iota
	text
	number
	boolean
	sequence
	object
)

func (s shape) String() string {
	return [...]string{"null", "a quoted string", "a number", "true or false", "a list", "a block"}[s]
}

// node is a value in a file of either format.
type node struct {
	shape   shape
	line    int
	literal string // of a string, number or boolean
	items   []*node
	members []member // in the file's order; in HCL a key may repeat
}

type member struct {
	key   string
	line  int
	value *node
}

// plain returns the value for a part of a definition that Consul does not
// interpret. A repeated block becomes a list.
func (n *node) plain() any {
	switch n.shape {
	case text:
		return n.literal
	case number, boolean:
		return json.RawMessage(n.literal)
	case sequence:
		items := make([]any, len(n.items))
		for i, item := range n.items {
			items[i] = item.plain()
		}
		return items
	case object:
		all := map[string][]any{}
		for _, m := range n.members {
			all[m.key] = append(all[m.key], m.value.plain())
		}
		members := map[string]any{}
		for key, values := range all {
			if len(values) == 1 {
				members[key] = values[0]
			} else {
				members[key] = values
			}
		}
		return members
	}
	return nil
}

func tooDeep(line int) *fault {
	return &fault{line, fmt.Sprintf("nested deeper than the limit of %d levels", maxDepth)}
}

// tally counts what a file holds, while it is read.
type tally struct{ values, blocks int }

// add counts one value, and returns a fault once there are too many.
func (t *tally) add(line int, isBlock bool) *fault {
	t.values++
	if isBlock {
		t.blocks++
	}
	if t.values > maxValues || t.blocks > maxBlocks {
		return &fault{line, fmt.Sprintf("more than the limit of %d values or %d blocks; split the file", maxValues, maxBlocks)}
	}
	return nil
}

func empty() *fault {
	return &fault{1, "the file is empty, as if still being written; " +
		"to deregister what it declared, write services = [] in it"}
}

func cutShort(source string) *fault {
	return &fault{lineAt(strings.TrimSpace("."+source), len(source)+1), "the file ends in the middle of a definition; finish it, or close the open bracket"}
}

func lineAt(source string, offset int) int {
	return 1 + strings.Count(source[:max(0, min(offset, len(source)))], "\n")
}
