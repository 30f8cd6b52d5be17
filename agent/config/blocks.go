package config

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"

	"regkeep/registry"
	"regkeep/tokens"
)

const (
	blockType = "token"
	maxBlocks = 200
)

var validName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.-]*$`)

// block is a named token, and where its settings came from.
type block struct {
	Token
	where string // for messages: the file, the line and the name; empty for flat settings
	from  origins
	keys  []setting // tied to Token and to sources
	// sources has the values of every kind's keys, until one kind is chosen.
	sources []tokens.Origin
}

func newBlock(name, where string) *block {
	b := &block{Token: Token{Name: name}, where: where, from: origins{}}
	b.keys, b.sources = sourceKeys(name)
	b.keys = slices.Concat(b.keys, b.useKeys(), b.scheduleKeys(), b.blockOnlyKeys())
	return b
}

// readBlocks checks the name of each block and the form of its values, and adds it to the earlier ones.
func readBlocks(path string, parsed hcl.Blocks, earlier []*block) (blocks []*block, err error) {
	blocks = slices.Clone(earlier)
	for _, b := range parsed {
		name := b.Labels[0]
		next := newBlock(name, fmt.Sprintf("%s:%d: token %.80q", path, b.LabelRanges[0].Start.Line, name))
		if err := checkName(name, blocks); err != nil {
			return nil, fmt.Errorf("%s: %w", next.where, err)
		}
		attrs, diags := b.Body.JustAttributes()
		if diags.HasErrors() {
			return nil, syntaxError(path, diags)
		}
		next.from, err = readKeys(path, attrs, newBlock(name, "").keys, name)
		if err != nil {
			return nil, err
		}
		blocks = append(blocks, next)
	}
	return blocks, nil
}

func checkName(name string, earlier []*block) error {
	lower := strings.ToLower(name)
	switch same := slices.IndexFunc(earlier, func(b *block) bool { return strings.EqualFold(b.Name, name) }); {
	case len(earlier) == maxBlocks:
		return fmt.Errorf("more than the limit of %d token blocks; let several services share a token", maxBlocks)
	case !validName.MatchString(name) || len(name) > 64:
		return fmt.Errorf("this is not a name; give up to 64 letters, digits and . _ -, such as %q", "payments")
	case same >= 0:
		return fmt.Errorf("the name is taken by %s; merge the two, or give this one another name", earlier[same].where)
	case lower != name && (lower == registry.RegistrationRole || lower == registry.CleanupRole):
		return fmt.Errorf("write %q in lower case, or choose another name", lower)
	}
	return nil
}

// sourceKeys lists the keys of every kind of source, tied to the Args of an Origin for each kind.
func sourceKeys(name string) (rows []setting, sources []tokens.Origin) {
	for _, kind := range tokens.SourceKinds() {
		args := make([]string, len(kind.Keys))
		for i, key := range kind.Keys {
			row := setting{key.Name, text{&args[i]}, online, "", strings.ReplaceAll(key.Help, "{name}", name)}
			if key.IsFile && kind.Issuer != tokens.NoIssuer {
				row.value = path{text{&args[i]}, readByMany}
			} else if key.IsFile {
				row.value = file(&args[i])
			}
			if key.Name == tokenFile {
				row.commands = readers
			}
			rows = append(rows, row)
		}
		sources = append(sources, tokens.Origin{Kind: kind, Args: args})
	}
	return rows, sources
}

// chooseSource takes the one kind of source whose keys are given. Only flat settings may have none.
func (b *block) chooseSource() error {
	var choices []string
	for _, source := range b.sources {
		keys := source.Kind.Keys
		choices = append(choices, asKey(keys[0].Name))
		first := slices.IndexFunc(source.Args, func(arg string) bool { return arg != "" })
		switch missing := slices.Index(source.Args, ""); {
		case first < 0:
			continue
		case missing >= 0:
			return b.from.errorf(keys[first].Name, "it needs %s too; name %s",
				asKey(keys[missing].Name), keys[missing].What)
		case b.Kind != nil:
			return alternatives(b.from[b.Kind.Keys[0].Name], b.from[keys[0].Name])
		}
		b.Origin = source
	}
	if last := len(choices) - 1; b.Kind == nil && b.where != "" {
		return fmt.Errorf("%s: it has no source; give it %s or %s",
			b.where, strings.Join(choices[:last], ", "), choices[last])
	}
	for i, arg := range b.Args {
		key := b.Kind.Keys[i]
		if key.Check != nil && key.Check(arg) != nil {
			return b.from.errorf(key.Name, "%q %w", withoutAuth(arg), key.Check(arg))
		}
	}
	return nil
}
