package node

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/coreos/go-systemd/v22/unit"

	"regkeep/agent/internal/consulconf"
	"regkeep/tokens/secret"
)

const (
	consulUnit = "consul.service"
	nomadUnit  = "nomad.service"

	localUnits = "/etc/systemd/system"
)

// packagedUnits are the directories in which packages put units, the first of which wins.
func packagedUnits() []string {
	return []string{"/usr/local/lib/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system"}
}

// program is Consul or Nomad, as its unit would start it. The files are read rather than systemd asked,
// since an image has only them.
type program struct {
	unit    string
	hasUnit bool
	state   UnitState
	user    string
	workDir string
	// args has the words of the command line, and also those of a shell's command in it.
	args []string
	// inUnit has the variables that the unit itself sets, and envFiles names the files with more.
	inUnit   []setting
	envFiles []string
	// sources has the files and directories of its configuration, in the order in which it loads them.
	sources []string
}

// setting is a key of a program's configuration, or one of its variables.
type setting struct {
	consulconf.Key
	file       string
	isVariable bool
}

func (s setting) text() string { return s.Value.Reveal() }

func (s setting) String() string {
	if s.Owner != "" {
		return fmt.Sprintf("%s (%s of %s)", s.file, s.Path, s.Owner)
	}
	return fmt.Sprintf("%s (%s)", s.file, s.Path)
}

// configuration has a program's settings. Of two for one key, the later counts.
type configuration []setting

// last returns the setting in force among some keys. It is zero if there is none.
func (c configuration) last(paths ...string) setting {
	for _, s := range slices.Backward(c) {
		if slices.Contains(paths, s.Path) {
			return s
		}
	}
	return setting{}
}

func (p *planner) findPrograms(ctx context.Context) (err error) {
	p.consul, err = p.findProgram(ctx, consulUnit, "/etc/consul.d", "config-file", "config-dir")
	if err != nil {
		return err
	}
	p.nomad, err = p.findProgram(ctx, nomadUnit, "/etc/nomad.d", "config")
	if err != nil {
		return err
	}
	if !p.consul.hasUnit {
		p.consul.user = "consul"
	}
	p.user, err = p.findUser(p.consul.user)
	return err
}

// findProgram takes the usual directory for the configuration of a program that has no unit.
func (p *planner) findProgram(ctx context.Context, name, usualDir string, flags ...string) (*program, error) {
	options, err := p.readUnit(name)
	if err != nil {
		return nil, err
	}
	g := &program{unit: name, user: "root", workDir: "/"}
	var command string
	for _, o := range options {
		switch o.Name {
		case "ExecStart":
			command = o.Value
		case "User":
			g.user = cmp.Or(o.Value, "root")
		case "WorkingDirectory":
			g.workDir = strings.TrimPrefix(o.Value, "-")
		case "EnvironmentFile":
			g.envFiles = append(g.envFiles, strings.TrimPrefix(o.Value, "-"))
		case "Environment":
			g.inUnit = append(g.inUnit,
				parseVariables(name, strings.Join(quotedWord.FindAllString(o.Value, -1), "\n"))...)
		}
	}
	g.hasUnit = command != ""
	if !g.hasUnit {
		g.sources = []string{usualDir}
		return g, nil
	}
	variables, err := p.readVariables(g)
	if err != nil {
		return nil, err
	}
	for word := range strings.FieldsSeq(os.Expand(command, func(v string) string { return variables.last(v).text() })) {
		g.args = append(g.args, strings.Trim(word, `"'\`))
	}
	for _, source := range g.flag(flags...) {
		g.sources = append(g.sources, g.resolve(source))
	}
	if p.isImage() {
		return g, nil
	}
	g.state, err = p.Machine.Unit(ctx, name)
	return g, err
}

func (g *program) resolve(name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join(g.workDir, name)
}

// flag returns the values of some flags, in the order of the command line.
func (g *program) flag(names ...string) (values []string) {
	for i, arg := range g.args {
		name, value, joined := strings.Cut(arg, "=")
		switch {
		case !strings.HasPrefix(name, "-") || !slices.Contains(names, strings.TrimLeft(name, "-")):
		case joined:
			values = append(values, strings.Trim(value, `"'`))
		case i+1 < len(g.args):
			values = append(values, g.args[i+1])
		default:
			values = append(values, "")
		}
	}
	return values
}

// position says when the program loads a file: one with a greater position overrides it. It is "" if never.
func (g *program) position(name string) string {
	for i, source := range slices.Backward(g.sources) {
		if source == name || source == path.Dir(name) {
			return fmt.Sprintf("%04d/%s", i, path.Base(name))
		}
	}
	return ""
}

// readUnit returns the [Service] section of a unit and its drop-ins. It is empty for a unit that is masked.
func (p *planner) readUnit(name string) (options []*unit.UnitOption, err error) {
	var main string
	dropIns := map[string]string{}
	for _, dir := range slices.Backward(append([]string{localUnits, "/run/systemd/system"}, packagedUnits()...)) {
		paths, err := p.list(dir)
		if err != nil {
			return nil, err
		}
		if slices.Contains(paths, path.Join(dir, name)) {
			main = path.Join(dir, name)
		}
		paths, err = p.list(path.Join(dir, name+".d"))
		if err != nil {
			return nil, err
		}
		for _, dropIn := range paths {
			dropIns[path.Base(dropIn)] = dropIn
		}
	}
	if main == "" || p.isMasked(main) {
		return nil, nil
	}
	files := []string{main}
	for _, base := range slices.Sorted(maps.Keys(dropIns)) {
		if path.Ext(base) == ".conf" && !p.isMasked(dropIns[base]) {
			files = append(files, dropIns[base])
		}
	}
	for _, name := range files {
		more, err := p.readUnitFile(name)
		if err != nil {
			return nil, err
		}
		options = append(options, more...)
	}
	return options, nil
}

func (p *planner) isMasked(name string) bool {
	target, _ := p.tree.readLink(name) // reading the file says what is wrong
	return target == "/dev/null"
}

func (p *planner) readUnitFile(name string) ([]*unit.UnitOption, error) {
	found, err := p.readRoots(name)
	if found == nil {
		return nil, err
	}
	options, err := unit.DeserializeOptions(bytes.NewReader(found.Text))
	if err != nil {
		return nil, fmt.Errorf("%s is not a unit that setup can read; check it with systemd-analyze verify", name)
	}
	return slices.DeleteFunc(options, func(o *unit.UnitOption) bool { return o.Section != "Service" }), nil
}

// readRoots is read for a file whose word setup takes about what to write as root, and for whom.
func (p *planner) readRoots(name string) (*file, error) {
	found, err := p.read(name)
	if found != nil && found.shared {
		return nil, fmt.Errorf("another user can write %s, and it says what root is to do; "+
			"let only root write it and the directories above it", name)
	}
	return found, err
}

var (
	quotedWord = regexp.MustCompile(`(?:"[^"]*"|'[^']*'|[^\s"'])+`)
	assignment = regexp.MustCompile(`(?m)^[ \t"']*(\w+)=(.*)\n?`)
)

func parseVariables(name, text string) (variables configuration) {
	for _, match := range assignment.FindAllStringSubmatch(text, -1) {
		value := strings.Trim(match[2], " \t\r\"'")
		key := consulconf.Key{Path: match[1], Value: secret.New(value), IsToken: match[1] == tokenVariable &&
			value != ""}
		variables = append(variables, setting{Key: key, file: name, isVariable: true})
	}
	return variables
}

func (p *planner) readVariables(g *program) (configuration, error) {
	variables := configuration(slices.Clone(g.inUnit))
	for _, name := range g.envFiles {
		found, err := p.read(name)
		if err != nil {
			return nil, err
		}
		if found != nil {
			variables = append(variables, parseVariables(name, string(found.Text))...)
		}
	}
	return variables, nil
}

// readConfiguration returns what a program will start with after the steps so far, but for one file.
func (p *planner) readConfiguration(g *program, but string) (configuration, error) {
	all, err := p.readVariables(g)
	if err != nil {
		return nil, err
	}
	for _, source := range g.sources {
		names, err := p.filesOf(g, source)
		if err != nil {
			return nil, err
		}
		for _, name := range without(names, but) {
			more, err := p.readKeys(name)
			if err != nil {
				return nil, err
			}
			all = append(all, more...)
		}
	}
	return all, nil
}

func (p *planner) filesOf(g *program, source string) ([]string, error) {
	if dir, err := p.tree.readDir(source); dir == nil {
		return []string{source}, err
	}
	names, err := p.list(source)
	return slices.DeleteFunc(names, func(name string) bool {
		return len(g.flag("config-format")) == 0 && path.Ext(name) != ".hcl" && path.Ext(name) != ".json"
	}), err
}

func (p *planner) readKeys(name string) (configuration, error) {
	found, err := p.read(name)
	if found == nil {
		return nil, err
	}
	return parseFile(name, found.Text, false)
}

func parseFile(name string, text []byte, isVariables bool) (all configuration, err error) {
	if isVariables {
		return parseVariables(name, string(text)), nil
	}
	keys, err := consulconf.Keys(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w, so its program would not start again; mend it", name, err)
	}
	for _, key := range keys {
		all = append(all, setting{Key: key, file: name})
	}
	return all, nil
}
