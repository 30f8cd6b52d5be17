package definitions

import (
	"io/fs"
	"maps"
	"os"
	"slices"

	"regkeep/registry"
)

// An HCL file that is cut off between two blocks is valid by itself. Only an earlier
// reading shows that its writer may be slow, or may have died or filled the disk.

// outline is what a file declared when it was last whole.
type outline struct {
	info fs.FileInfo
	last []registry.Key // the IDs in its last top-level block
	rest map[registry.Key]bool
}

// outlines is by file name.
type outlines map[string]outline

func (f *file) outline() outline {
	o := outline{info: f.info, rest: map[registry.Key]bool{}}
	for _, id := range f.ids {
		if f.lastBlock > 0 && id.line >= f.lastBlock {
			o.last = append(o.last, id.key)
		} else {
			o.rest[id.key] = true
		}
	}
	return o
}

// markCutOff adds a fault to each file that was written in place and has lost its end: its last
// block is one that used to have others after it, and what came last is declared nowhere.
// A file that was renamed into place is taken as whole.
func (earlier outlines) markCutOff(files []*file) {
	present, declared := map[string]bool{}, map[registry.Key]bool{}
	for _, f := range files {
		present[f.name] = true
		for _, id := range f.ids {
			declared[id.key] = true
		}
	}
	maps.DeleteFunc(earlier, func(name string, _ outline) bool { return !present[name] })
	for _, f := range files {
		if len(f.faults) > 0 {
			continue
		}
		before, now := earlier[f.name], f.outline()
		endsEarly := slices.ContainsFunc(now.last, func(key registry.Key) bool { return before.rest[key] })
		isDeclared := func(key registry.Key) bool { return declared[key] }
		lostItsEnd := len(before.last) > 0 && !slices.ContainsFunc(before.last, isDeclared)
		if !os.SameFile(before.info, now.info) || !endsEarly || !lostItsEnd {
			earlier[f.name] = now
			continue
		}
		f.fail(0, "it was written in place and ends before %s, as if it were cut off; "+
			"if that is meant, copy it and rename the copy over it", declaredID{key: before.last[0]})
	}
}
