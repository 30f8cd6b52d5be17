package definitions

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"reflect"
	"slices"
	"strings"
	"unicode"

	"regkeep/registry"
)

// file is one definition file and what came of reading it.
type file struct {
	name, text string
	info       fs.FileInfo // nil if it could not be examined

	// lastBlock is the first line of the last top-level block. It is 0 for JSON, where no cut goes unnoticed.
	lastBlock int
	items     []registry.Declaration
	ids       []declaredID
	faults    []fault
}

// declaredID is an ID that a file's definitions register at the agent.
type declaredID struct {
	key  registry.Key
	line int
}

// fault is one thing wrong with a file. Line 0 stands for the whole file.
type fault struct {
	line    int
	message string
}

func (f fault) in(path string) string {
	if f.line == 0 {
		return path + ": " + f.message
	}
	return fmt.Sprintf("%s:%d: %s", path, f.line, f.message)
}

func (f *file) fail(line int, format string, args ...any) {
	if len(f.faults) < maxFaults {
		f.faults = append(f.faults, fault{line, fmt.Sprintf(format, args...)})
	}
}

func (f *file) parse() {
	parse := parseHCL
	// Consul takes JSON in a file named .hcl, too.
	isJSON := strings.HasSuffix(strings.ToLower(f.name), ".json") || strings.HasPrefix(strings.TrimSpace(f.text), "{")
	if isJSON {
		parse = parseJSON
	}
	root, bad := parse(f.text)
	if bad != nil {
		f.faults = append(f.faults, *bad)
		return
	}
	if n := len(root.members); !isJSON && n > 0 {
		f.lastBlock = root.members[n-1].line
	}
	var doc document
	f.decode(root, reflect.ValueOf(&doc).Elem(), "the file")
	if len(f.faults) > 0 {
		return // what failed to decode would be reported again as missing
	}
	for _, s := range slices.Concat(doc.Services, doc.Service) {
		f.declareService(&s)
	}
	for _, c := range slices.Concat(doc.Checks, doc.Check) {
		f.declareCheck(&c)
	}
}

// declare adds an item. The first ID is its own, the rest are its parts.
func (f *file) declare(request any, ids []declaredID) {
	body, err := json.Marshal(request)
	if err != nil {
		f.fail(ids[0].line, "this definition cannot be written as JSON")
	}
	item := registry.Declaration{Key: ids[0].key, File: f.name, Body: body}
	for _, c := range ids[1:] {
		item.Parts = append(item.Parts, c.key)
	}
	slices.SortFunc(item.Parts, registry.Key.Compare)
	f.items, f.ids = append(f.items, item), append(f.ids, ids...)

	for _, c := range ids {
		if len(c.key.ID) > maxID {
			f.fail(c.line, "the ID of %s is past the limit of %d bytes; give it a shorter id", c, maxID)
			break
		}
		if !registry.Addressable(c.key.ID) {
			f.fail(c.line, `the agent would refuse or redirect requests for %s, so it could never be removed; write id = %s`, c, quote(addressable(c.key.ID)))
			break
		}
	}
}

// addressable returns the ID if it can be used in a URL of the agent's, and otherwise one like it that can.
func addressable(id string) string {
	if id == "" || registry.Addressable(id) {
		return id
	}
	if id == "." || id == ".." {
		return "_" + id
	}
	return strings.Map(func(r rune) rune {
		if r == '/' || !unicode.IsPrint(r) {
			return '_'
		}
		return r
	}, id)
}

func (f *file) failDuplicate(own declaredID, otherFile string, other declaredID) {
	spelling := ""
	if own.key != other.key {
		spelling = fmt.Sprintf(" as %s, which is the same to the catalog", quote(other.key.ID))
	}
	f.fail(own.line, "duplicate ID: %s is also declared at %s:%d%s; give one of them another id", own, otherFile, other.line, spelling)
}

func (c declaredID) String() string { return string(c.key.Kind) + " " + quote(c.key.ID) }

// quote makes a key or an ID safe to print.
func quote(name string) string { return fmt.Sprintf("%.120q", name) }

// IDInConsul returns the ID that Consul's own loader gives to a declared check. It differs
// from the declaration's if the check has no id, and a name that cannot serve as one.
func IDInConsul(check registry.Declaration) string {
	if name := check.Name(); addressable(name) == check.ID {
		return name
	}
	return check.ID
}
