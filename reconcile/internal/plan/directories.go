package plan

import (
	"cmp"
	"slices"

	"regkeep/registry"
	"regkeep/registry/intent"
	"regkeep/tokens/problem"
)

// Directory is the services directory of one named token.
type Directory struct {
	Role string
	*registry.Declarations
}

// declaration is a declaration with the name whose directory has it.
type declaration struct {
	registry.Declaration
	role string
}

// RoleOf returns the name under which a declaration was applied.
func RoleOf(applied intent.Applied) string { return cmp.Or(applied.Role, registry.RegistrationRole) }

func (in NodeInput) hasDirectory(role string) bool {
	return slices.ContainsFunc(in.Directories, func(dir Directory) bool { return dir.Role == role })
}

// inForce is what the services directories call for.
type inForce struct {
	// wanted has the declarations in the files, and those that a fault may be hiding, as they were last applied.
	wanted   map[registry.Key]declaration
	problems []problem.Problem
}

func (f *inForce) problem(role string, code problem.Code, format string, args ...any) {
	f.problems = append(f.problems, problem.New(code, format, args...).Of(role))
}

func (in NodeInput) inForce(facts *Facts) inForce {
	f := inForce{wanted: map[registry.Key]declaration{}}
	for _, dir := range in.Directories {
		f.keepStillDeclared(dir, in.Applied)
	}
	f.settleClaims(in, facts)
	f.capRemovals(in, facts)
	return f
}

// keepStillDeclared adds what was applied, and its directory still has or may have.
func (f *inForce) keepStillDeclared(dir Directory, all map[registry.Key]intent.Applied) {
	listed := make(map[registry.Key]bool, len(dir.Items))
	for _, item := range dir.Items {
		listed[item.Key] = true
	}
	kept := 0
	for key, applied := range all {
		if RoleOf(applied) != dir.Role || !applied.MayBeRegistered() {
			continue
		}
		if listed[key] || dir.MayStillDeclare(applied.Declaration) {
			f.wanted[key] = declaration{applied.Declaration, dir.Role}
			kept++
		}
	}
	if dir.Empty && kept > 0 {
		f.problem(dir.Role, problem.ServicesDir, "the services directory has no definition file, as if a mount were lost, "+
			"so what it declared stays (%d in all); put the files back, "+
			"or to deregister it all add a file with services = []", kept)
	}
}

// capRemovals keeps every declaration that is gone if there are more than -max-deletes. Those
// that are still in their grace count too, or many could pass the limit a few at a time.
func (f *inForce) capRemovals(in NodeInput, facts *Facts) {
	var gone []intent.Applied
	for key, applied := range in.Applied {
		_, wanted := f.wanted[key]
		if !wanted && in.hasDirectory(RoleOf(applied)) && applied.MayBeRegistered() && !isExcluded(facts, applied) {
			gone = append(gone, applied)
		}
	}
	if !facts.GC || len(gone) <= facts.Policy.MaxDeletes {
		return
	}
	for _, applied := range gone {
		f.wanted[applied.Key] = declaration{applied.Declaration, RoleOf(applied)}
	}
	first := slices.MinFunc(gone, func(a, b intent.Applied) int { return a.Compare(b.Key) })
	f.problem("", problem.MaxDeletes, "%d definitions have left the services directory, such as %s in %s; "+
		"that is more than -max-deletes %d, so none of them is deregistered; put the files back, or raise the limit",
		len(gone), first.Key, first.File, facts.Policy.MaxDeletes)
}

// isExcluded reports whether -exclude matches a declaration or anything that would go with it.
func isExcluded(facts *Facts, applied intent.Applied) bool {
	return slices.ContainsFunc(applied.Keys(), func(key registry.Key) bool { return facts.Policy.Exclude.Match(key.ID) })
}
